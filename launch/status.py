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

_TIMEOUT_SECONDS = 10
_MAX_RANKS_SHOWN = 16


def show_status(target: str | None) -> None:
    """`target` is a run's folder or a rank's metrics URL. Default: the run in runs/ that reported last."""
    target = target or str(_newest_run(Path("runs")))
    live = target.startswith(("http://", "https://"))
    if "://" in target and not live:
        raise StokerError(f"a mirror has no status; name the run's folder or a rank's URL, not {target}")
    try:
        lines = list(_describe(_fetch_status(target) if live else _read_status(Path(target))))
    except (ValueError, LookupError, TypeError):
        raise StokerError(
            f"{target} gives no status that can be read; name a run's folder or a rank's URL"
        ) from None
    print(f"{target}: " + "\n".join(lines))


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


def _read_status(folder: Path) -> dict[str, Any]:
    locked = is_locked(folder)  # check first: a finishing run writes its status, then unlocks
    if not (folder / STATUS).exists():
        why = (
            "its run is still starting" if locked else "it is not the folder of a run that has begun training"
        )
        raise StokerError(f"{folder} has no {STATUS}: {why}")
    status = read_status(folder)
    if status["state"] == "running" and not locked:
        status["state"] = "killed"
    return status


def _describe(status: Mapping[str, Any]) -> Iterator[str]:
    step, target, reported = status["step"], status["target_steps"], status["reported"]
    of_target = "" if target is None else f" of {target:,}"
    headline = f"{status['state']} at step {step:,}{of_target}, epoch {status['epoch']}"
    if (
        status["state"] == "running"
        and target is not None
        and (rate := reported.get("train/steps_per_second"))
    ):
        headline += f", about {_duration((target - step) / rate)} left"
    age = time.time() - status["updated"]
    yield headline + (f" (as of {_duration(age)} ago)" if age >= 1 else "")

    for name, value in reported.items():
        if not name.startswith("time/") and name != "train/epoch":
            yield f"  {name:<32}{'not finite' if value is None else f'{value:.5g}'}"
    if (best := status["best"]) and best["score"] is not None:
        yield f"  {'best':<32}{best['score']:.5g} at step {best['step']:,}"
    if status["checkpoint_step"] is not None:
        yield f"  {'checkpoint':<32}step {status['checkpoint_step']:,}"
    if mirror := status.get("mirror"):  # an earlier release wrote none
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
    yield "\n" + (
        status["diagnosis"]["message"] if status["diagnosis"] else "no diagnosis until the first report"
    )


def _describe_mirror(mirror: Mapping[str, Any]) -> Iterator[str]:
    has = "nothing copied yet to" if mirror["step"] is None else f"step {mirror['step']:,} in"
    behind = f", BEHIND for {_duration(mirror['lag_seconds'])}" if mirror["lag_seconds"] else ""
    yield f"  {'mirror':<32}{has} {mirror['url']}{behind}"
    if mirror["error"]:
        yield f"  {'mirror error':<32}{mirror['error']}"


def _duration(seconds: float) -> timedelta:
    return timedelta(seconds=round(max(0, seconds)))
