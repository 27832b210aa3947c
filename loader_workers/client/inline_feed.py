"""A feed with no loader processes."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import numpy as np
import torch

from loader_workers.client.feed import Feed
from loader_workers.client.permit_scheduler import Request
from loader_workers.protocol.messages import Answer, Permit
from loader_workers.server.builder import Builder
from loader_workers.stream import DataSpec


class InlineFeed(Feed):
    """Builds each batch when it is waited for, in this thread, where a debugger can see it."""

    def __init__(self, spec: DataSpec) -> None:
        super().__init__()
        with _like_a_loader():
            self._builder = Builder(spec)

    def describe(self) -> dict[str, Any]:
        return self._builder.hello.streams

    def release(self, permit: Permit) -> Request:
        return Request(permit)

    def wait(self, request: Request) -> None:
        if request.answer:
            return
        start = perf_counter()
        with _like_a_loader():
            packed, skipped = self._builder.build(
                request.permit, self.learned_cache.value(request.permit.learned)
            )
            request.memory = self._memory_for(request.permit, packed.size)
            packed.write(request.memory)
        request.answer = Answer(0, "slot", packed.tree, packed.size, skipped=skipped)
        if self._builder.retried:
            self._count_retries(self._builder.retried)
        if request.permit.task == "batch":
            stats = self.stats[request.permit.stream]
            stats.batches += 1
            stats.build_seconds += perf_counter() - start
            stats.blocked_seconds = stats.build_seconds


@contextmanager
def _like_a_loader() -> Iterator[None]:
    """One thread and no autocast, and the caller's random numbers go on undisturbed afterwards."""
    python, numpy, threads = random.getstate(), np.random.get_state(), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
            yield
    finally:
        torch.set_num_threads(threads)
        random.setstate(python)
        np.random.set_state(numpy)
