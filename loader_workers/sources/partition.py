"""One partition's open iterator.

The global generators are seeded twice for each batch: for its first row, which is read ahead to learn whether
the batch before was the last, and for the rest. So their state is never a part of a position.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Never

from loader_workers import context
from loader_workers.errors import BadRow, StokerError
from loader_workers.plan.global_rng import seed_everything
from loader_workers.plan.seeds import derive
from loader_workers.protocol import nest
from loader_workers.protocol.messages import Bookmark, Reading
from loader_workers.sources.source import WatchedWorker, seen_as, worker_info

MAX_STATE_BYTES = 16 << 10
"""A larger `state_dict` is not used, since every permit would carry it."""


class _NoValues(Mapping):
    def _refuse(self, *_: Any) -> Never:
        raise StokerError(
            "an IterableDataset cannot use published values, since its rows must come out the same when they "
            "are read again; use them in the collate function"
        )

    __getitem__ = __iter__ = __len__ = _refuse


class Partition:
    def __init__(
        self, source: Any, reading: Reading, epoch: int, learned: Any, start: Bookmark | None
    ) -> None:
        """`source` is this partition's own copy. With `start`, it is sent to that bookmark's state."""
        self.number = start.number if start else 0
        """Of the next batch."""
        self.jumped = start is not None
        self.bad_rows: list[BadRow] = []
        """Those that were passed over. The owner empties it."""
        self._source, self._reading, self._epoch, self._learned = source, reading, epoch, learned
        number, count = (0, 1) if reading.stride else (reading.partition, reading.partitions)
        self._seeded_as = 0 if reading.probes else number
        base_seed = derive(reading.seed, epoch) >> 32  # NumPy's old generator takes 32 bits at most
        self.worker = worker_info(number, count, base_seed + self._seeded_as - number, source)
        if reading.probes:
            self.worker = WatchedWorker(self.worker)
        self._start_state = start.state if start else b""
        self._iterator: Iterator[Any] | None = None
        self._ended = False
        self._ahead: list[Any] | None = None

    def has_batch(self, max_bad: float) -> bool:
        """Read as much of the next batch as shows that there is one."""
        reading = self._reading
        least = reading.size if reading.drop_last else 1
        if self._ahead is None:
            with seen_as(self.worker):
                if reading.stride:
                    self._pass_others()
                self._ahead = self._read(self._place, "first", least, max_bad)
        return len(self._ahead) == least

    def take(self, max_bad: float) -> list[Any]:
        """The batch that `has_batch` has found."""
        assert self._ahead
        rows, self._ahead = self._ahead, None
        if len(rows) < self._reading.size:
            with seen_as(self.worker):
                rows += self._read(self._place, "rest", self._reading.size - len(rows), max_bad)
        self.number += 1
        return rows

    def state(self) -> bytes:
        """The source's own account of the position after `take`. Empty if it gives none that can be sent."""
        holders: tuple[Any, Any] = self._source, None if self._iterator is self._source else self._iterator
        with suppress(Exception), seen_as(self.worker):
            states = [one.state_dict() if _is_stateful(one) else None for one in holders]
            if states != [None, None] and len(data := nest.dumps(states)) <= MAX_STATE_BYTES:
                return data
        return b""

    def close(self) -> None:
        iterator, self._iterator, self._source, self._ended = self._iterator, None, None, True
        with suppress(Exception), seen_as(self.worker):
            getattr(iterator, "close", lambda: None)()

    @property
    def _place(self) -> int:
        """The next batch's number among all that this copy of the source gives."""
        reading = self._reading
        return self.number * reading.partitions + reading.partition if reading.stride else self.number

    def _pass_others(self) -> None:
        """Under a stride, read the other partitions' batches exactly as they do. Bad rows are theirs too."""
        size, bad_rows, self.bad_rows = self._reading.size, self.bad_rows, []
        least = size if self._reading.drop_last else 1
        for place in range(max(0, self._place - self._reading.partitions + 1), self._place):
            self._read(place, "first", least, float("inf"))
            self._read(place, "rest", size - least, float("inf"))
        self.bad_rows = bad_rows

    def _read(self, place: int, part: str, count: int, max_bad: float) -> list[Any]:
        rows: list[Any] = []
        if self._ended or not count:
            return rows
        seed = derive(self._reading.seed, self._epoch, self._seeded_as, place, part)
        seed_everything(seed)
        token = context.active.set(context.Context(seed, self._epoch, _NO_VALUES, self._learned))
        try:
            iterator = self._iterator = self._open() if self._iterator is None else self._iterator
            while len(rows) < count:
                try:
                    rows.append(next(iterator))
                except StopIteration:
                    self._ended = True
                    break
                except BadRow as error:
                    # A generator in between has now finished, and would seem to have reached its end.
                    if len(self.bad_rows) >= max_bad or not getattr(iterator, "survives_bad_rows", False):
                        raise
                    self.bad_rows.append(error)
        finally:
            context.active.reset(token)
        return rows

    def _open(self) -> Iterator[Any]:
        source = self._source
        own, iterators = nest.loads(self._start_state) if self._start_state else (None, None)
        if hasattr(source, "set_epoch"):
            source.set_epoch(self._epoch)
        if own is not None:
            source.load_state_dict(own)
        iterator = iter(source)
        if iterators is not None:
            iterator.load_state_dict(iterators)
        return iterator


def _is_stateful(one: Any) -> bool:
    return hasattr(one, "state_dict") and hasattr(one, "load_state_dict")


_NO_VALUES = _NoValues()
