"""How long a loop waits for its loader when one example in 200 is a hundred times slower than the rest."""

import random
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.harness.sampling import Sample, Samples, interleave
from benchmarks.harness.settings import Settings
from benchmarks.harness.tables import compare, show
from benchmarks.loaders.peers import PRODUCERS
from loader_workers import BatchQueue, DataLoader

OURS, TORCHS = "Stoker's DataLoader", "torch's DataLoader"
_EXAMPLE_SECONDS, _SLOW_SHARE, _SLOWDOWN = 1e-3, 1 / 200, 100
_BATCH_SIZE, _STEPS, _TOY_STEPS = 8, 800, 20
_STEP_SECONDS = 9e-3  # so the workers have work for about 70% of the time


class _Uneven:
    """Each example is the size of a photo, and sleeps as if it came from a slow store."""

    def __init__(self, count: int) -> None:
        self._count, self._slow = count, set(random.Random(0).sample(range(count), int(count * _SLOW_SHARE)))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> np.ndarray:
        time.sleep(_EXAMPLE_SECONDS * (_SLOWDOWN if index in self._slow else 1))
        return np.zeros((3, 224, 224), np.uint8)


def slow_example(settings: Settings) -> dict[str, Samples]:
    dataset = _Uneven(_BATCH_SIZE * (_TOY_STEPS if settings.toy else _STEPS))
    options: dict[str, Any] = {"batch_size": _BATCH_SIZE, "shuffle": True}
    loaders = {
        OURS: partial(DataLoader, dataset, num_workers=PRODUCERS, **options),
        TORCHS: partial(torch.utils.data.DataLoader, dataset, num_workers=PRODUCERS, **options),
        "BatchQueue": partial(BatchQueue, dataset, loaders=PRODUCERS, **options),
    }
    samples = interleave({name: partial(_epoch, make) for name, make in loaders.items()}, settings.rounds)
    show("an epoch", samples, {"wait": "waiting, s", "seconds": "in all, s"})
    compare(samples, OURS, TORCHS, "wait", most=0.4)
    return {"slow_example": samples}


def _epoch(make: Callable[[], Iterable[Any]]) -> Sample:
    start, stepping = time.perf_counter(), 0.0
    for _ in make():
        before = time.perf_counter()
        time.sleep(_STEP_SECONDS)
        stepping += time.perf_counter() - before
    seconds = time.perf_counter() - start
    return {"wait": seconds - stepping, "seconds": seconds}
