"""A feed with no loader processes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from time import perf_counter
from typing import Any

import torch

from loader_workers.client.feed import Feed
from loader_workers.fleet.peers import Request
from loader_workers.protocol.messages import Permit
from loader_workers.randomness.global_rng import undisturbed
from loader_workers.server.builder import Builder
from loader_workers.server.footprint import FootprintMeter
from loader_workers.server.marked_children import MarkedChildren, is_marking
from loader_workers.server.processes import die_with_parent
from loader_workers.spec import DataSpec
from loader_workers.store import throttling


class InlineFeed(Feed):
    """Builds each batch when it is waited for, in this thread, where a debugger can see it."""

    def __init__(self, spec: DataSpec) -> None:
        super().__init__()
        self._meter = FootprintMeter(is_forked=False)
        # A `BatchQueue`'s data set belongs to the user's program, and so do the processes that it starts.
        self._children = MarkedChildren() if spec.job else None
        self._marking = self._children.marking if self._children else nullcontext
        if self._children:
            _end_marked_forks_with_their_parent()
        try:
            with _like_a_loader(), self._marking():
                self._builder = Builder(spec, in_a_loader=False)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if hasattr(self, "_builder"):
            self._builder.close()
        if self._children:
            self._children.close()
        super().close()

    def describe(self) -> dict[str, Any]:
        return self._builder.hello.streams

    def release(self, permit: Permit) -> Request:
        return Request(permit)

    def wait(self, request: Request) -> None:
        if request.answer:
            return
        start = perf_counter()
        with _like_a_loader(), self._marking(), throttling.calling(self.check):
            built = self._builder.build(request.permit, self.learned_cache.value(request.permit.learned))
            request.memory = self.memory_for(request.permit, built.packed.size)
            built.packed.write(request.memory)
        request.answer = built.answer(0, "slot", 0.0, b"")
        if built.retried:
            self._count_retries(built.retried)
        if request.permit.task == "batch":
            stats = self.stats[request.permit.stream]
            stats.add_batch(perf_counter() - start)
            stats.blocked_seconds = stats.build_seconds
            if footprint := self._meter.take():
                stats.add_footprint(footprint)


@cache
def _end_marked_forks_with_their_parent() -> None:
    """/proc shows the environment as it was at `exec`, so a process that has only forked shows no mark."""
    os.register_at_fork(after_in_child=lambda: die_with_parent(os.getppid()) if is_marking() else None)


@contextmanager
def _like_a_loader() -> Iterator[None]:
    """One thread and no autocast, and the caller's random numbers go on undisturbed afterwards."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with undisturbed(), torch.autocast("cpu", enabled=False):
            yield
    finally:
        torch.set_num_threads(threads)
