"""Refuses a start that would take one experiment for another, or drop its mirror unawares."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from loader_workers import StokerError
from trainer.startup.run_config import RunConfig
from trainer.startup.start_point import StartPoint

_TRAINING = ("seed", "batch.", "optim.", "average.", "precision", "job.")
"""Prefixes of the options that tell one experiment from another."""


def check_same_run(start: StartPoint, config: RunConfig, given: Collection[str], at_end: bool) -> None:
    """`given` lists this command's options. `at_end` is whether the run that resumes has no step left."""
    keys = [key for key, value in start.options.items() if _shapes_training(key, value, config)]
    changes = config.changes(start.options, keys)
    if start.unasked_mirror and not _same_name(Path(start.options["out"]), config.out):
        if at_end:  # this command could be a sweep's baseline, which would get the other run's weights
            changes += [
                f"--{key} is left out" for key in start.given or () if key in keys and key not in given
            ]
        if (config.options.steps or start.step) < start.step:
            changes.append(f"--steps is {config.options.steps}, but that run is at step {start.step}")
        if changes:
            raise StokerError(
                f"the mirror {start.unasked_mirror} holds the run of the folder {start.options['out']}, with "
                f"other options: {'; '.join(changes)}. For a new run give another --mirror. To begin it at "
                f"that run's checkpoint, add --resume {start.unasked_mirror}; with this same --mirror, that "
                "goes on with the run itself"
            )
    if at_end and changes:
        raise StokerError(
            f"the run in {start.path} has no step left to train, so these would have no effect: "
            f"{'; '.join(changes)}. For a new run give another --out, or raise --steps or --epochs"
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
