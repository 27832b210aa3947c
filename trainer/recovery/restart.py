"""What new ranks make of the faults before them: whether to go on, and what those faults have cost."""

import logging
import site
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from time import monotonic, time
from typing import Any, NamedTuple

from loader_workers import StokerError
from loader_workers.command_line.job_function import JobFunction
from trainer.progress import RunProgress
from trainer.ranks.failure import LOCKSTEP_ADVICE
from trainer.ranks.group import Group
from trainer.ranks.parent_link import ParentLink
from trainer.reporting.console import count
from trainer.reporting.setbacks import Setbacks
from trainer.storage.files import checksum
from trainer.storage.records import LIVE_STATES

log = logging.getLogger("stoker")

MAX_FRUITLESS = 3
"""The run ends when this many attempts in a row have got no further."""


class Recovery(NamedTuple):
    """What the parents have told their new ranks, put together."""

    reason: str
    obstacle: str
    """Why the survivors have not saved the last whole step, if they have said."""
    since: float
    """The time of the fault."""
    step: int
    """The furthest step that a rank had finished then."""
    differed: set[int]
    """The ranks whose replicas differed, if that was the fault."""
    suspects: set[int]
    """The ranks whose replicas have differed, over all recoveries."""


def hear_parents(parent: ParentLink, group: Group) -> Recovery | None:
    """None unless a parent has started its rank again. Raises if the run must end. This is a collective."""
    mine = None
    if restart := parent.restart:
        notes = parent.notes()
        mine = {
            "reason": restart.reason or notes.get("reason", ""),
            "obstacle": notes.get("obstacle", ""),
            "seconds_ago": monotonic() - restart.time,
            "fruitless": restart.fruitless,
            "step": parent.cells.step,
            "differed": notes.get("differed", []),
            "suspects": notes.get("suspects", []),
            "edited": next(
                (path for path, old in notes.get("files", {}).items() if _hash(path) != old), None
            ),
        }
        parent.note(reason=mine["reason"])  # in case this attempt does not get as far as saying it
    if not (told := [one for one in group.all_gather(mine) if one]):
        return None
    reason = "; ".join(dict.fromkeys(one["reason"] for one in told if one["reason"])) or "a machine was lost"
    if max(one["fruitless"] for one in told) >= MAX_FRUITLESS:
        advice = f". {LOCKSTEP_ADVICE}" if "SIGABRT" in reason and group.size > 1 else ""
        raise StokerError(
            f"{reason}. {MAX_FRUITLESS} attempts in a row have got no further, so the run ends{advice}"
        )
    if edited := next(filter(None, (one["edited"] for one in told)), None):
        raise StokerError(
            f"{reason}. The run does not go on by itself, since {edited} has changed since it began; "
            "to go on with the file as it is now, give the command again"
        )
    return Recovery(
        reason,
        next(filter(None, (one["obstacle"] for one in told)), ""),
        time() - max(one["seconds_ago"] for one in told),
        max(one["step"] for one in told),
        {rank for one in told for rank in one["differed"]},
        {rank for one in told for rank in one["suspects"]},
    )


def note_files(parent: ParentLink, config: str | None, job: JobFunction) -> None:
    """A new rank reads the job's code and its options again, and must not train on with edited ones.

    Call it as soon as the job has been imported, and again when it has been built and has imported more.
    """
    if not parent.exists:
        return
    libraries = (sys.base_prefix + "/lib", *site.getsitepackages(), site.getusersitepackages())
    modules = job.name.partition(":")[0], getattr(job.function, "__module__", None) or ""
    own = {module.partition(".")[0] for module in modules}  # the job's packages, even if they are installed
    files = {
        name: vars(module).get("__file__")
        for name, module in list(sys.modules.items())
        if name not in parent.preloaded and hasattr(module, "__dict__")
    }
    paths = [
        path
        for name, path in files.items()
        if isinstance(path, str) and (name.partition(".")[0] in own or not path.startswith(libraries))
    ]
    paths += [str(Path(config).expanduser().absolute())] if config else []
    noted = parent.notes().get("files", {})
    parent.note(
        files={path: _hash(path) for path in paths if path not in noted and Path(path).is_file()} | noted
    )


def count_setbacks(
    parent: ParentLink,
    recovery: Recovery | None,
    before: Mapping[str, Any],
    progress: RunProgress,
    command_began: float,
) -> Setbacks:
    """Call this as training begins. `before` is the run's last status, or is empty for a new run."""
    setbacks, step = Setbacks(parent, before), progress.step
    if before or recovery:
        progress.restarts = max(progress.restarts, before.get("restarts", 0) + 1)
    if before:
        setbacks.leave_out(max(0.0, command_began - before["updated"]))
    if recovery:
        reached = max(recovery.step, before.get("step", 0) if before.get("state") in LIVE_STATES else 0)
        setbacks.recoveries += 1
        setbacks.add(recovery.since, reached, step)
        for rank in recovery.differed:
            setbacks.differences[str(rank)] = setbacks.differences.get(str(rank), 0) + 1
        log.info(
            f"recovered in {time() - recovery.since:.1f} s, and {_cost(reached, step)}: {recovery.reason}"
        )
        if reached > step and recovery.obstacle and not recovery.differed:
            log.info(f"the last whole step was not saved, since {recovery.obstacle}")
    elif before.get("state") in (*LIVE_STATES, "failed"):
        setbacks.add(max(before["updated"], command_began), before["step"], step)
        if before["step"] > step:
            log.info(f"the run was last seen at step {before['step']}, so {_cost(before['step'], step)}")
    parent.note(reason="", obstacle="", differed=[], error=None)
    parent.cells.step = parent.cells.first_step = step
    return setbacks


def _cost(reached: int, resumed: int) -> str:
    lost = reached - resumed
    return f"{count(lost, 'step')} {'was' if lost == 1 else 'were'} lost" if lost > 0 else "no step was lost"


def _hash(path: str) -> str | None:
    with suppress(OSError, StokerError):
        return checksum(Path(path))
    return None
