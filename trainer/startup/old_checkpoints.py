"""What checkpoints of release 080d4e2 do not record. It is worked out by making the job as it then was."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from loader_workers.config.job_function import JobFunction
from loader_workers.config.parsing import plain
from trainer.config.options import OptimOptions
from trainer.startup.inherit import SHAPE_THE_MODEL
from trainer.startup.run_config import RunConfig
from trainer.step.optimizer_state import OptimizerStates
from trainer.step.optimizers import make_optimizers, settings_of

_ENDED_THE_RUN = ("steps", "epochs", "valid.patience")
"""That release let a run go on when these were left out."""


def guess_given(
    saved: Mapping[str, Any], function: JobFunction, given_now: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """The options to inherit from, and those that the user must have given since they are not the job's."""
    defaults = getattr(function.call(function.without_code(saved, given_now)).job, "defaults", {})
    kept = (*SHAPE_THE_MODEL, "checkpoint.")
    given = [key for key in defaults if key.startswith(kept) and saved.get(key) != plain(defaults[key])]
    return {key: value for key, value in saved.items() if key not in _ENDED_THE_RUN}, given


def guess_initial_settings(
    states: OptimizerStates,
    saved: Mapping[str, Any],
    config: RunConfig,
    model: nn.Module,
) -> None:
    now = config.state_dict()
    if all(now.get(key) == value for key, value in saved.items() if key.startswith(("job.", "optim."))):
        return
    optim = {key[6:]: value for key, value in saved.items() if key.startswith("optim.")}
    job = config.function.call(config.function.without_code(saved, now)).job
    if not job.optimizer and optim["betas"] is None:
        return  # the job had an optimizer of its own, and its code has changed since
    optim["betas"] = optim["betas"] and tuple(optim["betas"])
    for name, optimizer in make_optimizers(job, OptimOptions(**optim), model, config.parallelism).items():
        if name in states.parts:
            states.parts[name].assumed_initial = settings_of(optimizer)
