"""The reader of a stream with no length, whose steps are known only once their batches have arrived.

Each partition is read for one rank, in order, so no loader has to read what another has read. The ranks tell
each other what has arrived, agree on the steps, and pass on the few batches that land on another rank.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from loader_workers.client.ordered_queue import refill_level
from loader_workers.errors import Starved, StokerError
from loader_workers.fleet.peers import Request
from loader_workers.plan.partitioned import KIND, BatchId, PartitionedCursor, Position, Taken, arrange
from loader_workers.protocol.messages import MAX_PERMITS, Answer, Report, decode_record
from loader_workers.reader.base import Delivery, Demand, Reader, Values
from loader_workers.reader.dealer import Arrival, Dealer, Tail
from loader_workers.reader.peers import Peers, Transfers
from loader_workers.reader.permits import PartitionPermits
from loader_workers.reader.prefetcher import Prefetcher
from loader_workers.reader.shares import Share


@dataclass(frozen=True)
class Dealing:
    """How a stream's batches are shared out. All the peers must wait for their shares at the same points."""

    peers: Peers
    usual_count: int
    """Each partition is read for the rank that has its place in a step of this size."""
    tail: Tail = "short"
    lane: tuple[int, int] | None = None
    """A lane's position and the number of lanes. A lane reads only its own partitions."""
    interrupt: Callable[[], object] = lambda: None
    """May raise `Starved`, to stop all ranks."""


class DealtBatch(NamedTuple):
    number: int
    """Its index in the epoch."""
    rows: int


class PartitionedReader(Reader):
    def __init__(
        self, demand: Demand, delivery: Delivery, dealing: Dealing, permits: Callable[[], PartitionPermits]
    ) -> None:
        """`permits` is called at the first `refill`, by when the cursor has been restored."""
        super().__init__(demand, delivery, KIND, PartitionedCursor(), iter(()))
        self.is_collective = dealing.peers.size > 1
        self._dealing, self._peers, self._make_permits = dealing, dealing.peers, permits
        self._is_open = False
        self._failure = ""  # why the share after those that are planned cannot be had
        self._held: deque[int] = deque()  # for each planned share, this rank's permits that it holds
        self._unreported: list[str] = []  # bad rows of partitions that had no other row left

    def arrived(self) -> int:
        ahead = tuple(self._prefetcher.requests.values()) if self._is_open else ()
        return len(self._queue.requests) + sum(request.answer is not None for request in ahead)

    def is_ready(self) -> bool:
        wanted = self._max_shares_per_step
        return len(self._shares) >= min(wanted, self._demand.delay or wanted)

    def wait_until_ready(self) -> None:
        if not self._is_open:
            self.refill()
        self._deal(self._max_shares_per_step)
        if self._demand.takes_all and self._failure and not self.is_ready():
            raise Starved(self._failure)

    def wait_for_next(self) -> None:
        """A share is planned only once all its batches have arrived."""

    def advance(self) -> None:
        super().advance()
        self._held.popleft()
        if len(self._prefetcher.requests) + sum(self._held) <= self._refill_at:
            self._fill()

    def close(self) -> None:
        if self._is_open:
            self._prefetcher.close()
        super().close()

    def _plan_next_share(self) -> None:
        if self._demand.delay or not self._is_open:
            self.refill()
        self._deal(1)
        if self._failure and not self._shares:
            raise StokerError(self._failure)

    def _planned_epoch(self) -> int:
        return self._dealer.position.epoch  # no share marks an epoch's end if its last step is dropped

    def _take_request(self) -> Request:
        return self._queue.requests.popleft()

    def _release_permits(self) -> None:
        if not self._is_open:
            self._open()
        if self._demand.delay or not self._shares:
            self._fill()

    def _open(self) -> None:
        self._permits = permits = self._make_permits()
        (first, stride), start = self._dealing.lane or (0, 1), self.cursor.position
        self._partitions = range(first, permits.layout.partitions, stride)
        self._own = {
            at: one for at, one in enumerate(self._partitions) if self._owner(at) == self._peers.rank
        }
        self._dealer = Dealer(start, len(self._partitions), self._dealing.tail, permits.size)
        self._prefetcher = Prefetcher(self._queue.feed, permits, self._own, self.cursor)
        self._is_open = True

    def _owner(self, partition: int) -> int:
        return partition % self._dealing.usual_count % self._peers.size

    def _fill(self) -> None:
        """A rank that reads for other ranks has their permits too."""
        demand, position, prefetcher = self._demand, self._dealer.position, self._prefetcher
        self.live_partitions = live = len(self._partitions) - len(position.dry)
        size, own_live = self._queue.size(), len(self._own.keys() - position.dry)
        size = min(max(size, math.ceil(size * self._peers.size * own_live / live)), MAX_PERMITS)
        self._refill_at = refill_level(size)
        prefetcher.collect()
        if demand.delay:  # only the next step's batches are sure to land in it, and so to get its values
            self._require_next_step()
        else:
            last_epoch, wanted = 0 if demand.one_epoch else position.epoch + 1, size - sum(self._held)
            while len(prefetcher.requests) < wanted and prefetcher.release_next(
                last_epoch, demand.published()
            ):
                pass
        self._queue.feed.flush(0 if demand.delay else size // 2)

    def _deal(self, shares: int) -> None:
        """Wait until this many shares are planned, or no more can be. Raises `Starved` on all ranks."""
        while len(self._shares) < shares and not self._failure and self._upcoming():
            self._exchange()
            while not self._failure and (upcoming := self._upcoming()) and self._deal_next(*upcoming):
                pass
            self._fill()

    def _next(self, count: int) -> Taken:
        # With a delay, the step after cannot be read yet, since its batches need values of their own.
        index_after = self._shares_taken + len(self._shares) + 1
        return self._dealer.next(count, 0 if self._demand.delay else self._demand.count(index_after))

    def _require_next_step(self) -> list[BatchId]:
        """Ask for this rank's batches that the next step still lacks, and return them."""
        if (upcoming := self._upcoming()) is None:
            return []
        count, values = upcoming
        mine = [batch for batch in self._next(count).missing if batch.partition in self._own]
        self._prefetcher.require(mine, values)
        return mine

    def _exchange(self) -> None:
        """Wait for this rank's part of the next step, and tell the other ranks all that has arrived."""
        trouble = None
        try:
            self._dealing.interrupt()
            for batch in self._require_next_step():
                self._prefetcher.wait(batch)
            self._queue.feed.flush(0)
        except StokerError as error:
            trouble = str(error)
        place = self._dealer.position.epoch, self._dealer.position.taken, len(self._shares)
        arrivals = [(*batch, *rest) for batch, *rest in self._prefetcher.arrivals()]
        gathered = self._peers.all_gather((place, trouble, arrivals))
        for other_place, _, arrivals in gathered:
            if other_place != place:
                raise StokerError(f"the ranks have taken different numbers of {self.stream}'s batches")
            for epoch, number, partition, rows, data, tree_size, size, error_text in arrivals:
                batch = BatchId(epoch, number, partition, rows)
                report = Report(1, False) if error_text else decode_record(Report, data)
                if not self._dealer.add(batch, Arrival(report, tree_size, size, error_text)):
                    self._prefetcher.cancel(batch)
                if not report.rows:
                    self._unreported += report.skipped
        if trouble := next((trouble for _, trouble, _ in gathered if trouble), None):
            raise Starved(trouble)

    def _deal_next(self, count: int, values: Values) -> bool:
        """False if the ranks do not know enough yet."""
        dealer, before, taken = self._dealer, self._dealer.position, self._next(count)
        batches = taken.batches
        self._failure = dealer.failure_in(batches[:count] if taken.missing else batches)
        if not taken.missing and not batches and not before.taken:
            self._failure = self._why_empty(count)
        if taken.missing or self._failure:
            return False
        left_out = dealer.leave_out(taken)
        if len(batches) > count:  # the two steps of an even tail
            if not before.within_tail:
                self._add_share(batches[:count], batches[:count], before._replace(within_tail=True), values)
            self._add_share(batches[count:], batches[count:], taken.after, values)
        elif batches or left_out:
            places = arrange(batches, count) if len(set(batches)) == len(batches) else batches
            self._add_share(batches, places, taken.after, values, left_out)
        for batch in batches:  # each request is now in the queue, or has been sent on
            self._prefetcher.requests.pop(batch, None)
        if taken.peeked and self._demand.delay:  # it was built with this step's values
            dealer.forget([taken.peeked])
            if taken.peeked.partition in self._own:
                self._prefetcher.forget(taken.peeked)
        if taken.after.epoch > before.epoch:
            self._prefetcher.end_epoch(before.epoch)
        dealer.move_past(taken)
        return True

    def _why_empty(self, count: int) -> str:
        name, total = self.stream, self._permits.layout.partitions
        if len(self._partitions) < total:
            return f"partitions {list(self._partitions)} of {name} are all empty, which leaves a lane no rows"
        if self._dealing.tail == "full":
            return (
                f"{name} has too few rows for one step in lockstep, which takes {count} full batches of "
                f"{self._permits.size}; give its Stream a smaller `batch`"
            )
        if self._permits.drop_last:
            return f"drop_last leaves no batch of {name}: its {total} partitions have too few rows"
        return f"the {name} data set is empty"

    def _add_share(
        self,
        batches: list[BatchId],
        places: list[BatchId],
        after: Position,
        values: Values,
        left_out: int = 0,
    ) -> None:
        """`places` has the step's `batches` in the order in which they go to the ranks."""
        rank, ranks = self._peers.rank, self._peers.size
        numbers = {batch: number for number, batch in enumerate(batches, self._dealer.position.taken)}
        reports = {batch: self._dealer.arrived[batch].report for batch in numbers}
        real, rounds = len(places[rank::ranks]), math.ceil(len(places) / ranks)
        if self._dealing.tail == "padding":
            places = places + places[:1] * (-len(places) % ranks)
        self._queue.requests += self._deliver(places, values)
        mine = [DealtBatch(numbers[batch], reports[batch].rows) for batch in places[rank::ranks]]
        skipped = [*self._unreported, *(name for report in reports.values() for name in report.skipped)]
        cursor = self._planned_cursor().moved(
            after, [(batch.partition, one) for batch, one in reports.items()]
        )
        self._shares.append(Share(mine, real, rounds, cursor, left_out, skipped))
        self._held.append(sum(batch.partition in self._own for batch in numbers))
        self._unreported = []

    def _deliver(self, places: list[BatchId], values: Values) -> list[Request]:
        """This rank's requests. A batch that was read for another rank comes from that rank."""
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
                arrival = self._dealer.arrived[batch]
                in_source = batch._replace(partition=self._partitions[batch.partition])
                permit = self._permits.permit(in_source, values, rows=list(batch.rows))
                tree, memory = bytearray(arrival.tree_size), self._queue.feed.memory_for(permit, arrival.size)
                mine.append(Request(permit, open=False, memory=memory))
                receives += [(owner, tree), (owner, memory)]
                trees.append((mine[-1], tree))
        if sends or receives:
            self._peers.transfer(_as_tensors(sends), _as_tensors(receives))
        for request, tree in trees:
            request.answer = Answer(0, "slot", bytes(tree), len(request.memory))
        return mine


def _as_tensors(transfers: list[tuple[int, Any]]) -> Transfers:
    return [(rank, torch.frombuffer(data, dtype=torch.uint8)) for rank, data in transfers if len(data)]
