"""Refuses a start that would take one experiment for another, or drop its mirror unawares."""

import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from loader_workers import StokerError
from trainer.config.run_config import LENGTH, TRAINING, RunConfig
from trainer.mirror import urls
from trainer.mirror.contents import MARKER
from trainer.periodic.tasks import is_at_end
from trainer.startup.build_training import Training
from trainer.startup.start_point import StartPoint
from trainer.step.horizon import PLANNED_WITH, check_keeps_horizon, how_to_train_further
from trainer.storage.run_folder import RunFolder

_SAME_AS_UNSET = {"optim.schedule": "constant", "optim.warmup": 0, "optim.clip": 0, "optim.floor": 0}
_SAME_AS_UNSET |= {"optim.weight_decay_on": "all"}


def check_same_run(start: StartPoint, training: Training, given: Collection[str]) -> None:
    """Refuse to resume a run that this command does not describe. `given` lists the command's options."""
    config, schedules = training.config, training.schedules
    has_no_step_left = is_at_end(config.options, training.progress, training.early_stopping)
    if config.amends:
        if has_no_step_left:
            raise StokerError(
                f"--amend would have no effect, since the run in {start.path} has no step left to train; "
                f"raise --steps or --epochs{', since --new_epoch ends an epoch' * config.options.new_epoch}"
            )
        return
    keys = _compared_keys(start, training)
    if start.unasked_mirror and Path(start.options["out"]).resolve() != config.out.resolve():
        changes = _changes(start, training, keys, is_named=False)
        left_out = _left_out(start, training, given, keys if has_no_step_left else [])
        changes += [f"--{key} is left out" for key in left_out]
        if changes:
            raise StokerError(
                f"the mirror {start.unasked_mirror} holds the run of the folder {start.options['out']}, and "
                f"this is another: {'; '.join(changes)}. For a new run give another --mirror. To begin it at "
                f"that run's checkpoint, add --resume {start.unasked_mirror}; with this same --mirror, that "
                "goes on with the run itself"
            )
    is_named = "out" in {*given, *config.job.defaults}
    changes = _changes(start, training, keys, is_named) if has_no_step_left else []
    if changes and not _is_an_earlier_stage(start, training, keys):
        places = "--out and --mirror" if config.options.mirror else "--out"
        raise StokerError(
            f"the run in {start.path} has no step left to train, and this is another: {'; '.join(changes)}. "
            f"For a new run give another {places}. To train that one further, "
            f"{how_to_train_further(schedules)}"
        )
    if not has_no_step_left:
        assert start.checkpoint  # not `start.options`, which after going back have the latest length
        changed = config.changed(start.checkpoint.options, PLANNED_WITH)
        check_keeps_horizon(schedules, training.progress, training.target_steps, changed)


def check_keeps_mirror(latest: Mapping[str, Any], config: RunConfig, given: Collection[str]) -> None:
    """`latest` holds the options of the folder's latest start. A copy of the folder has no mirror yet."""
    left_out = latest.get("mirror") and not config.options.mirror and "mirror" not in given
    if left_out and _is_same_folder(Path(latest["out"]), config.out):
        raise StokerError(
            f"the run in {config.out} is mirrored; give --mirror {latest['mirror']} again, "
            "or --mirror null to go on without it"
        )


def check_is_no_mirror(folder: RunFolder) -> None:
    """Refuse a mirror as `--out`, since its own run may still write to it. A copy of a mirror is fine."""
    mirror = (folder.path / MARKER).exists() and folder.read_config().get("mirror")
    if mirror and Path(urls.checked(mirror)).resolve() == folder.path.resolve():
        raise StokerError(
            f"{folder.path} is a run's mirror; to go on with that run give it as --mirror, with another --out"
        )


def _changes(start: StartPoint, training: Training, keys: list[str], is_named: bool) -> list[str]:
    """`is_named` is whether the user has named this run's own folder."""
    changes = training.config.changes(start.options, keys)
    changes = changes or [f"the optimizer has another {key}" for key in training.changed_settings]
    if training.config.function.is_ambiguous and not is_named:
        changes.append("a Job object, or a function that has been defined again, may differ in anything")
    return changes


def _left_out(start: StartPoint, training: Training, given: Collection[str], keys: list[str]) -> list[str]:
    """What the mirror's run was given and this command lacks: `--resume`, `--init`, or any of `keys`."""
    lineage, options = start.lineage, training.config.options
    is_branch = lineage.resume and lineage.resume.run != lineage.run
    source = "resume" if is_branch else "init" if lineage.init else None
    sources = [source] if source and not (options.resume or options.init) else []
    inherited = {*(start.given or ())}.intersection(keys).difference(given)
    return sources + sorted(inherited)


def _compared_keys(start: StartPoint, training: Training) -> list[str]:
    """The options that make a run what it is. Paths among a job's free options differ between machines."""
    before, now = start.options, training.config.state_dict()
    free = [f"job.{name}" for name in training.config.job.free_options]
    alike = [key for key in free if "/" in str(before.get(key))]
    alike += [key for key, unset in _SAME_AS_UNSET.items() if {before.get(key), now[key]} == {None, unset}]
    prefixes = TRAINING + LENGTH if _is_past_its_end(training) else TRAINING
    return [key for key in before if key.startswith(prefixes) and key not in alike]


def _is_an_earlier_stage(start: StartPoint, training: Training, keys: list[str]) -> bool:
    """A script that trains in stages runs them all again after a crash, and finished stages do nothing."""
    config, earlier = training.config, start.earlier_values(training.config)
    changed = config.changed(start.options, keys)
    now = config.named.comparable(config.state_dict(), changed)
    had_these = earlier is None or all(now[key] in earlier[key] for key in changed)
    return had_these and _is_past_its_end(training)


def _is_past_its_end(training: Training) -> bool:
    options, progress = training.config.options, training.progress
    epochs_begun = progress.epoch + (not progress.epoch_ended)
    return progress.step > (options.steps or math.inf) or epochs_begun > (options.epochs or math.inf)


def _is_same_folder(before: Path, now: Path) -> bool:
    """A relative path may have been given in another working directory."""
    return before.resolve() == now.resolve() or now.resolve().parts[-len(before.parts) :] == before.parts
