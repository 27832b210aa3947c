"""Refuses a run whose length does not suit its schedule.

The horizon is the run's length at its first start, or at its latest amendment.
"""

import logging
from collections.abc import Collection, Iterable

from loader_workers import StokerError
from trainer.progress import RunProgress
from trainer.step.schedule import Schedule

log = logging.getLogger("stoker")

SHAPE = ("optim.schedule", "optim.floor", "optim.cooldown")
PLANNED_WITH = ("steps", "epochs", *SHAPE)
"""The options that decide where a schedule ends, and at what rate."""


def check_enough_rates(schedules: Iterable[Schedule], updates: int) -> None:
    for schedule in schedules:
        if updates > schedule.most_updates:
            raise StokerError(
                f"{schedule.name} has total_steps={schedule.most_updates}, but the run has {updates} steps. "
                "For a new run, make it from the horizon: `scheduler(optimizer, horizon)`. To train a "
                "finished run further, give another --out, with --init to start from its weights"
            )


def check_keeps_horizon(
    schedules: Iterable[Schedule], progress: RunProgress, end: int | None, changed: Collection[str]
) -> None:
    """Check a run that resumes, and will stop at step `end` if that is known.

    `changed` lists the options of `PLANNED_WITH` that differ from the checkpoint's.
    """
    horizon = progress.horizon
    if not changed or end == horizon:
        return
    reaches_horizon = (end or progress.step) >= horizon
    is_reshaped = any(key in changed for key in SHAPE)
    for schedule in schedules:
        if not schedule.ends_at_horizon:
            continue
        if reaches_horizon and not is_reshaped and schedule.has_floor():
            log.info(f"{schedule.name} ends at step {horizon}, and the rest of the run keeps its last rate")
            continue
        if not reaches_horizon:
            result = f"a run that ends {f'at step {end}' if end else 'with an epoch'} may not reach its floor"
        elif is_reshaped:
            result = "from there on the learning rate would be flat"
        else:
            result = "from there on the learning rate would be nearly zero"
        cure = "give another --out, with --init to start from this run's weights"
        if progress.step < horizon:
            cure = f"Give --steps {horizon}; or to plan the schedule again from here, --amend LABEL"
        elif is_reshaped or schedule.has_floor():
            cure = "To plan the schedule again from here, give --amend LABEL"
        else:
            cure = f"Amend an earlier checkpoint, with --resume and --amend LABEL; or {cure}"
        raise StokerError(f"{schedule.name} ends at step {horizon}, as it was planned, so {result}. {cure}")


def how_to_train_further(schedules: Iterable[Schedule]) -> str:
    """The advice for a finished run."""
    if all(schedule.has_floor() for schedule in schedules if schedule.ends_at_horizon):
        return "raise --steps or --epochs"
    return "start from its weights with --init, since its schedule has ended"
