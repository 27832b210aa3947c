"""What each kill cost, worked out from a run's trace."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.faults.recovery.run import Failed, Kill, Run
from benchmarks.faults.recovery.trace import MicroBatch


class Cost(NamedTuple):
    pause_seconds: float
    """From the kill until every rank has begun the first step that the killed rank is part of again."""
    standstill_seconds: float
    """From the kill until some rank has finished a step that no rank had begun before the kill."""
    steps_again: int
    """Steps that some rank began once more. A step that the kill cut short counts."""


def costs(run: Run, begun: Sequence[MicroBatch]) -> list[Cost]:
    ends = [*(kill.time for kill in run.kills[1:]), math.inf]
    return [
        _cost(run, kill, [one for one in begun if one.time < end])
        for kill, end in zip(run.kills, ends, strict=True)
    ]


def _cost(run: Run, kill: Kill, begun: Sequence[MicroBatch]) -> Cost:
    """`begun` ends before the next kill."""
    reached = max(one.step for one in begun if one.time <= kill.time)
    since = [one for one in run.committed(begun) if one.time > kill.time]
    back = next((one for one in since if one.rank == kill.rank and one.pid != kill.pid), None)
    ahead = next((one for one in begun if one.step > reached + 1), None)
    if not (back and ahead):
        raise Failed(
            f"rank {kill.rank} was killed, and the run had not recovered by the next kill or its end"
        )
    resumed = max(one.time for one in since if one.step == back.step)
    first_tries = {(one.step, one.rank): one for one in reversed(begun)}
    again = {one.step for one in begun if one.time > kill.time and one is not first_tries[one.step, one.rank]}
    return Cost(resumed - kill.time, ahead.time - kill.time, len(again))
