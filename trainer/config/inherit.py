"""Which options a run takes from its checkpoint, so that leaving an option out changes nothing."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from loader_workers import StokerError
from loader_workers.command_line.parsing import plain
from trainer.config.run_config import FIXED_ON_RESUME, LENGTH, RunConfig
from trainer.step_ranges import StepRanges

log = logging.getLogger("stoker")

SHAPE_THE_MODEL = (
    *FIXED_ON_RESUME,
    "optim.",
    "average.",
    "precision",
    "threads",
    "valid.metric",
    "valid.mode",
)
"""Prefixes of the options that `predict` and `evaluate` take from a checkpoint."""
PAIRS = LENGTH, ("batch.size", "batch.tokens")
"""Giving one option of a pair replaces both."""
_OF_ONE_START = (
    *("name", "job.", "out", "resume", "branch", "amend", "new_epoch", "init"),
    *("device", "backend", "keys", "insecure", "queue."),
    *("loaders.local", "loaders.connect", "loaders.check_batches", "mirror", "time_limit", "profile"),
    *("metrics.", "report.tensorboard", "report.wandb"),
)
"""Prefixes of the options that say where a start runs and reports. `job.` options go to the job function."""
_GROUPS = "optim.weight_decay_on"
"""A run cannot change its parameter groups, so it keeps them even if its job's default has changed."""


def inherited(
    saved: Mapping[str, Any], given: Collection[str], defaults: Mapping[str, Any], amends: bool
) -> dict[str, Any]:
    """The options that a resumed run takes from its checkpoint. `given` lists those that the user has given.

    An option that the user never gave follows the job's `defaults` if they have it, since the user may have
    edited the job in order to change that option.
    """
    values = {_GROUPS: saved.get(_GROUPS)}
    for key, value in saved.items():
        together = next((pair for pair in PAIRS if key in pair), (key,))
        from_job = defaults.keys() & together and not set(given).intersection(together)
        if key.startswith("seed" if amends else FIXED_ON_RESUME) or not (
            from_job or key.startswith(_OF_ONE_START)
        ):
            values[key] = value
    return values


def skipped_steps(before: str | None, step: int, wanted: int | str | None) -> str | None:
    """`--skip_steps` for a run that is at `step`. Steps already skipped stay listed, whatever is `wanted`."""
    past, ranges = StepRanges.of(before).up_to(step), StepRanges.of(wanted)
    if trained := ranges.up_to(step).first_outside(past):
        raise StokerError(
            f"--skip_steps has step {trained}, but the run has trained on it and is at step {step}; "
            "go back to an earlier checkpoint with --resume, with a new --branch if it has gone back before"
        )
    return str(StepRanges([*past, *ranges])) or None


def changed_options(saved: Mapping[str, Any], config: RunConfig) -> list[str]:
    """A phrase for each option that differs, apart from those of one start."""
    now = config.named.comparable(state := config.state_dict(), state)
    kept = [key for key in saved if key.startswith("job.") or not key.startswith(_OF_ONE_START)]
    changed = config.changed(saved, kept).items()
    return [f"--{key} is {_shown(now[key])} and was {_shown(value)}" for key, value in changed]


def _shown(value: Any) -> Any:
    return "unset" if value is None else value


def log_changes(saved: Mapping[str, Any], config: RunConfig) -> None:
    now = config.named.comparable(state := config.state_dict(), state)
    if changes := changed_options(saved, config):
        log.info(f"changed since the checkpoint: {'; '.join(changes)}")
    for key, default in config.job.defaults.items():
        is_kept = key.startswith(FIXED_ON_RESUME) and key not in config.given
        if is_kept and now[key] not in (None, plain(default)):
            log.warning(
                f"warning: --{key} stays {now[key]}, as the run began; the job's default is now {default}"
                + ", which --amend would take" * (key != "seed")
            )
