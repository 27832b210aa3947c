"""Makes a contender of any training loop that ticks it once a step."""

import itertools
import os
import time
from collections.abc import Iterator

import torch

from benchmarks.harness.processes import Judge

_FIRST_STEPS = 10  # compiling, and whatever else happens once


class Stopwatch:
    """Rank 0 times the steps, and stands still between samples. The other ranks wait for it."""

    def __init__(self) -> None:
        self._ticks = _samples() if os.environ.get("RANK", "0") == "0" else itertools.repeat(None)

    def tick(self) -> None:
        next(self._ticks)


def _samples() -> Iterator[None]:
    yield from itertools.repeat(None, _FIRST_STEPS)
    judge = Judge()
    while True:
        seconds = judge.request()["seconds"]
        warm = _now() + seconds / 4  # uses up the batches that were built ahead
        while time.perf_counter() < warm:
            yield
        steps, start = 0, _now()
        while time.perf_counter() < start + seconds:
            yield
            steps += 1
        elapsed = _now() - start
        judge.answer(rate=steps / elapsed, step_ms=1e3 * elapsed / steps)


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
