"""`stoker status`: a run's progress and its bottleneck, from its folder or from a live rank."""

import json
import time
import urllib.request
from collections.abc import Iterator, Mapping
from datetime import timedelta
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import urljoin

from loader_workers.errors import StokerError
from trainer.storage.ownership import is_locked
from trainer.storage.records import STATUS, read_status

BAD_STATES, BAD_STATUS = ("failed", "killed", "unmirrored"), 3
"""A run in such a state gives this exit status. The status 1 is for a fault of the command itself."""
_TIMEOUT_SECONDS = 10
_MAX_RANKS_SHOWN = 16
_UNLOCKED_SECONDS = 60
"""In a recovery, nothing holds the folder's lock until the new rank 0 has imported the job."""


def show_status(target: str | None, as_json: bool = False) -> int:
    """`target` is a run's folder or a rank's metrics URL. Default: the run in runs/ that reported last."""
    target = target or str(_newest_run(Path("runs")))
    live = target.startswith(("http://", "https://"))
    if "://" in target and not live:
        raise StokerError(f"a mirror has no status; name the run's folder or a rank's URL, not {target}")
    try:
        status = _fetch_status(target) if live else status_of(Path(target))
        lines = list(_describe(status))
    except (ValueError, LookupError, TypeError):
        raise StokerError(
            f"{target} gives no status that can be read; name a run's folder or a rank's URL"
        ) from None
    print(json.dumps(status) if as_json else f"{target}: " + "\n".join(lines))
    return BAD_STATUS if status["state"] in BAD_STATES else 0


def _newest_run(runs: Path) -> Path:
    found = list(runs.glob(f"*/{STATUS}"))
    if not found:
        raise StokerError(f"there is no run in {runs.absolute()}; name a run's folder or a rank's URL")
    return max(found, key=lambda path: path.stat().st_mtime).parent


def _fetch_status(url: str) -> dict[str, Any]:
    try:
        with urllib.request.urlopen(urljoin(url, "status"), timeout=_TIMEOUT_SECONDS) as answer:
            return json.load(answer)
    except (OSError, HTTPException) as error:
        reason = getattr(error, "reason", error)
        raise StokerError(f"cannot read {url}: {reason}; if the run has ended, name its folder") from None


def status_of(folder: Path) -> dict[str, Any]:
    locked = is_locked(folder)  # check first: a finishing run writes its status, then unlocks
    if not (folder / STATUS).exists():
        why = (
            "its run is still starting" if locked else "it is not the folder of a run that has begun training"
        )
        raise StokerError(f"{folder} has no {STATUS}: {why}")
    status = read_status(folder)
    is_overdue = status.get("state") == "recovering" and time.time() - status["updated"] > _UNLOCKED_SECONDS
    if (status.get("state") == "running" or is_overdue) and not locked:
        status["state"] = "killed"
    return status


def _describe(status: Mapping[str, Any]) -> Iterator[str]:
    step, target, reported = status["step"], status["target_steps"], status["reported"]
    of_target = "" if target is None else f" of {target:,}"
    frozen = status.get("frozen") if status["state"] == "running" else None  # an earlier release wrote none
    headline = (
        f"{'held up' if frozen else status['state']} at step {step:,}{of_target}, epoch {status['epoch']}"
    )
    rate = reported.get("train/steps_per_second")
    if status["state"] == "running" and target is not None and rate and not frozen:
        headline += f", about {_duration((target - step) / rate)} left"
    age = time.time() - status["updated"]
    yield headline + (f" (as of {_duration(age)} ago)" if age >= 1 else "")

    for name, value in reported.items():
        if not name.startswith("time/") and name != "train/epoch":
            yield f"  {name:<31} {_number(value)}"
    if (best := status["best"]) and best["score"] is not None:
        yield f"  {'best':<32}{best['score']:.5g} at step {best['step']:,}"
    if status["checkpoint_step"] is not None:
        yield f"  {'checkpoint':<32}step {status['checkpoint_step']:,}"
    for amendment in status.get("amendments", ()):
        first, *others = amendment["changes"] or ["nothing differed"]
        title = f"amended at step {amendment['step']:,}"
        yield f"  {title:<32}{amendment['label']}: {first}"
        yield from (f"  {'':<32}{change}" for change in others)
    if restarts := status.get("restarts"):
        yield f"  {'restarts':<32}{restarts:,}, of which {status['recoveries']:,} by itself"
        yield f"  {'lost to faults':<32}{status['lost_steps']:,} steps, {_duration(status['lost_seconds'])}"
        yield f"  {'goodput':<32}{status['goodput']:.1%}"
    for rank, times in status.get("replica_differences", {}).items():
        yield f"  {f'times that rank {rank} differed':<32}{times}"
    if mirror := status.get("mirror"):
        yield from _describe_mirror(mirror)
    if cache := status.get("cache"):
        counts = f"{cache['hits']:,} hits, {cache['misses']:,} misses"
        yield f"  {'cache':<32}{cache['bytes'] / 1e6:,.1f} MB{', full' * cache['full']}, {counts}"

    # Show the slowest ranks, which wait least for the others.
    timed = sorted((one for one in status["usage"] if one["seconds"]), key=lambda one: one["peer_seconds"])
    if timed:
        yield "\n  rank   data  compute  other ranks"
    for usage in sorted(timed[:_MAX_RANKS_SHOWN], key=lambda one: one["rank"]):
        data, compute, peers = (
            usage[f"{key}_seconds"] / usage["seconds"] for key in ("data", "compute", "peer")
        )
        yield f"  {usage['rank']:>4}{data:>7.0%}{compute:>9.0%}{peers:>13.0%}"
    if len(timed) > _MAX_RANKS_SHOWN:
        yield f"  and {len(timed) - _MAX_RANKS_SHOWN} more, which wait for these"
    if frozen:
        yield "\n" + "\n".join(f"rank {one['rank']} on {one['host']} is frozen or cut off" for one in frozen)
    elif error := status.get("error"):
        yield f"\nerror: {error}"
    elif status["diagnosis"]:
        yield "\n" + status["diagnosis"]["message"]
    else:
        yield "\nno diagnosis until the next report"


def _describe_mirror(mirror: Mapping[str, Any]) -> Iterator[str]:
    has = "nothing copied yet to" if mirror["step"] is None else f"step {mirror['step']:,} in"
    behind = f", BEHIND for {_duration(mirror['lag_seconds'])}" if mirror["lag_seconds"] else ""
    yield f"  {'mirror':<32}{has} {mirror['url']}{behind}"
    if mirror["error"]:
        yield f"  {'mirror error':<32}{mirror['error']}"


def _number(value: float | None) -> str:
    """A count, such as that of the tokens so far, is given in full."""
    if value is None:
        return "not finite"
    return f"{value:,.0f}" if value % 1 == 0 and abs(value) < 1e15 else f"{value:.5g}"


def _duration(seconds: float) -> timedelta:
    return timedelta(seconds=round(max(0, seconds)))
