"""The reader of a data set with a length, whose whole plan is known ahead."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from loader_workers.errors import Starved
from loader_workers.fleet.peers import Request
from loader_workers.plan.base import Cursor, Plan
from loader_workers.plan.seeds import derive
from loader_workers.protocol.messages import Permit
from trainer.data.published import PublishedValues
from trainer.data.rank_queue import RankQueue
from trainer.data.reader import Reader
from trainer.data.shares import Piece, Share, Split
from trainer.data.streams import Streams


class IndexedReader(Reader):
    def __init__(
        self,
        streams: Streams,
        stream: str,
        plan: Plan,
        split: Split,
        make_queue: Callable[[Iterator[Permit | None]], RankQueue],
        published: PublishedValues,
        delay: int | None,
    ) -> None:
        self._streams, self._split, self._plan = streams, split, plan
        super().__init__(stream, self._plan.kind, self._plan.start(), published, delay)
        self._requested: deque[Share] = deque()  # shares whose permits are released, and not yet taken
        self._queue = make_queue(self._permits())

    @property
    def epoch(self) -> int:
        return self._plan.epoch_at(self._cursor)

    def queue_size(self) -> int:
        return self._queue.size()

    def arrived(self) -> int:
        return self._queue.ready()

    def is_ready(self) -> bool:
        has = self._queue.feed.has
        for request in self._next_steps_requests():
            if not has(request) or self._error_of(request):
                return False
        return bool(self._requested)

    def wait_until_ready(self) -> None:
        if not self._requested:
            self.refill()
        for request in self._next_steps_requests():
            self._wait(request)

    def wait_for_next(self) -> None:
        self._wait(self._queue.requests[0])

    def next_share(self) -> Share:
        if not self._requested:
            self.refill()
        return self._requested[0]

    def next_batch(self) -> Any:
        return self._queue.take()[1]

    def _release_permits(self) -> None:
        if len(self._requested) > self._max_shares_per_step:  # all of the next step's permits are released
            self._queue.top_up()
        else:
            self._queue.fill()

    def _end_share(self) -> tuple[Share, int]:
        share = self._requested.popleft()
        return share, sum(len(batch.ids) for batch in share.batches[: share.real])

    def _dump_cursor(self) -> Any:
        return self._plan.dump_cursor(self._cursor)

    def _load_cursor(self, data: Any) -> Cursor:
        return self._plan.load_cursor(data)

    def _wait(self, request: Request) -> None:
        self._queue.feed.wait(request)
        if error := self._error_of(request):
            raise Starved(error)

    def _error_of(self, request: Request) -> str:
        """A job may never take another stream's next batch."""
        answer = request.answer
        return answer.error if answer and answer.outcome == "error" and self.stream == "train" else ""

    def _next_steps_requests(self) -> Iterator[Request]:
        count = 0
        for share in itertools.islice(self._requested, self._max_shares_per_step):
            count += len(share.batches)
        return itertools.islice(self._queue.requests, count)

    def _permits(self) -> Iterator[Permit | None]:
        shares, cursor = self._shares_taken, self._cursor
        while True:
            # A share may be empty on this rank, so the queue's size alone would not bound the look-ahead.
            while len(self._requested) > (
                len(self._delayed_values) - 1 if self._delay else self._queue.capacity
            ):
                yield None
            values = self._delayed_values[len(self._requested)] if self._delay else {}
            share = self._split(cursor, shares)
            self._requested.append(share)
            shares, cursor = shares + 1, share.after
            for batch in share.batches:
                permit = self._streams.permit(self.stream, batch, values)
                if isinstance(batch, Piece):
                    permit = permit._replace(seed=derive(permit.seed, "piece", batch.epoch))
                yield permit
