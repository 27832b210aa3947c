"""The reader of a data set with a length, whose whole plan is known ahead."""

import itertools
from collections.abc import Callable, Iterator

from loader_workers.errors import Starved
from loader_workers.fleet.peers import Request
from loader_workers.plan.indexed import IndexedCursor, IndexedPlan, PlannedBatch
from loader_workers.protocol.messages import Permit
from loader_workers.reader.base import Delivery, Demand, Reader, Values
from loader_workers.reader.shares import Split


class IndexedReader(Reader):
    def __init__(
        self,
        demand: Demand,
        delivery: Delivery,
        plan: IndexedPlan,
        split: Split,
        permit_of: Callable[[PlannedBatch, Values], Permit],
    ) -> None:
        super().__init__(demand, delivery, plan.kind, IndexedCursor(), self._permits(split, permit_of))

    def is_ready(self) -> bool:
        has = self._queue.feed.has
        for request in self._next_steps_requests():
            if not has(request) or self._error_of(request):
                return False
        return bool(self._shares)

    def wait_until_ready(self) -> None:
        if not self._shares:
            self.refill()
        for request in self._next_steps_requests():
            self._wait(request)

    def wait_for_next(self) -> None:
        self._wait(self.next_request)

    def _release_permits(self) -> None:
        if len(self._shares) > self._max_shares_per_step:  # all of the next step's permits are released
            self._queue.top_up()
        else:
            self._queue.fill()

    def _take_request(self) -> Request:
        return self._queue.get()

    def _wait(self, request: Request) -> None:
        self._queue.feed.wait(request)
        if error := self._error_of(request):
            raise Starved(error)

    def _error_of(self, request: Request) -> str:
        return request.answer.error if request.answer and self._demand.takes_all else ""

    def _next_steps_requests(self) -> Iterator[Request]:
        count = 0
        for share in itertools.islice(self._shares, self._max_shares_per_step):
            count += len(share.batches)
        return itertools.islice(self._queue.requests, count)

    def _permits(
        self, split: Split, permit_of: Callable[[PlannedBatch, Values], Permit]
    ) -> Iterator[Permit | None]:
        """Plans each share as the queue asks for its first permit."""
        while True:
            # A share may be empty on this rank, so the queue's size alone would not bound the look-ahead.
            has_room = self._demand.delay or len(self._shares) <= self._queue.capacity
            if not has_room or (upcoming := self._upcoming()) is None:
                yield None
                continue
            count, values = upcoming
            self._shares.append(share := split(self._planned_cursor(), count))
            for batch in share.batches:
                yield permit_of(batch, values)
