"""An iterator over an `IterableDataset` that can be opened again where it was.

There are two ways back to a place. Reading again from the start, with the same seeds, works for any source
that repeats itself. A *shortcut* loads a recent `state_dict` of the source's. A shortcut may silently lose
something, such as a shuffle buffer, so the caller compares the batches after it with a hash from before.
"""

from collections.abc import Iterator
from contextlib import suppress
from time import monotonic
from typing import Any

from loader_workers.protocol import nest

SEED_CURE = (
    "give its shuffle a seed: `get_worker_info().seed`, less the worker's `id` if it comes before the split; "
    "in `datasets`, `.shuffle(seed=0)`; in WebDataset, `detshuffle=True, seed=0` and `.shuffle(n, seed=0)`"
)
SHORTCUT_SHARE = 0.02
"""Of a loader's time, at most. Shortcuts only shorten the way back, so their timing changes no batch."""

Shortcut = tuple[Any, Any]
"""The `state_dict` of the source and that of its iterator. Each is None if its owner has none."""


class ResumableIterator:
    """The caller seeds the source, and sets what it sees of workers and ranks, around every call."""

    def __init__(self, source: Any, shortcut: Shortcut = (None, None)) -> None:
        of_source, of_iterator = shortcut
        if of_source is not None:
            source.load_state_dict(of_source)
        self._source = source
        self.inner: Any = iter(source)
        if of_iterator is not None:
            self.inner.load_state_dict(of_iterator)
        self.ended = False

    def read_into(self, rows: list[Any], length: int) -> None:
        """Append rows until there are `length` of them, or the source ends. An error leaves those read."""
        iterator: Iterator[Any] = self.inner
        try:
            for _ in range(0 if self.ended else length - len(rows)):
                rows.append(next(iterator))
        except StopIteration:
            self.ended = True

    def shortcut(self, max_bytes: int) -> Shortcut | None:
        """The way back to the next row. None if the source has no state that fits a nest of this size."""
        with suppress(Exception):
            states = _state_of(self._source), None if self.inner is self._source else _state_of(self.inner)
            if any(state is not None for state in states) and len(nest.dumps(states)) <= max_bytes:
                return states
        return None

    def close(self) -> None:
        inner, self.inner, self._source, self.ended = self.inner, None, None, True
        with suppress(Exception):
            getattr(inner, "close", lambda: None)()


def next_shortcut_time(seconds_spent: float) -> float:
    """By `time.monotonic`, after a shortcut that took this long to make."""
    return monotonic() + seconds_spent / SHORTCUT_SHARE


def _state_of(owner: Any) -> Any:
    return owner.state_dict() if hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict") else None
