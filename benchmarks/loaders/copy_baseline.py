"""An upper bound on throughput, with no queue and no consumer.

With `copy`, two processes copy shuffled rows into reused shared memory.
With `tcp`, each then sends its batch over a plain socket on loopback, to be received into reused memory.
"""

import itertools
import mmap
import multiprocessing
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.harness.processes import HarnessClient
from benchmarks.loaders.datasets import BATCH_SIZES, InMemory
from benchmarks.loaders.peers import PRODUCERS, shuffled_ids

_BUFFERS = 2  # the fewest with which a producer can work while its last batch is in use


def _produce(dataset: InMemory, batch_size: int, tcp: bool, counts: Any, producer: int) -> None:
    buffers, sender = _buffers(dataset, batch_size), None
    if tcp:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            sender, (receiver, _) = socket.create_connection(listener.getsockname()), listener.accept()
        threading.Thread(target=_receive, args=(receiver, _buffers(dataset, batch_size)), daemon=True).start()
    for ids in shuffled_ids(len(dataset), batch_size, producer):
        batch = np.stack([dataset[i] for i in ids], out=next(buffers))
        if sender:
            sender.sendall(batch.data)
        counts[producer] += 1


def _receive(receiver: socket.socket, buffers: Iterator[np.ndarray]) -> None:
    for buffer in buffers:
        receiver.recv_into(buffer.data, buffer.nbytes, socket.MSG_WAITALL)


def _buffers(dataset: InMemory, batch_size: int) -> Iterator[np.ndarray]:
    shared = np.frombuffer(mmap.mmap(-1, _BUFFERS * batch_size * dataset[0].nbytes), dataset[0].dtype)
    return itertools.cycle(shared.reshape(_BUFFERS, batch_size, *dataset[0].shape))


def main(workload: str, kind: str) -> None:
    context = multiprocessing.get_context("fork")
    counts = context.RawArray("q", PRODUCERS)
    harness = HarnessClient()
    seconds = harness.next_request()["seconds"]  # stay idle while the other candidates start
    for producer in range(PRODUCERS):
        arguments = InMemory(workload), BATCH_SIZES[workload], kind == "tcp", counts, producer
        context.Process(target=_produce, args=arguments, daemon=True).start()
    while True:
        time.sleep(seconds / 4)
        before, start = sum(counts), time.perf_counter()
        time.sleep(seconds)
        harness.reply(rate=(sum(counts) - before) / (time.perf_counter() - start))
        seconds = harness.next_request()["seconds"]


if __name__ == "__main__":
    main(*sys.argv[1:])
