"""Reads one rank's, or one lane's, shares of a training stream, and keeps its cursor."""

import logging
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from loader_workers.plan.base import Cursor
from trainer.data.published import PublishedValues
from trainer.data.shares import Share
from trainer.stateful import Mismatch, Stateful

log = logging.getLogger("stoker")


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


class Reader(Stateful, ABC):
    is_collective = False
    """Whether waiting involves the other ranks, and so fails on all of them or on none."""

    def __init__(
        self, stream: str, plan: str, start: Cursor, published: PublishedValues, delay: int | None
    ) -> None:
        """`plan` is the plan's kind, and `delay` is `Job.publish_delay`."""
        self.stream = stream
        self.examples = 0
        """Taken since this process started."""
        self._kind, self._published, self._delay = plan, published, delay
        self._cursor, self._shares_taken = start, 0
        self._delayed_values: deque[Mapping[str, float]] = deque()  # for each of the next `delay` shares
        self._shares_this_step, self._max_shares_per_step = 0, 1

    @property
    @abstractmethod
    def epoch(self) -> int:
        """Epochs finished."""

    def live_partitions(self) -> int:
        """Those that have not run dry in this epoch. 0 for a data set with a length."""
        return 0

    @abstractmethod
    def queue_size(self) -> int: ...

    @abstractmethod
    def arrived(self) -> int:
        """Batches that have arrived, and are not yet taken."""

    def refill(self) -> None:
        """Between steps: assign the published values to the share `delay` ahead, and release permits."""
        self._max_shares_per_step = max(self._max_shares_per_step, self._shares_this_step)
        self._shares_this_step = 0
        while self._delay and len(self._delayed_values) < self._delay:
            self._delayed_values.append(self._published.current)
        self._release_permits()

    @abstractmethod
    def is_ready(self) -> bool:
        """Whether the next step's batches have arrived, as far as the queue can hold them."""

    @abstractmethod
    def wait_until_ready(self) -> None:
        """So that a step which has begun neither waits for a loader, nor finds that a batch has failed."""

    @abstractmethod
    def wait_for_next(self) -> None: ...

    @abstractmethod
    def next_share(self) -> Share:
        """Take each of its batches with `next_batch`, and then call `advance`."""

    @abstractmethod
    def next_batch(self) -> Any: ...

    def advance(self) -> None:
        """Move the cursor past the share that was taken."""
        before = self._cursor, self._shares_taken, list(self._delayed_values)
        share, examples = self._end_share()
        if share.left_out:
            log.info(
                f"left out {share.left_out} of {self.stream}'s examples in epoch {self.epoch + 1}, "
                "to keep the ranks in lockstep"
            )
        self._cursor, self._before = share.after, before
        if self._delay:
            self._delayed_values.popleft()
        self._shares_this_step += 1
        self._shares_taken += 1
        self.examples += examples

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
            "plan": self._kind,
            "hands": self._shares_taken,
            "cursor": self._dump_cursor(),
            "promised": list(self._delayed_values),
        }

    def check(self, saved: Mapping[str, Any]) -> None:
        if saved["plan"] != self._kind:
            raise Mismatch(f"its plan is {saved['plan']}, and this version of Stoker has only {self._kind}")

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._shares_taken, self._cursor = saved["hands"], self._load_cursor(saved["cursor"])
        self._delayed_values = deque(saved["promised"])

    @abstractmethod
    def _release_permits(self) -> None: ...

    @abstractmethod
    def _end_share(self) -> tuple[Share, int]:
        """The share that was taken, and its examples on this rank."""

    @abstractmethod
    def _dump_cursor(self) -> Any: ...

    @abstractmethod
    def _load_cursor(self, data: Any) -> Cursor: ...
