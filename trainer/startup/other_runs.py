"""Refuses a start that would take one experiment for another, or drop its mirror unawares."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from loader_workers import StokerError
from trainer.periodic.tasks import is_at_end
from trainer.startup.build_training import Training
from trainer.startup.run_config import RunConfig
from trainer.startup.start_point import StartPoint

UNNAMED_JOB = "job"
"""The name of every run for which `fit` was given a `Job`, and not a function."""
_TRAINING = ("seed", "batch.", "optim.", "average.", "precision", "job.")
"""Prefixes of the options that tell one experiment from another."""


def check_same_run(start: StartPoint, training: Training, given: Collection[str]) -> None:
    """For a run that resumes. `given` lists the options of this command."""
    config = training.config
    has_no_step_left = is_at_end(config.options, training.progress, training.early_stopping)
    is_elsewhere = bool(start.unasked_mirror) and not _same_name(Path(start.options["out"]), config.out)
    keys = [key for key, value in start.options.items() if _shapes_training(key, value, config)]
    changes = config.changes(start.options, keys)
    changes = changes or [f"the optimizer has another {key}" for key in training.changed_settings]
    if config.named.name == UNNAMED_JOB and (is_elsewhere or "out" not in {*given, *config.job.defaults}):
        changes.append("a Job that is given as an object may differ in anything")
    if is_elsewhere:
        if has_no_step_left:  # as a sweep's baseline, this command would get the other run's weights
            left_out = [key for key in start.given or () if key in keys and key not in given]
            changes += [f"--{key} is left out" for key in left_out]
        if (config.options.steps or training.progress.step) < training.progress.step:
            changes.append(f"--steps is {config.options.steps}, and that run is past it")
        if changes:
            raise StokerError(
                f"the mirror {start.unasked_mirror} holds the run of the folder {start.options['out']}, and "
                f"this is another: {'; '.join(changes)}. For a new run give another --mirror. To begin it at "
                f"that run's checkpoint, add --resume {start.unasked_mirror}; with this same --mirror, that "
                "goes on with the run itself"
            )
    if has_no_step_left and changes:
        raise StokerError(
            f"the run in {start.path} has no step left to train, and this is another: {'; '.join(changes)}. "
            "For a new run give another --out, or to go on with that one raise --steps or --epochs"
        )


def check_keeps_mirror(latest: Mapping[str, Any], config: RunConfig, given: Collection[str]) -> None:
    """`latest` holds the options of the folder's latest start. A copy of the folder has no mirror yet."""
    left_out = latest.get("mirror") and not config.options.mirror and "mirror" not in given
    if left_out and _is_same_folder(Path(latest["out"]), config.out):
        raise StokerError(
            f"the run in {config.out} is mirrored; give --mirror {latest['mirror']} again, "
            "or --mirror null to go on without it"
        )


def _shapes_training(key: str, value: Any, config: RunConfig) -> bool:
    """A job's free options include the places of its data, which differ between machines."""
    is_place = key.removeprefix("job.") in config.job.free_options and "/" in str(value)
    return key.startswith(_TRAINING) and not is_place


def _same_name(one: Path, other: Path) -> bool:
    """Of an absolute path only the last part counts, since machines mount their disks in other places."""
    return one.name == other.name if one.is_absolute() or other.is_absolute() else one == other


def _is_same_folder(before: Path, now: Path) -> bool:
    """A relative path may have been given in another working directory."""
    return before.resolve() == now.resolve() or now.resolve().parts[-len(before.parts) :] == before.parts
