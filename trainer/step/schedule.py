"""Learning-rate schedules: the built-in ones, and a job's own torch schedulers."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from loader_workers import StokerError
from trainer.config.cadence import Cadence
from trainer.config.options import OptimOptions
from trainer.job import Job
from trainer.progress import Progress
from trainer.stateful import Stateful


def factor(options: OptimOptions, position: int, horizon: int, epoch: int = 0, drops: int = 0) -> float:
    """The fraction of the peak learning rate after `position` updates, and `drops` reductions on plateaus."""
    kind, warmup = options.schedule, options.warmup or 0
    decay = 0.5 if options.decay is None else options.decay
    if kind == "noam":
        return min((position + 1) / warmup, math.sqrt(warmup / (position + 1)))
    if kind in ("linear", "cosine", "one_cycle"):
        position = min(position, max(horizon - 1, 0))  # past its horizon it holds its last rate
    if kind == "one_cycle":
        warmup = round(0.3 * horizon) if options.warmup is None else warmup
        if position < warmup:
            return 1 - (1 - 1 / 25) * (1 + math.cos(math.pi * position / warmup)) / 2
    rise = min(1.0, (position + 1) / warmup) if warmup else 1.0
    if kind == "exponential":
        return rise * decay ** Cadence.of(options.decay_every or "1epoch", "").periods(position, epoch)
    if kind == "plateau":
        return rise * decay**drops
    if kind in (None, "constant"):
        return rise
    done, floor = max(0, position - warmup) / max(1, horizon - warmup), options.floor or 0.0
    left = 1 - done if kind == "linear" else (1 + math.cos(math.pi * done)) / 2
    return rise * (floor + (1 - floor) * left)


class Schedule(Stateful):
    """A built-in schedule. It scales each parameter group's initial learning rate by `factor`."""

    def __init__(self, optimizer: Optimizer, options: OptimOptions, progress: Progress) -> None:
        self.position = 0
        self._optimizer, self._options, self._progress = optimizer, options, progress
        self._peaks = [group["lr"] for group in optimizer.param_groups if "lr" in group]
        self._drops = self._bad_validations = 0

    def apply(self) -> None:
        """Set the rates for the coming update."""
        if self._options.schedule or self._options.warmup:  # else the job may be setting them itself
            fraction = factor(
                self._options, self.position, self._progress.horizon, self._progress.epoch, self._drops
            )
            for group, peak in zip(self._optimizer.param_groups, self._peaks, strict=True):
                group["lr"] = peak * fraction

    def advance(self) -> None:
        self.position += 1

    def validated(self, score: float, improved: bool) -> None:
        self._bad_validations = 0 if improved else self._bad_validations + 1
        if self._options.schedule == "plateau" and self._bad_validations >= (
            self._options.plateau_patience or 2
        ):
            self._drops, self._bad_validations = self._drops + 1, 0

    def state_dict(self) -> dict[str, Any]:
        return {"position": self.position, "cuts": self._drops, "stale": self._bad_validations}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.position, self._drops, self._bad_validations = saved["position"], saved["cuts"], saved["stale"]


class JobSchedule(Schedule):
    """A torch scheduler, stepped after each update, or after each validation if it looks for plateaus."""

    def __init__(self, optimizer: Optimizer, make: Callable[..., Any], progress: Progress) -> None:
        super().__init__(optimizer, OptimOptions(), progress)
        bounded = needs_arguments(make, 2)
        self._scheduler = make(optimizer, progress.horizon) if bounded else make(optimizer)
        self._end = progress.horizon if bounded else getattr(self._scheduler, "total_steps", math.inf)

    def advance(self) -> None:
        super().advance()
        if self.position < self._end and not isinstance(self._scheduler, ReduceLROnPlateau):
            self._scheduler.step()

    def validated(self, score: float, improved: bool) -> None:
        if isinstance(self._scheduler, ReduceLROnPlateau):
            self._scheduler.step(score)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "scheduler": self._scheduler.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        self._scheduler.load_state_dict(saved["scheduler"])


def make_schedules(
    job: Job, optim: OptimOptions, optimizers: Mapping[str, Optimizer], progress: Progress
) -> dict[str, Schedule]:
    given = job.scheduler or {}
    makers = given if isinstance(given, Mapping) else dict.fromkeys(optimizers, given)
    for name in makers.keys() - optimizers.keys():
        raise StokerError(
            f"the job has a scheduler for {name!r}, but its optimizers are {', '.join(optimizers)}"
        )
    if len(makers) == len(optimizers) and (optim.schedule or optim.warmup):
        raise StokerError(
            "--optim.schedule and --optim.warmup would have no effect: the job has its own schedulers"
        )
    return {
        name: JobSchedule(one, makers[name], progress) if name in makers else Schedule(one, optim, progress)
        for name, one in optimizers.items()
    }


def needs_arguments(function: Callable[..., Any], count: int) -> bool:
    """Whether a job's function has at least this many positional parameters without a default."""
    parameters = inspect.signature(function).parameters.values()
    return count <= sum(
        one.default is one.empty and one.kind <= one.POSITIONAL_OR_KEYWORD for one in parameters
    )
