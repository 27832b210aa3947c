"""Which of a stream's batches make the next step, given what has arrived on all ranks. It does no I/O."""

import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

from loader_workers.plan import partitioned
from loader_workers.plan.partitioned import BatchId, Outcome, Position, Taken
from loader_workers.protocol.messages import Report

Tail = Literal["short", "padding", "even", "dropped", "full"]
"""What becomes of an epoch's last step, if the batches do not fill it.

The step stays `short`; or it gets `padding`; or batches are cut up to make it `even`; or it is `dropped`.
With `full`, that step is dropped and so is every short batch. If the step shows itself to be short only once
the step before it has been dealt, the epoch ends with a step that has no batches.
"""


class Arrival(NamedTuple):
    """What the rank that read a batch tells the others of it."""

    report: Report
    tree_size: int = 0
    size: int = 0
    error: str = ""


class Dealer:
    """Every rank has one, and gives it the same arrivals, so all ranks agree on the steps."""

    def __init__(self, position: Position, partitions: int, tail: Tail, batch_size: int) -> None:
        self.position = position
        """After the steps that have been dealt."""
        self.arrived: dict[BatchId, Arrival] = {}
        self._partitions, self._tail = partitions, tail
        self._fewest_rows = batch_size if tail == "full" else 0
        self._outcomes: dict[BatchId, Outcome] = {}

    def add(self, batch: BatchId, arrival: Arrival) -> bool:
        """Returns False if the batch is too short for any step to take it."""
        is_used = bool(arrival.error) or arrival.report.rows >= self._fewest_rows
        self.arrived[batch] = arrival
        self._outcomes[batch] = Outcome(arrival.report.rows if is_used else 0, arrival.report.last)
        return is_used

    def next(self, count: int, count_after: int) -> Taken:
        """The next step's `count` batches, or both steps of an even tail.

        `count_after` is the size of the step after it, or 0 if that step cannot be read yet.
        """
        position, tail = self.position, self._tail
        if tail in ("full", "even", "dropped"):  # whether this step is the epoch's last depends on the next
            wanted = count + (count_after if tail == "full" else count)
            both = partitioned.take(position, self._partitions, wanted, self._outcomes)
            batches = both.batches
            if both.missing and not self.failure_in(batches[:count]):
                return both
            if tail == "full":
                if len(batches) < wanted:
                    return both._replace(batches=batches[:count] if len(batches) >= count else [])
            elif both.after.epoch > position.epoch and len(batches) % count:
                if tail == "dropped":
                    return both._replace(batches=batches[: len(batches) // count * count])
                cut = partitioned.even_tail(batches, count, self._outcomes)
                return both._replace(batches=cut, missing=[one for one in cut if one not in self._outcomes])
        return partitioned.take(position, self._partitions, count, self._outcomes)

    def failure_in(self, batches: Sequence[BatchId]) -> str:
        """The error of the first batch that has failed, if all the batches before it have arrived."""
        arrived = itertools.takewhile(bool, map(self.arrived.get, batches))
        return next((one.error for one in arrived if one and one.error), "")

    def leave_out(self, taken: Taken) -> int:
        """Forget the batches that a step passes over under a `full` tail. Returns their rows."""
        if self._tail != "full":
            return 0
        place, used = BatchId(taken.after.epoch, taken.after.round, taken.after.turn), set(taken.batches)
        passed = [batch for batch in self.arrived if batch < place and batch not in used]
        rows = sum(self.arrived[batch].report.rows for batch in passed)
        self.forget(passed)
        return rows

    def move_past(self, taken: Taken) -> None:
        epoch, self.position = self.position.epoch, taken.after
        ends_epoch = taken.after.epoch > epoch
        self.forget(
            [batch for batch in self.arrived if batch.epoch == epoch] if ends_epoch else taken.batches
        )

    def forget(self, batches: Sequence[BatchId]) -> None:
        for batch in set(batches):
            del self.arrived[batch], self._outcomes[batch]
