"""One partition's open iterator.

As in a worker of torch's, the global generators are seeded once and then belong to the source, which may seed
them itself. Their states are put aside while other partitions and the collate function run.
"""

import copy
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic, thread_time
from typing import Any, Never

from loader_workers import context
from loader_workers.errors import BadRow, StokerError
from loader_workers.plan.generators import GLOBALS, set_state, state_of
from loader_workers.plan.global_rng import States, restore_states, save_states, seed_everything
from loader_workers.plan.seeds import derive
from loader_workers.protocol import nest
from loader_workers.protocol.messages import Bookmark, Permit
from loader_workers.sources.libraries import cuts_rows, picks_rows_by_position
from loader_workers.sources.source import (
    Origin,
    WatchedWorker,
    own_states,
    seen_as,
    set_epoch,
    worker_info,
)

MAX_STATE_BYTES = 16 << 10
"""A larger `state_dict` is not used, since every permit would carry it."""


@dataclass
class RawBatch:
    """Rows that are yet to be collated."""

    rows: list[Any] = field(default_factory=list)
    bad_rows: list[BadRow] = field(default_factory=list)
    wants_bookmark: bool = False
    state: bytes = b""
    """For its bookmark: how to open the source before it. Empty if the source cannot jump."""
    state_seconds: float = 0.0
    origins: Sequence[Origin] = ()
    """Of the rows, if they were asked for and the source tells them."""


class _NoValues(Mapping):
    def _refuse(self, *_: Any) -> Never:
        raise StokerError(
            "an IterableDataset cannot use published values, since its rows must come out the same when they "
            "are read again; use them in the collate function"
        )

    __getitem__ = __iter__ = __len__ = _refuse


class OpenPartition:
    def __init__(self, source: Any, permit: Permit, learned: Any, start: Bookmark | None) -> None:
        """`source` is this partition's own copy. With `start`, it is sent to that bookmark's state."""
        reading, epoch = permit.reading, permit.epoch
        keeps_rows = "keeps_rows" in permit.values
        self._sets_epoch = not (keeps_rows and picks_rows_by_position(source))
        self.epoch, self.jumped = epoch, start is not None
        self.number = start.number if start else 0
        """Of the next batch."""
        self.bookmark_at = math.inf if start else 0.0
        """The first batch that is begun after this time gets a bookmark."""
        self.has_drawn = False
        """For a probe: whether the source has drawn from the global generators."""
        self._source, self._reading, self._learned = source, reading, learned
        number, count = (0, 1) if reading.stride else (reading.partition, reading.partitions)
        seeded_as = 0 if reading.probes else number
        base_seed = derive(reading.seed, epoch) >> 32  # NumPy's old generator takes 32 bits at most
        self.worker = worker_info(number, count, base_seed + seeded_as - number, source)
        if reading.probes:
            self.worker = WatchedWorker(self.worker)
        if keeps_rows and count == 1 and cuts_rows(source):
            self.worker = None
        self._seed = derive(reading.seed, epoch, "source", seeded_as)
        self._start_state = start.state if start else b""
        self._iterator: Iterator[Any] = iter(())
        self._generators: States | None = None  # None until the source is opened
        self._seeded_states: dict[str, bytes] = {}
        self._ended = False
        self._ahead: deque[RawBatch] = deque()

    @property
    def is_finished(self) -> bool:
        return self._ended and not self._ahead

    def take(self, rows_ahead: int, max_bad: int) -> tuple[RawBatch, int]:
        """The next batch, which is empty after the last, and how many rows follow, up to `rows_ahead`."""
        size, ahead = self._reading.size, self._ahead
        rows_ahead = size if self._reading.drop_last else rows_ahead
        if not self._ended:
            self._read(size + rows_ahead - sum(len(batch.rows) for batch in ahead), max_bad)
        if self._ended and ahead and len(ahead[-1].rows) < (size if self._reading.drop_last else 1):
            ahead[-1].rows = []
            if len(ahead) > 1:
                bad_rows = ahead.pop().bad_rows
                ahead[-1].bad_rows += bad_rows
        batch = ahead.popleft() if ahead else RawBatch()
        self.number += bool(batch.rows)
        return batch, sum(len(later.rows) for later in ahead)

    def close(self) -> None:
        iterator, self._iterator, self._source, self._ended = self._iterator, iter(()), None, True
        with suppress(Exception), seen_as(self.worker):
            getattr(iterator, "close", lambda: None)()
        self.worker = None  # it refers to the source

    def _read(self, count: int, max_bad: int) -> None:
        size, token = self._reading.size, context.active.set(self._context(0))
        try:
            with seen_as(self.worker):
                if self._generators:
                    restore_states(self._generators)
                else:
                    self._open()
                while count > 0 and not self._ended:
                    if not self._ahead or len(self._ahead[-1].rows) == size:
                        self._begin_batch(max_bad)
                    else:
                        context.active.set(self._context(self._place(len(self._ahead) - 1)))
                    batch = self._ahead[-1]
                    count -= (wanted := min(count, size - len(batch.rows)))
                    self._read_rows(batch, wanted, max_bad)
                    if size == 1:  # a source that makes whole batches may fill the same buffer again
                        batch.rows = copy.deepcopy(batch.rows)
            self._generators = save_states()
            self.has_drawn = self._reading.probes and _generator_states() != self._seeded_states
        finally:
            context.active.reset(token)

    def _begin_batch(self, max_bad: int) -> None:
        reading, batch, start = self._reading, RawBatch(), thread_time()
        place, is_first = self._place(len(self._ahead)), self._generators is None and not self._ahead
        if reading.repeats and (reading.probes or monotonic() >= self.bookmark_at):
            batch.wants_bookmark, self.bookmark_at = True, math.inf
            batch.state = self._state() if reading.jumps and not is_first else b""
            batch.state_seconds = thread_time() - start
        self._ahead.append(batch)
        if reading.stride:  # the other partitions' batches, with their bad rows
            for other in range(max(0, place - reading.partitions + 1), place):
                context.active.set(self._context(other))
                self._read_rows(RawBatch(), reading.size, max_bad)
        context.active.set(self._context(place))

    def _read_rows(self, batch: RawBatch, count: int, max_bad: int) -> None:
        rows, iterator = batch.rows, self._iterator
        count += len(rows)
        while len(rows) < count and not self._ended:
            try:
                rows.append(next(iterator))
            except StopIteration:
                self._ended = True
            except BadRow as error:
                # A generator in between has now finished, and would seem to have reached its end.
                if len(batch.bad_rows) >= max_bad or not getattr(iterator, "survives_bad_rows", False):
                    raise
                batch.bad_rows.append(error)

    def _place(self, ahead: int) -> int:
        """A coming batch's number among all that this copy of the source gives."""
        reading, number = self._reading, self.number + ahead
        return number * reading.partitions + reading.partition if reading.stride else number

    def _context(self, place: int) -> context.Context:
        return context.Context(derive(self._seed, place), self.epoch, _NO_VALUES, self._learned)

    def _open(self) -> None:
        source = self._source
        own, iterators, generators = nest.loads(self._start_state) if self._start_state else (None, None, {})
        seed_everything(self._seed)
        if self._reading.jumps:
            self._seeded_states = _generator_states()
        if self._sets_epoch:
            set_epoch(source, self.epoch)
        if own is not None:
            source.load_state_dict(own)
        self._iterator = iterator = iter(source)
        if iterators is not None:
            iterator.load_state_dict(iterators)
        for name, state in generators.items():
            set_state(GLOBALS[name], nest.loads(state))

    def _state(self) -> bytes:
        """The source's own account of its position, and the global generators that it has drawn from."""
        with suppress(Exception):
            states = own_states(self._source, self._iterator)
            if states and len(nest.dumps(states)) <= MAX_STATE_BYTES:
                return nest.dumps([*states, dict(_generator_states().items() - self._seeded_states.items())])
        return b""


class PartitionWithOrigins(OpenPartition):
    """Also fills `RawBatch.origins`, if the iterator is that of `Shards` or of a stage."""

    _last_origin: Callable[[], Origin] | None = None

    def _open(self) -> None:
        super()._open()
        if keep_origins := getattr(self._iterator, "keep_origins", None):
            self._last_origin = keep_origins()

    def _read_rows(self, batch: RawBatch, count: int, max_bad: int) -> None:
        if not self._last_origin:
            super()._read_rows(batch, count, max_bad)
            return
        batch.origins = origins = list(batch.origins)
        for _ in range(count):
            super()._read_rows(batch, 1, max_bad)
            if self._ended:
                break
            origins.append(self._last_origin())


def _generator_states() -> dict[str, bytes]:
    return {name: nest.dumps(state_of(generator)) for name, generator in GLOBALS.items()}


_NO_VALUES = _NoValues()
