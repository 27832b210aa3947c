"""The reader of a stream with no length, whose steps are known only once their batches have arrived."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, cast

from loader_workers.errors import Starved, StokerError
from loader_workers.plan.base import Cursor
from loader_workers.plan.partitioned import KIND
from loader_workers.streaming.cursor import StreamCursor
from loader_workers.streaming.queue import Dealing, StreamQueue
from trainer.data.published import PublishedValues
from trainer.data.reader import Reader
from trainer.data.shares import Share
from trainer.data.skipped import SkippedExamples


class PartitionedReader(Reader):
    def __init__(
        self,
        stream: str,
        dealing: Dealing,
        make_queue: Callable[[Dealing, StreamCursor], StreamQueue],
        skipped: SkippedExamples,
        published: PublishedValues,
        delay: int | None,
        is_collective: bool,
    ) -> None:
        """`dealing` counts steps from the run's first start."""
        super().__init__(stream, KIND, Cursor(StreamCursor()), published, delay)
        self.is_collective = is_collective
        self._dealing, self._make_queue, self._skipped = dealing, make_queue, skipped
        self._opened: StreamQueue | None = None
        self._share: Share | None = None

    @property
    def epoch(self) -> int:
        return cast(StreamCursor, self._cursor).position.epoch

    def live_partitions(self) -> int:
        return self._opened.live_partitions if self._opened else 0

    def queue_size(self) -> int:
        return self._opened.size() if self._opened else 0

    def arrived(self) -> int:
        return self._opened.ready() if self._opened else 0

    def is_ready(self) -> bool:
        return len(self._queue.steps) >= min(
            self._max_shares_per_step, self._delay or self._max_shares_per_step
        )

    def wait_until_ready(self) -> None:
        self._queue.deal(self._max_shares_per_step)
        # A job may never take another stream's next batch.
        if self.stream == "train" and self._queue.failure and not self.is_ready():
            raise Starved(self._queue.failure)

    def wait_for_next(self) -> None:
        """A share's batches have all arrived."""

    def next_share(self) -> Share:
        queue = self._queue
        if not queue.steps:
            self.refill()
            queue.deal()
            if not queue.steps:
                raise StokerError(queue.failure)
        step = queue.steps[0]
        after = Cursor(cast(StreamCursor, self._cursor).moved(step.after, step.bookmarks))
        self._share = Share(step.numbers, step.real, step.rounds, after, step.left_out)
        return self._share

    def next_batch(self) -> Any:
        return self._queue.batch_of(self._queue.requests.popleft())

    @property
    def _queue(self) -> StreamQueue:
        """It is opened at its first use, by when the cursor has been restored."""
        if self._opened is None:
            first, count = self._shares_taken, self._dealing.count

            def values_of(step: int) -> Mapping[str, float] | None:
                ahead = first + step - self._shares_taken
                return self._delayed_values[ahead] if ahead < len(self._delayed_values) else None

            delayed = values_of if self._delay else None
            dealing = replace(self._dealing, count=lambda step: count(first + step), delayed=delayed)
            self._opened = self._make_queue(dealing, cast(StreamCursor, self._cursor))
        return self._opened

    def _release_permits(self) -> None:
        if self._delay or not self._queue.steps:
            self._queue.fill()

    def _end_share(self) -> tuple[Share, int]:
        assert self._share is not None
        if skipped := self._queue.steps[0].skipped:
            self._skipped.add((self.stream, name) for name in skipped)
        return self._share, self._queue.end_step().rows

    def _dump_cursor(self) -> Any:
        return cast(StreamCursor, self._cursor).dump()

    def _load_cursor(self, data: Any) -> Cursor:
        return Cursor(StreamCursor.load(data))
