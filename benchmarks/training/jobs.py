"""The jobs that the trainer's benchmarks run."""

import itertools
import statistics
import time
from collections.abc import Generator, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.harness.processes import HarnessClient
from benchmarks.harness.step_timer import StepTimer
from benchmarks.loaders.datasets import Numbers
from benchmarks.training.ddp_baseline import mlp_model, random_dataset
from trainer import Job, Loss

NEVER = 10**9
_SAVE_STEPS = 2000
_STEP_SECONDS = 0.02
_BASELINE_STEPS = 50  # timed before each save, to learn what an undisturbed step takes


def numbers(size: int = 1000) -> Job:
    """A trivial model, on a data set of any size."""

    def loss(model: nn.Module, batch: Tensor) -> Loss:
        return Loss(model(batch[:, None] / size).square().sum(), len(batch))

    return Job(model=lambda: nn.Linear(1, 1), train=lambda: Numbers(size), loss=loss)


def mlp(width: int = 512, wait_seconds: float = 0.0) -> Job:
    """The same model and data as `ddp_baseline`."""
    timer = StepTimer()

    def loss(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Loss:
        timer.tick()
        inputs, labels = batch
        return Loss(F.cross_entropy(model(inputs), labels, reduction="sum"), len(labels))

    defaults = {"steps": NEVER, "checkpoint.every": NEVER}
    return Job(
        model=lambda: mlp_model(width, wait_seconds), train=random_dataset, loss=loss, defaults=defaults
    )


def large_model(megabytes: int) -> nn.Module:
    """Nearly all of it is frozen, so that a step takes a known time and any delay shows."""
    frozen = [nn.Parameter(torch.rand(10**6), requires_grad=False) for _ in range(megabytes // 4)]
    return nn.ModuleDict({"frozen": nn.ParameterList(frozen), "head": nn.Linear(1, 1)})


def large(megabytes: int = 1000, run: Path = Path()) -> Job:
    """Measures how long its own checkpoints delay it. `run` must be the run's `--out`."""
    ticks = _time_saves(run)

    def loss(model: nn.ModuleDict, batch: Tensor) -> Loss:
        next(ticks)
        return Loss(model["head"](torch.ones(1)).square().sum(), 1)

    defaults = {"steps": NEVER, "checkpoint.every": _SAVE_STEPS, "checkpoint.keep": 1}
    return Job(model=lambda: large_model(megabytes), train=Numbers, loss=loss, defaults=defaults)


def _time_saves(run: Path) -> Iterator[None]:
    """Advanced once a step. Each sample is one checkpoint.

    Steps run without sleeping until shortly before the save. They are then timed until it is on disk.
    """
    harness, step = HarnessClient(), 0
    for saved in itertools.count(_SAVE_STEPS, _SAVE_STEPS):
        harness.next_request()
        yield from itertools.repeat(None, saved - step - _BASELINE_STEPS - 1)
        times: list[float] = []
        while not (run / f"checkpoints/step-{saved:08d}").exists():
            times.append((yield from _timed_step()))
        baseline, saving = statistics.mean(times[:_BASELINE_STEPS]), times[_BASELINE_STEPS:]
        step = saved - 1 + len(saving)
        harness.reply(
            stall_ms=saving[0] - baseline, lost_ms=sum(saving) - baseline * len(saving), disk_ms=sum(saving)
        )


def _timed_step() -> Generator[None, None, float]:
    start = time.perf_counter()
    time.sleep(_STEP_SECONDS)  # as a host waits for its GPU
    yield
    return 1e3 * (time.perf_counter() - start)
