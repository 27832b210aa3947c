"""Reads one partition of a stream, with the seeds that the plan gives it.

As in a worker of torch's, the global generators are seeded once and then belong to the source, which may seed
them itself. Their states are put aside while other partitions and the collate function run.
"""

import copy
import math
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from time import monotonic, thread_time
from typing import Any, Never

from loader_workers import context
from loader_workers.compat import datasets, webdataset
from loader_workers.compat.torch_data import WorkerInfo
from loader_workers.errors import BadRow, StokerError
from loader_workers.plan.seeds import derive
from loader_workers.protocol import nest
from loader_workers.protocol.messages import Bookmark, Permit
from loader_workers.randomness.generators import GLOBALS, state_of
from loader_workers.randomness.global_rng import States, restore_states, save_states, seed_everything
from loader_workers.streams.resumable import ResumableIterator
from loader_workers.streams.source import Origin, active_terms, library_of, seen_as

_MAX_SHORTCUT_BYTES = 16 << 10  # every permit of the partition carries its latest shortcut


@dataclass
class RawBatch:
    """Rows that are yet to be collated."""

    rows: list[Any] = field(default_factory=list)
    bad_rows: list[BadRow] = field(default_factory=list)
    wants_bookmark: bool = False
    state: bytes = b""
    """For the batch's bookmark: how to open the source before it. Empty if the source has no shortcut."""
    state_seconds: float = 0.0
    origins: list[Origin] = field(default_factory=list)
    """Of the rows, if they were asked for and the source tells them."""
    mark: tuple[bytes, list[int]] = b"", []
    """`Report.mark` and `Report.drawn`, if they were asked for."""


class OpenPartition:
    def __init__(self, source: Any, permit: Permit, learned: Any, start: Bookmark | None) -> None:
        """`source` is this partition's own copy. With `start`, it is opened at that bookmark's state."""
        reading, epoch = permit.reading, permit.epoch
        # Hugging Face's streams can keep other rows than in a plain loop, if they see an epoch or a worker.
        keeps_rows = "keeps_rows" in permit.values and library_of(type(source)) == "datasets"
        self._sets_epoch = not (keeps_rows and datasets.picks_rows_by_position(source))
        self.epoch, self.jumped = epoch, start is not None
        self.number = start.number if start else 0
        """Of the next batch."""
        self.bookmark_at = math.inf if start else 0.0
        """The first batch that is begun after this time gets a bookmark."""
        self.mark = b""
        """That of the latest batch taken."""
        self.has_drawn = False
        """For a probe: whether the source has drawn from the global generators."""
        self._source, self._reading, self._learned = source, reading, learned
        number, count = (0, 1) if reading.stride else (reading.partition, reading.partitions)
        seeded_as = 0 if reading.probes else number
        base_seed = derive(reading.seed, epoch) >> 32  # NumPy's old generator takes 32 bits at most
        self._worker: Any = WorkerInfo(
            id=number, num_workers=count, seed=base_seed + seeded_as, dataset=source
        )
        if reading.probes:
            self._worker = _WatchedWorker(self._worker)
        if keeps_rows and count == 1 and datasets.cuts_rows(source):
            self._worker = None
        self._seed = derive(reading.seed, epoch, "source", seeded_as)
        is_ours = library_of(type(source)) == "loader_workers"
        # With new seeds for each batch, the cursor of `Shards` is all that a place in the partition needs.
        self._reseeds = (
            is_ours and source._calls_user_code and active_terms.get().order > 1 and not reading.stride
        )
        self._start_state = start.state if start else b""
        self._lists_origins = permit.task == "examples"
        self._last_origin: Callable[[], Origin] | None = None
        self._marker: Callable[[], tuple[bytes, list[int]]] | None = None
        self._rows = ResumableIterator(())  # until the first read opens the source
        self._generators: States | None = None
        self._as_seeded: dict[str, int] = {}
        self._ahead: deque[RawBatch] = deque()

    @property
    def is_finished(self) -> bool:
        return self._rows.ended and not self._ahead

    @property
    def knows_worker(self) -> bool:
        """For a probe: whether the source has asked which worker it is, as it must to split itself."""
        return isinstance(self._worker, _WatchedWorker) and self._worker.id_was_read

    def take(self, rows_ahead: int, max_bad: int) -> tuple[RawBatch, int]:
        """The next batch, which is empty after the last, and how many rows follow, up to `rows_ahead`."""
        size, ahead = self._reading.size, self._ahead
        rows_ahead = size if self._reading.drop_last else rows_ahead
        if not self._rows.ended:
            self._read(size + rows_ahead - sum(len(batch.rows) for batch in ahead), max_bad)
        if self._rows.ended and ahead and len(ahead[-1].rows) < (size if self._reading.drop_last else 1):
            ahead[-1].rows = []
            if len(ahead) > 1:
                bad_rows = ahead.pop().bad_rows
                ahead[-1].bad_rows += bad_rows
        batch = ahead.popleft() if ahead else RawBatch()
        self.number += bool(batch.rows)
        self.mark = batch.mark[0]
        return batch, sum(len(later.rows) for later in ahead)

    def close(self) -> None:
        with seen_as(self._worker):
            self._rows.close()
        self._source = self._worker = self._last_origin = self._marker = None  # each refers to the source

    def _read(self, count: int, max_bad: int) -> None:
        size, token = self._reading.size, context.active.set(self._context(0))
        try:
            with seen_as(self._worker):
                if self._generators:
                    restore_states(self._generators)
                else:
                    self._open()
                while count > 0 and not self._rows.ended:
                    if not self._ahead or len(self._ahead[-1].rows) == size:
                        self._begin_batch(max_bad)
                    else:
                        context.active.set(self._context(self._place(len(self._ahead) - 1)))
                    batch = self._ahead[-1]
                    count -= (wanted := min(count, size - len(batch.rows)))
                    self._read_rows(batch, wanted, max_bad)
                    if self._marker and (len(batch.rows) == size or self._rows.ended):
                        batch.mark = self._marker()
                    if size == 1:  # a source that makes whole batches may fill the same buffer again
                        batch.rows = copy.deepcopy(batch.rows)
            self._generators = save_states()
            self.has_drawn = self._reading.probes and bool(GLOBALS.changed_since(self._as_seeded))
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
        if reading.stride:  # pass over the other partitions' batches, with their bad rows
            for other in range(max(0, place - reading.partitions + 1), place):
                context.active.set(self._context(other))
                self._read_rows(RawBatch(), reading.size, max_bad)
        context.active.set(self._context(place))
        if self._reseeds:
            seed_everything(derive(self._seed, place))

    def _read_rows(self, batch: RawBatch, count: int, max_bad: int) -> None:
        rows, length = self._rows, len(batch.rows) + count
        while len(batch.rows) < length and not rows.ended:
            try:
                rows.read_into(batch.rows, len(batch.rows) + 1 if self._last_origin else length)
            except BadRow as error:
                # A generator in between has now finished, and would seem to have reached its end.
                if len(batch.bad_rows) >= max_bad or not getattr(rows.inner, "survives_bad_rows", False):
                    raise
                batch.bad_rows.append(error)
            else:
                if self._last_origin and not rows.ended:
                    batch.origins.append(self._last_origin())

    def _place(self, ahead: int) -> int:
        """A coming batch's number among all the batches that this copy of the source gives."""
        reading, number = self._reading, self.number + ahead
        return number * reading.partitions + reading.partition if reading.stride else number

    def _context(self, place: int) -> context.Context:
        return context.Context(derive(self._seed, place), self.epoch, _NO_VALUES, self._learned)

    def _open(self) -> None:
        source, start = self._source, self._start_state
        of_source, of_iterator, generators = nest.loads(start) if start else (None, None, {})
        seed_everything(self._seed)
        if self._reading.jumps:
            self._as_seeded = GLOBALS.fingerprints()
        if self._sets_epoch and hasattr(source, "set_epoch"):
            source.set_epoch(self.epoch)
        webdataset.advance_epochs(source, self.epoch)
        self._rows = ResumableIterator(source, (of_source, of_iterator))
        GLOBALS.restore({name: nest.loads(state) for name, state in generators.items()})
        if active_terms.get().marks:
            self._marker = self._rows.inner.marker
        if self._lists_origins and hasattr(self._rows.inner, "keep_origins"):  # `Shards` and its stages
            self._last_origin = self._rows.inner.keep_origins()

    def _state(self) -> bytes:
        """The source's shortcut, and the states of the global generators that it has drawn from."""
        if not (shortcut := self._rows.shortcut(_MAX_SHORTCUT_BYTES)):
            return b""
        drawn_from = () if self._reseeds else GLOBALS.changed_since(self._as_seeded)
        return nest.dumps([*shortcut, {name: nest.dumps(state_of(GLOBALS[name])) for name in drawn_from}])


def shortcut_to(state: Mapping[str, Any]) -> bytes:
    """A `Bookmark.state` for a source whose own state is all that it needs."""
    return nest.dumps([state, None, {}])


class _WatchedWorker:
    """A `WorkerInfo` that notes whether its `id` was read."""

    def __init__(self, info: Any) -> None:
        self.id_was_read, self._info = False, info

    def __getattr__(self, name: str) -> Any:
        self.id_was_read |= name == "id"
        return getattr(self._info, name)


class _NoValues(Mapping):
    def _refuse(self, *_: Any) -> Never:
        raise StokerError(
            "an IterableDataset cannot use published values, since its rows must come out the same when they "
            "are read again; use them in the collate function"
        )

    __getitem__ = __iter__ = __len__ = _refuse


_NO_VALUES = _NoValues()
