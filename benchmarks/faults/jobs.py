"""The jobs of `tests.jobs`, with what the chaos benchmark needs besides: slow examples and large batches.

`CHAOS_NAME` is a loader host's name. The file `seconds-<name>`, or `seconds-local`, beside the points says
how long an example sleeps. A host can be paused at `building` and `sending`, and at `building-<name>` and
`sending-<name>`.
"""

import os
import socket
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from loader_workers.fleet import scaler, sizing
from loader_workers.transfer import channel, senders
from tests.jobs import fragile, streamed
from tests.jobs.fragile import reach
from trainer import Job, Loss
from trainer.data import loaders

_PADDING_WORDS = 72 << 10  # a batch of 4 is 1.1 MiB, so it is encrypted in two pieces


def _reach_on_host(point: str) -> None:
    if name := os.environ.get("CHAOS_NAME"):
        reach(point)
        reach(f"{point}-{name}")


def _reach_and_sleep(point: str) -> None:
    reach(point)
    if point == "read-train":
        _reach_on_host("building")
        with suppress(FileNotFoundError):
            name = os.environ.get("CHAOS_NAME", "local")
            time.sleep(float(Path(os.environ["FAULT_POINTS"], f"seconds-{name}").read_text()))


class _PausingSocket:
    """Can be paused when half of a large write is on its way."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection

    def __getattr__(self, name: str) -> Any:
        return getattr(self._connection, name)

    def sendall(self, data: memoryview) -> None:
        half = len(data) // 2 if len(data) > channel.LARGE_BATCH_BYTES else 0
        if half:
            self._connection.sendall(data[:half])
            _reach_on_host("sending")
        self._connection.sendall(data[half:])


class _PausingChannel(channel.Channel):
    def __init__(self, connection: socket.socket, *rest: Any) -> None:
        super().__init__(connection, *rest)
        self.socket = _PausingSocket(connection)


class _PaddedRows(fragile.Rows):
    def __getitem__(self, i: int) -> tuple[Tensor, Tensor, Tensor]:
        x, y = super().__getitem__(i)
        return x, y, torch.arange(_PADDING_WORDS, dtype=torch.int32) + torch.randint(1 << 20, ()).item()


def indexed() -> Job:
    fragile.reach = _reach_and_sleep
    # So that the number of local loaders follows a change within a second or two.
    scaler.WINDOW_SECONDS, sizing._RETRY_SECONDS = 0.1, 0.1
    loaders.cores = lambda: 1  # so that it starts with one, on any machine
    return replace(fragile.job(), data_options=())


def stream(source: str = "files") -> Job:
    fragile.reach = _reach_and_sleep
    return replace(streamed.job(source), free_options=("source",))


def large() -> Job:
    """The loss depends on the sum of each example's padding, so a stale or torn slot changes the weights."""
    plain = indexed()
    senders.Channel = _PausingChannel

    def loss(model: nn.Module, batch: Any) -> Loss:
        x, y, padding = batch
        return plain.loss(model, (x + padding.sum(1, keepdim=True, dtype=torch.int32) % 1021 / 1021, y))

    return replace(
        plain, train=lambda: _PaddedRows("train", 200), valid=lambda: _PaddedRows("valid", 40), loss=loss
    )
