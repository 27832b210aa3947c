"""A rank's queue of a stream with no length."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from loader_workers.client.device_copy import Copier
from loader_workers.client.device_queue import DeviceQueue
from loader_workers.client.feed import Feed
from loader_workers.client.ordered_queue import refill_level
from loader_workers.errors import Starved, StokerError
from loader_workers.fleet.peers import Request
from loader_workers.plan import partitioned
from loader_workers.plan.partitioned import BatchId, Outcome, Position
from loader_workers.protocol.messages import MAX_PERMITS, Answer, Report, decode_record
from loader_workers.streaming.cursor import StreamCursor
from loader_workers.streaming.peers import Peers, Transfers
from loader_workers.streaming.permits import PartitionPermits
from loader_workers.streaming.prefetcher import Prefetcher


@dataclass(frozen=True)
class Dealing:
    """How the plan's batches become steps. `step` counts from the queue's start."""

    count: Callable[[int], int]
    """The batches of a step over all ranks, or 0 if there are no more steps."""
    usual_count: int
    """Partitions are given to the ranks that have their places in a step of this size."""
    tail: str = "short"
    """An epoch's last step is `short`; or has `padding`; or is cut to be `even`; or is `dropped` if short.

    With `full`, a short step is dropped and so is every short batch. If that shows only once the step
    before has been dealt, the epoch ends with a step that has no batches.
    """
    one_epoch: bool = False
    lane: tuple[int, int] = (0, 1)
    """The first partition to read, and the distance to each next one."""
    published: Mapping[str, float] = field(default_factory=dict)
    delayed: Callable[[int], Mapping[str, float] | None] | None = None
    """In place of `published`: a step's own values, or None while they are not known."""
    interrupt: Callable[[], object] = lambda: None
    """May raise `Starved`, to stop all ranks."""


class Step(NamedTuple):
    numbers: list[int]
    """For each of this rank's batches, its index in the epoch."""
    real: int
    """How many of them are not padding."""
    rounds: int
    """The most batches that any rank has."""
    rows: int
    """In this rank's real batches."""
    after: Position
    bookmarks: dict[int, bytes]
    """By partition. These and the skipped rows are those of all ranks' batches."""
    skipped: list[str]
    permits: int
    """How many of this rank's permits it holds."""
    left_out: int = 0
    """The rows before `after` that a `full` tail gives to no rank."""


class _Arrived(NamedTuple):
    report: Report
    tree_size: int
    size: int
    error: str


class StreamQueue(DeviceQueue):
    """`requests` holds this rank's batches of `steps`. Every rank must call `deal` at the same points."""

    def __init__(
        self,
        feed: Feed,
        permits: PartitionPermits,
        size: Callable[[], int],
        copier: Copier | None,
        peers: Peers,
        dealing: Dealing,
        cursor: StreamCursor,
    ) -> None:
        start = cursor.position
        super().__init__(feed, iter(()), size, copier)
        self.steps: deque[Step] = deque()
        """Those that the ranks have agreed on, and that have not been taken."""
        self.failure = ""
        """Why the step after them cannot be had."""
        self._partition_permits, self._peers, self._dealing = permits, peers, dealing
        self._partitions = range(dealing.lane[0], permits.layout.partitions, dealing.lane[1])
        self._own = {at: one for at, one in enumerate(self._partitions) if self._owner(at) == peers.rank}
        self._prefetcher = Prefetcher(feed, permits, self._own, start, cursor.bookmarks)
        self._position, self._first_epoch, self._dealt, self._held = start, start.epoch, 0, 0
        self._arrived: dict[BatchId, _Arrived] = {}
        self._outcomes: dict[BatchId, Outcome] = {}
        self._fewest_rows = permits.size if dealing.tail == "full" else 0
        self._unreported: list[str] = []  # bad rows of partitions that had no other row left

    @property
    def live_partitions(self) -> int:
        return len(self._partitions) - len(self._position.dry)

    def fill(self) -> None:
        """A rank that reads for others has their permits too."""
        dealing, position, prefetcher = self._dealing, self._position, self._prefetcher
        live, own_live = self.live_partitions, len(self._own.keys() - position.dry)
        size = self.capacity = self.size()
        size = min(max(size, math.ceil(size * self._peers.size * own_live / live)), MAX_PERMITS)
        self._refill_at = refill_level(size)
        prefetcher.collect()
        if dealing.delayed:  # only the next step's batches are sure to land in it
            self._require_next_step()
        else:
            last_epoch = self._first_epoch if dealing.one_epoch else position.epoch + 1
            while len(prefetcher.requests) + self._held < size:
                if not prefetcher.release_next(last_epoch, dealing.published):
                    break
        self.feed.flush(0 if dealing.delayed else size // 2)

    def ready(self) -> int:
        ahead = tuple(self._prefetcher.requests.values())
        return len(self.requests) + sum(request.answer is not None for request in ahead)

    def deal(self, steps: int = 1) -> None:
        """Wait until there are this many `steps`, or no more can be had. Raises `Starved` on all ranks."""
        while len(self.steps) < steps and not self.failure and self._can_deal():
            self._exchange()
            while not self.failure and self._can_deal() and self._deal_next():
                pass
            self.fill()

    def end_step(self) -> Step:
        """Once each of the first step's batches has been taken from `requests`."""
        step = self.steps.popleft()
        self._held -= step.permits
        if len(self._prefetcher.requests) + self._held <= self._refill_at:
            self.fill()
        return step

    def close(self) -> None:
        self._prefetcher.close()
        self.steps.clear()
        super().close()

    def _owner(self, partition: int) -> int:
        return partition % self._dealing.usual_count % self._peers.size

    def _can_deal(self) -> bool:
        dealing = self._dealing
        if dealing.one_epoch and self._position.epoch > self._first_epoch:
            return False
        return dealing.count(self._dealt) > 0 and self._published() is not None

    def _published(self) -> Mapping[str, float] | None:
        return self._dealing.delayed(self._dealt) if self._dealing.delayed else self._dealing.published

    def _next(self) -> partitioned.Taken:
        """The next step's batches, or all of an even tail's."""
        position, partitions, count = self._position, len(self._partitions), self._dealing.count(self._dealt)
        if self._dealing.tail == "full":
            return self._next_full(count)
        if self._dealing.tail in ("even", "dropped"):  # either depends on the step after
            both = partitioned.take(position, partitions, 2 * count, self._outcomes)
            if both.missing and not self._failure_in(both.batches[:count]):
                return both
            if both.after.epoch > position.epoch and len(both.batches) % count:
                if self._dealing.tail == "dropped":
                    return both._replace(batches=both.batches[: len(both.batches) // count * count])
                tail = partitioned.even_tail(both.batches, count, self._outcomes)
                return both._replace(batches=tail, missing=[one for one in tail if one not in self._outcomes])
        return partitioned.take(position, partitions, count, self._outcomes)

    def _next_full(self, count: int) -> partitioned.Taken:
        """The step is its epoch's last if the step after it would be short."""
        position, partitions = self._position, len(self._partitions)
        # With `delayed`, the step after cannot be read yet, since its batches need values of their own.
        wanted = count + (0 if self._dealing.delayed else self._dealing.count(self._dealt + 1))
        both = partitioned.take(position, partitions, wanted, self._outcomes)
        if both.missing and not self._failure_in(both.batches[:count]):
            return both
        if len(both.batches) < wanted:
            return both._replace(batches=both.batches[:count] if len(both.batches) >= count else [])
        return partitioned.take(position, partitions, count, self._outcomes)

    def _require_next_step(self) -> list[BatchId]:
        """Returns those of this rank's batches that the step still lacks."""
        if not self._can_deal():
            return []
        mine = [batch for batch in self._next().missing if batch.partition in self._own]
        self._prefetcher.require(mine, self._published() or {})
        return mine

    def _exchange(self) -> None:
        """Wait for this rank's part of the next step, and share all that has arrived."""
        trouble = None
        try:
            self._dealing.interrupt()
            for batch in self._require_next_step():
                self._prefetcher.wait(batch)
            self.feed.flush(0)
        except StokerError as error:
            trouble = str(error)
        place = self._position.epoch, self._position.taken, len(self.steps)
        arrivals = [(*batch, *rest) for batch, *rest in self._prefetcher.arrivals()]
        gathered = self._peers.all_gather((place, trouble, arrivals))
        for other_place, _, arrivals in gathered:
            if other_place != place:
                raise StokerError(
                    f"the ranks have taken different numbers of {self._partition_permits.stream}'s batches"
                )
            for epoch, number, partition, rows, data, tree_size, size, error_text in arrivals:
                batch = BatchId(epoch, number, partition, rows)
                report = Report(1, False) if error_text else decode_record(Report, data)
                self._arrived[batch] = _Arrived(report, tree_size, size, error_text)
                is_left_out = not error_text and report.rows < self._fewest_rows
                self._outcomes[batch] = Outcome(0 if is_left_out else report.rows, report.last)
                if is_left_out:
                    self._prefetcher.cancel(batch)
                if not report.rows:
                    self._unreported += report.skipped
        if trouble := next((trouble for _, trouble, _ in gathered if trouble), None):
            raise Starved(trouble)

    def _failure_in(self, batches: Sequence[BatchId]) -> str:
        """The first, if all batches before it have arrived."""
        arrived = itertools.takewhile(bool, map(self._arrived.get, batches))
        return next((one.error for one in arrived if one and one.error), "")

    def _deal_next(self) -> bool:
        """False if the ranks do not know enough yet."""
        before, taken, count = self._position, self._next(), self._dealing.count(self._dealt)
        self.failure = self._failure_in(taken.batches[:count] if taken.missing else taken.batches)
        if not taken.missing and not taken.batches and not before.taken:
            self.failure = self._why_empty()
        if taken.missing or self.failure:
            return False
        left_out = self._leave_out(taken) if self._dealing.tail == "full" else 0
        if len(taken.batches) > count:
            if not before.within_tail:
                self._add_step(taken.batches[:count], before._replace(within_tail=True), arranged=False)
            self._add_step(taken.batches[count:], taken.after, arranged=False)
        elif taken.batches or left_out:
            arranged = len(set(taken.batches)) == len(taken.batches)
            self._add_step(taken.batches, taken.after, arranged, left_out)
        self._position = taken.after
        spent = set(taken.batches)
        for batch in spent:  # their requests are now in this queue, or have been sent on
            self._prefetcher.requests.pop(batch, None)
        if taken.peeked and self._dealing.delayed:  # it was built with this step's values
            spent.add(taken.peeked)
            if taken.peeked.partition in self._own:
                self._prefetcher.forget(taken.peeked)
        if taken.after.epoch > before.epoch:
            spent = {batch for batch in self._arrived if batch.epoch == before.epoch}
            self._prefetcher.end_epoch(before.epoch)
        for batch in spent:
            del self._arrived[batch], self._outcomes[batch]
        return True

    def _leave_out(self, taken: partitioned.Taken) -> int:
        """Forget the batches that a step passes over. Returns their rows."""
        after, used = taken.after, set(taken.batches)
        place = BatchId(after.epoch, after.round, after.turn)
        passed = [batch for batch in self._arrived if batch < place and batch not in used]
        for batch in passed:
            del self._outcomes[batch]
        return sum(self._arrived.pop(batch).report.rows for batch in passed)

    def _why_empty(self) -> str:
        name, total = self._partition_permits.stream, self._partition_permits.layout.partitions
        if len(self._partitions) < total:
            return f"partitions {list(self._partitions)} of {name} are all empty, which leaves a lane no rows"
        if self._dealing.tail == "full":
            return (
                f"{name} has too few rows for one step in lockstep, which takes "
                f"{self._dealing.count(self._dealt)} full batches of {self._fewest_rows}; give its Stream "
                "a smaller `batch`"
            )
        if self._partition_permits.drop_last:
            return f"drop_last leaves no batch of {name}: its {total} partitions have too few rows"
        return f"the {name} data set is empty"

    def _add_step(self, batches: list[BatchId], after: Position, arranged: bool, left_out: int = 0) -> None:
        rank, ranks, count = self._peers.rank, self._peers.size, self._dealing.count(self._dealt)
        numbers = {batch: number for number, batch in enumerate(batches, self._position.taken)}
        places = partitioned.arrange(batches, count) if arranged else batches
        real, rounds = len(places[rank::ranks]), math.ceil(len(places) / ranks)
        if self._dealing.tail == "padding":
            places = places + places[:1] * (-len(places) % ranks)
        self.requests += self._deliver(places)
        reports = {batch: self._arrived[batch].report for batch in numbers}
        step = Step(
            [numbers[batch] for batch in places[rank::ranks]],
            real,
            rounds,
            sum(reports[batch].rows for batch in places[rank::ranks][:real]),
            after,
            {batch.partition: one.bookmark for batch, one in reports.items() if one.bookmark},
            [*self._unreported, *(name for report in reports.values() for name in report.skipped)],
            sum(batch.partition in self._own for batch in numbers),
            left_out,
        )
        self.steps.append(step)
        self._dealt, self._held, self._unreported = self._dealt + 1, self._held + step.permits, []

    def _deliver(self, places: list[BatchId]) -> list[Request]:
        """This rank's requests. Batches that were read for another rank come from it."""
        rank, ranks = self._peers.rank, self._peers.size
        mine, sends, receives, trees = [], [], [], []
        for place, batch in enumerate(places):
            owner, taker = self._owner(batch.partition), place % ranks
            if owner == rank:
                request = self._prefetcher.requests[batch]
                assert request.answer is not None
                if taker == rank:
                    mine.append(request)
                else:
                    sends += [(taker, bytearray(request.answer.tree)), (taker, request.memory)]
            elif taker == rank:
                arrived, in_source = (
                    self._arrived[batch],
                    batch._replace(partition=self._partitions[batch.partition]),
                )
                permit, tree = (
                    self._partition_permits.permit(in_source, self._published() or {}, rows=list(batch.rows)),
                    bytearray(arrived.tree_size),
                )
                mine.append(Request(permit, open=False, memory=self.feed.memory_for(permit, arrived.size)))
                receives += [(owner, tree), (owner, mine[-1].memory)]
                trees.append((mine[-1], tree))
        if sends or receives:
            self._peers.transfer(_as_tensors(sends), _as_tensors(receives))
        for request, tree in trees:
            request.answer = Answer(0, "slot", bytes(tree), len(request.memory))
        return mine


def _as_tensors(transfers: list[tuple[int, Any]]) -> Transfers:
    return [(rank, torch.frombuffer(data, dtype=torch.uint8)) for rank, data in transfers if len(data)]
