"""Splits a plan's micro-batches among ranks, or among lanes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from loader_workers.plan.base import Cursor, Plan


class Share(NamedTuple):
    """The micro-batches that one rank, or one lane, takes at a time."""

    batches: Sequence[Any]
    real: int
    """How many of them count. The rest are padding, which keeps the ranks in lockstep."""
    rounds: int
    """The most micro-batches that any rank has."""
    after: Cursor


def rank_share(plan: Plan, cursor: Cursor, count: int, rank: int, ranks: int, lockstep: bool) -> Share:
    """A rank's share of the next `count` micro-batches: positions rank, rank + ranks, and so on."""
    batches, after = plan.take(cursor, count)
    mine = batches[rank::ranks]
    rounds = len(batches[::ranks])
    return Share(mine + batches[: rounds - len(mine)] if lockstep else mine, len(mine), rounds, after)


def lane_share(plan: Plan, cursor: Cursor, position: int, lanes: int) -> Share:
    """The next micro-batch whose number, modulo `lanes`, is `position`."""
    while True:
        (batch,), cursor = plan.take(cursor, 1)
        if batch.number % lanes == position:
            return Share([batch], 1, 1, cursor)
