"""Splits a plan's micro-batches among ranks, or among lanes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from loader_workers.plan.indexed import IndexedCursor, IndexedPlan


class Share(NamedTuple):
    """The micro-batches that one rank, or one lane, takes at a time."""

    batches: Sequence[Any]
    """Each has its `number` in the plan, and its count of `rows`."""
    real: int
    """How many of the batches count. The rest are padding, which keeps FSDP's collectives matched."""
    rounds: int
    """The most micro-batches that any rank has."""
    after: Any
    """The cursor once the share is taken."""
    left_out: int = 0
    """Examples before `after` that no rank of a lockstep job gets."""
    skipped: Sequence[str] = ()
    """In a stream with no length: the names of the bad rows that all ranks' batches have passed over."""


Split = Callable[[IndexedCursor, int], Share]
"""Gives a rank's share of so many micro-batches from a cursor on."""


def rank_split(plan: IndexedPlan, rank: int, ranks: int, pads: bool = False) -> Split:
    """A rank gets positions `rank`, `rank + ranks` and so on. With `pads`, all ranks get equally many."""

    def split(cursor: IndexedCursor, count: int) -> Share:
        batches, after = plan.take(cursor, count)
        mine, rounds = batches[rank::ranks], -(-len(batches) // ranks)
        return Share(mine + batches[: rounds - len(mine)] if pads else mine, len(mine), rounds, after)

    return split


def lane_split(plan: IndexedPlan, position: int, lanes: int) -> Split:
    """A lane gets one micro-batch at a time: the next whose number, modulo `lanes`, is `position`."""

    def split(cursor: IndexedCursor, _: int) -> Share:
        while True:
            (batch,), cursor = plan.take(cursor, 1)
            if batch.number % lanes == position:
                return Share([batch], 1, 1, cursor)

    return split
