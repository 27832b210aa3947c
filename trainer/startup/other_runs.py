"""Refuses a start that would take one experiment for another, or drop its mirror unawares."""

import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from loader_workers import StokerError
from trainer.periodic.tasks import is_at_end
from trainer.startup.build_training import Training
from trainer.startup.run_config import TRAINING, RunConfig
from trainer.startup.start_point import StartPoint

UNNAMED_JOB = "job"
"""The name of every run for which `fit` was given a `Job`, and not a function."""


def check_same_run(start: StartPoint, training: Training, given: Collection[str]) -> None:
    """For a run that resumes. `given` lists the options of this command."""
    config = training.config
    has_no_step_left = is_at_end(config.options, training.progress, training.early_stopping)
    if start.unasked_mirror and not _same_name(Path(start.options["out"]), config.out):
        changes = _changes(start, training, is_named=False)
        if has_no_step_left:  # as a sweep's baseline, this command would get the other run's weights
            left_out = {*(start.given or ())}.intersection(_training_keys(start, config)).difference(given)
            changes += [f"--{key} is left out" for key in sorted(left_out)]
        if _is_past_its_end(training):
            changes.append("--steps or --epochs would end it before that run's checkpoint")
        if changes:
            raise StokerError(
                f"the mirror {start.unasked_mirror} holds the run of the folder {start.options['out']}, and "
                f"this is another: {'; '.join(changes)}. For a new run give another --mirror. To begin it at "
                f"that run's checkpoint, add --resume {start.unasked_mirror}; with this same --mirror, that "
                "goes on with the run itself"
            )
    is_named = "out" in {*given, *config.job.defaults}
    changes = _changes(start, training, is_named) if has_no_step_left else []
    if changes and not _is_an_earlier_stage(start, training):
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


def _changes(start: StartPoint, training: Training, is_named: bool) -> list[str]:
    """`is_named` is whether the user has named this run's own folder."""
    config = training.config
    changes = config.changes(start.options, _training_keys(start, config))
    changes = changes or [f"the optimizer has another {key}" for key in training.changed_settings]
    if config.named.name == UNNAMED_JOB and not is_named:
        changes.append("a Job that is given as an object may differ in anything")
    return changes


def _training_keys(start: StartPoint, config: RunConfig) -> list[str]:
    """A job's free options include the places of its data, which differ between machines."""
    free = [f"job.{name}" for name in config.job.free_options]
    places = [key for key in free if "/" in str(start.options.get(key))]
    return [key for key in start.options if key.startswith(TRAINING) and key not in places]


def _is_an_earlier_stage(start: StartPoint, training: Training) -> bool:
    """A script that trains in stages runs them all again after a crash, and the first have nothing to do."""
    config, earlier = training.config, start.earlier_values(training.config)
    changed = config.changed(start.options, _training_keys(start, config))
    now = config.named.comparable(config.state_dict(), changed)
    had_these = earlier is None or all(now[key] in earlier[key] for key in changed)
    return had_these and _is_past_its_end(training)


def _is_past_its_end(training: Training) -> bool:
    options, progress = training.config.options, training.progress
    epochs_begun = progress.epoch + (not progress.epoch_ended)
    return progress.step > (options.steps or math.inf) or epochs_begun > (options.epochs or math.inf)


def _same_name(one: Path, other: Path) -> bool:
    """Of an absolute path only the last part counts, since machines mount their disks in other places."""
    return one.name == other.name if one.is_absolute() or other.is_absolute() else one == other


def _is_same_folder(before: Path, now: Path) -> bool:
    """A relative path may have been given in another working directory."""
    return before.resolve() == now.resolve() or now.resolve().parts[-len(before.parts) :] == before.parts
