"""Splits a plan's micro-batches among ranks, or among lanes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from loader_workers.plan.base import Cursor, Plan, PlannedBatch


class Piece(PlannedBatch):
    """A rank's part of a round that was divided again. A batch of the next epoch may have its number."""


class Share(NamedTuple):
    """The micro-batches that one rank, or one lane, takes at a time."""

    batches: Sequence[Any]
    real: int
    """How many of them count. The rest are padding, which keeps FSDP's collectives matched."""
    rounds: int
    """The most micro-batches that any rank has."""
    after: Cursor
    left_out: int = 0
    """Examples before `after` that no rank of a lockstep job gets."""


Split = Callable[[Cursor, int], Share]
"""Gives the next share, from a cursor and the number of shares taken before it."""


def rank_share(plan: Plan, cursor: Cursor, count: int, rank: int, ranks: int, pads: bool) -> Share:
    """A rank's share of the next `count` micro-batches: positions rank, rank + ranks, and so on."""
    batches, after = plan.take(cursor, count)
    mine = batches[rank::ranks]
    rounds = len(batches[::ranks])
    return Share(mine + batches[: rounds - len(mine)] if pads else mine, len(mine), rounds, after)


def lane_share(plan: Plan, cursor: Cursor, position: int, lanes: int) -> Share:
    """The next micro-batch whose number, modulo `lanes`, is `position`."""
    while True:
        (batch,), cursor = plan.take(cursor, 1)
        if batch.number % lanes == position:
            return Share([batch], 1, 1, cursor)
