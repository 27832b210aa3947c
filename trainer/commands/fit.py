"""`trainer.fit`: training from a script or a notebook."""

import gc
import inspect
import signal
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from torch import nn

from loader_workers import StokerError
from loader_workers.command_line.job_function import JobFunction
from loader_workers.command_line.user_options import UserOptions
from trainer.commands.trained_model import load_model
from trainer.config.resolve import load_job, options_from_python
from trainer.config.run_config import RunConfig
from trainer.job import Job
from trainer.startup.embedded import global_settings_restored, run_embedded
from trainer.startup.process import RankProcess
from trainer.startup.train import train
from trainer.storage.checkpoint_folder import find_checkpoint
from trainer.storage.records import METRICS
from trainer.storage.run_folder import RunFolder

_first_functions: dict[str, weakref.ref[Any]] = {}
"""The first job function of each name that this process has trained."""


@dataclass(frozen=True)
class FitResult:
    """What `fit` returns. It unpacks as `model, metrics, out`."""

    metrics: dict[str, float]
    """The latest value of each entry in `metrics.jsonl`."""
    out: Path
    step: int
    finished: bool
    """False if `time_limit` or `stoker stop` stopped the run before its end."""
    _get_model: Callable[[], nn.Module] = field(repr=False)

    @cached_property
    def model(self) -> nn.Module:
        """The model in `eval()`, with the last step's weights: neither the best weights nor the EMA.

        A model that was sharded is read from the last checkpoint at its first use, whole and onto the CPU.
        """
        return self._get_model()

    def __iter__(self) -> Iterator[Any]:
        return iter((self.model, self.metrics, self.out))


def fit(job: Job | Callable[..., Job] | str, options: Mapping[str, Any] | None = None) -> FitResult:
    """Train as `python -m trainer.main` would, alone or as one of torchrun's ranks.

    Args:
        job: A `Job`, a function that returns a `Job`, or a job's name as the command takes it.
        options: The command's options, named without dashes: `{"steps": 100, "batch.size": 4}`.
    """
    result, signal_number, unmirrored = run_embedded(partial(_fit, job, options_from_python(options or {})))
    gc.collect()  # the optimizers' state is in reference cycles, and the caller may need the GPU's memory
    if signal_number == signal.SIGINT:
        raise KeyboardInterrupt(*filter(None, [unmirrored]))
    if unmirrored:
        raise StokerError(unmirrored)
    if signal_number:
        raise StokerError(
            f"stopped by {signal.Signals(signal_number).name} at step {result.step}; "
            f"the checkpoint is in {result.out}"
        )
    return result


def _fit(job: Any, given: UserOptions, process: RankProcess) -> tuple[FitResult, int, str | None]:
    training, ending = train(process, _job_function(job), given)
    config, model = training.config, training.built.model
    for updater in training.updaters.values():
        updater.close()
    metrics = process.group.broadcast(process.group.rank == 0 and _latest_metrics(config.out))
    get_model: Callable[[], nn.Module] = model.eval
    if config.parallelism.shards:  # a copy of the config, since the original holds the sharded model
        get_model = partial(_read_model, replace(config), config.out.absolute())
    result = FitResult(metrics, config.out, training.progress.step, ending.finished, get_model)
    return result, training.built.rank.stopper.signal_received(), ending.unmirrored


def _job_function(job: Any) -> JobFunction:
    if isinstance(job, str):
        return load_job(job)
    if isinstance(job, Job):
        return load_job("job", lambda: replace(job, data_options=None, free_options=()), is_ambiguous=True)
    if not callable(job) or isinstance(job, nn.Module):
        raise StokerError(
            f"`fit` takes a trainer.Job, a function that returns one, or its name, not a {type(job).__name__}"
        )
    if isinstance(job, partial):
        raise StokerError('give `fit` the function itself, and its arguments as options such as "job.width"')
    name = _name_of(job)
    # A loop or a notebook may define a function again, with other code or values.
    is_redefined = (
        inspect.isfunction(job) and _first_functions.setdefault(name, weakref.ref(job))() is not job
    )
    return load_job(name, job, is_ambiguous=is_redefined)


def _name_of(function: Any) -> str:
    """The name that the command would be given, so that `fit` and the command resume each other's runs."""
    module, main = function.__module__, sys.modules["__main__"]
    if module == "__main__" and hasattr(main, "__file__"):
        module = main.__spec__.name if main.__spec__ else Path(str(main.__file__)).stem
    name = f"{module}:{getattr(function, '__name__', type(function).__name__)}"
    return next((entry.name for entry in entry_points(group="stoker.jobs", value=name)), name)


def _latest_metrics(out: Path) -> dict[str, float]:
    """Reads the file, since a run that had already finished has reported nothing in this process."""
    latest: dict[str, Any] = {}
    for record in RunFolder(out).records(METRICS):
        latest |= record
    latest.pop("time", None)
    return {key: float("nan") if value is None else value for key, value in latest.items()}


def _read_model(config: RunConfig, out: Path) -> nn.Module:
    with global_settings_restored():
        return load_model(find_checkpoint(out), config, raw=True)[0]
