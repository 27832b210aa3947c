"""Reads one rank's, or one lane's, shares of a training stream, and keeps its cursor."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from loader_workers.client.permit_scheduler import Request
from loader_workers.errors import Starved
from loader_workers.plan.base import Cursor, Plan
from loader_workers.protocol.messages import Permit
from trainer.data.published import PublishedValues
from trainer.data.rank_queue import RankQueue
from trainer.data.shares import Share
from trainer.data.streams import Streams
from trainer.stateful import Mismatch, Stateful


class Batches(list):
    """A rank's micro-batches for one update."""

    real = 0
    """How many of them are not padding."""


@dataclass(slots=True)
class LazyBatches:
    """Like `Batches`, but each is taken from the queue only when it is needed. It can be iterated once."""

    batches: Iterator[Any]
    length: int

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        return self.batches


class Reader(Stateful):
    def __init__(
        self,
        streams: Streams,
        stream: str,
        split: Callable[[Plan, Cursor, int], Share],
        make_queue: Callable[[Iterator[Permit | None]], RankQueue],
        published: PublishedValues,
        delay: int | None,
    ) -> None:
        """`split(plan, cursor, shares_taken)` gives the next share. `delay` is `Job.publish_delay`."""
        self.stream = stream
        self.examples = 0
        """Taken since this process started."""
        self._streams, self._split, self._published, self._delay = streams, split, published, delay
        self._plan = streams.plan(stream, training=True)
        self._cursor, self._shares_taken = self._plan.start(), 0
        self._requested: deque[Share] = deque()  # shares whose permits are released, and not yet taken
        self._delayed_values: deque[Mapping[str, float]] = deque()  # for each of the next `delay` shares
        self._shares_this_step, self._max_shares_per_step = 0, 1
        self.queue = make_queue(self._permits())

    @property
    def epoch(self) -> int:
        """Epochs finished."""
        return self._plan.epoch_at(self._cursor)

    def refill(self) -> None:
        """Between steps: assign the published values to the share `delay` ahead, and release permits."""
        self._max_shares_per_step = max(self._max_shares_per_step, self._shares_this_step)
        self._shares_this_step = 0
        while self._delay and len(self._delayed_values) < self._delay:
            self._delayed_values.append(self._published.current)
        if len(self._requested) > self._max_shares_per_step:  # all of the next step's permits are released
            self.queue.top_up()
        else:
            self.queue.fill()

    def is_ready(self) -> bool:
        """Whether the next step's batches have arrived, as far as the queue can hold them."""
        has = self.queue.feed.has
        for request in self._next_steps_requests():
            if not has(request) or self._error_of(request):
                return False
        return bool(self._requested)

    def wait_until_ready(self) -> None:
        """So that a step which has begun neither waits for a loader, nor finds that a batch has failed."""
        if not self._requested:
            self.refill()
        for request in self._next_steps_requests():
            self._wait(request)

    def wait_for_next(self) -> None:
        self._wait(self.queue.requests[0])

    def next_share(self) -> Share:
        """Take each of its batches with `next_batch`, and then call `advance`."""
        if not self._requested:
            self.refill()
        return self._requested[0]

    def next_batch(self) -> Any:
        return self.queue.take()[1]

    def advance(self) -> None:
        """Move the cursor past the share that was taken."""
        share = self._requested.popleft()
        self._before = self._cursor, self._shares_taken, list(self._delayed_values)
        if self._delay:
            self._delayed_values.popleft()
        self._shares_this_step += 1
        self._shares_taken += 1
        self._cursor = share.after
        for batch in share.batches[: share.real]:
            self.examples += len(batch.ids)

    def retreat(self, share: Share) -> None:
        """Put the cursor back before a share whose step has failed. The reader can then only be saved."""
        if self._cursor is share.after:
            self._cursor, self._shares_taken, values = self._before
            self._delayed_values = deque(values)

    def take(self) -> Batches:
        """The whole of the next share."""
        share = self.next_share()
        batches = Batches(self.next_batch() for _ in share.batches)
        batches.real = share.real
        self.advance()
        return batches

    def state_dict(self) -> dict[str, Any]:
        return {  # the keys are those of checkpoint format 1
            "plan": self._plan.kind,
            "hands": self._shares_taken,
            "cursor": self._plan.dump_cursor(self._cursor),
            "promised": list(self._delayed_values),
        }

    def check(self, saved: Mapping[str, Any]) -> None:
        if saved["plan"] != self._plan.kind:
            raise Mismatch(
                f"its plan is {saved['plan']}, and this version of Stoker has only {self._plan.kind}"
            )

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._shares_taken, self._cursor = saved["hands"], self._plan.load_cursor(saved["cursor"])
        self._delayed_values = deque(saved["promised"])

    def _wait(self, request: Request) -> None:
        self.queue.feed.wait(request)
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
        return itertools.islice(self.queue.requests, count)

    def _permits(self) -> Iterator[Permit | None]:
        shares, cursor = self._shares_taken, self._cursor
        while True:
            # A share may be empty on this rank, so the queue's size alone would not bound the look-ahead.
            while len(self._requested) > (
                len(self._delayed_values) - 1 if self._delay else self.queue.capacity
            ):
                yield None
            values = self._delayed_values[len(self._requested)] if self._delay else {}
            share = self._split(self._plan, cursor, shares)
            self._requested.append(share)
            shares, cursor = shares + 1, share.after
            for batch in share.batches:
                yield self._streams.permit(self.stream, batch, values)
