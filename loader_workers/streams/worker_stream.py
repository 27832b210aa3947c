"""Reads a stream as a worker of torch's `DataLoader` does, keeps its place, and can get back to a place."""

import copy
import enum
import inspect
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any

from loader_workers.compat import datasets
from loader_workers.protocol import nest
from loader_workers.randomness.generators import Generators
from loader_workers.streams.checksum import extend
from loader_workers.streams.loop import Loop, active_loop, sources_in
from loader_workers.streams.place import NOWHERE, Place
from loader_workers.streams.resumable import SEED_CURE, ResumableIterator, Shortcut, next_shortcut_time

WHY_STREAMS_DIFFER = (
    "A stream can be read again only if its rows follow from its attributes and from `random`, "
    f"`numpy.random` and `torch`. So read from files, not from a queue or a socket, and {SEED_CURE}"
)
_MAX_SHORTCUT_BYTES = 16 << 20  # an answer carries a shortcut only when it is new
_PROVING_ROWS = 32  # after a lost shuffle buffer, a few rows may be the same by chance


class WayBack(enum.Enum):
    """The ways back to a place, quickest first."""

    SHORTCUT = enum.auto()
    """As `THIS_EPOCH`, but from a `state_dict` of the source's."""
    THIS_EPOCH = enum.auto()
    """One batch of each earlier epoch, for a source that counts its epochs, and then this epoch."""
    ALL_EPOCHS = enum.auto()


def ways_back_to(place: Place) -> list[WayBack]:
    useful = bool(place.shortcut), True, max(place.earlier, default=0) > 1
    return [way for way, is_useful in zip(WayBack, useful, strict=True) if is_useful]


class WorkerStream:
    def __init__(
        self,
        dataset: Any,
        collate: Callable[[Any], Any],
        batch_size: int | None,
        drop_last: bool,
        persistent: bool,
    ) -> None:
        """`persistent` says whether this copy of the data set will serve later epochs too."""
        self.place = NOWHERE
        self.after_replayed: Callable[[], None] = lambda: None
        """Called after each batch that is read again. It may raise."""
        self._dataset, self._collate, self._persistent = dataset, collate, persistent
        self._batch_size, self._drop_last = batch_size, drop_last
        self._proving_batches = max(2, -(-_PROVING_ROWS // (batch_size or 1)))
        self.generators = Generators.held_by(dataset, collate).with_globals()
        self._sources, self._loop = sources_in(dataset), Loop()
        self._rows: ResumableIterator | None
        self._close()

    def begin(self, epoch: int, loop: bytes) -> None:
        """Begin a new epoch, wherever the stream is. `loop` is that epoch's `Loop`."""
        before = self.place
        earlier = (*before.earlier, before.number) if before.number else before.earlier
        origin = before.origin if before.earlier else before.first
        self._close()
        self.place = Place(epoch, start=self.generators.dump(), earlier=earlier, origin=origin, loop=loop)
        self._loop = Loop.load(loop)

    def open(self, shortcut: Shortcut = (None, None)) -> ResumableIterator:
        """Call `iter` on the data set. `read` does this if need be."""
        self._loop = self._loop._replace()  # by a new object, a source tells this pass from the one before
        for path in self._sources.keys() & self._loop.set_epochs.keys():
            self._sources[path].set_epoch(self._loop.set_epochs[path])
        token = active_loop.set(self._loop)
        try:
            self._rows = ResumableIterator(self._dataset, shortcut)
        finally:
            active_loop.reset(token)
        return self._rows

    def read(self) -> Any:
        """The next batch. Raises `StopIteration` at the end."""
        if not self.place.number and self._rows and inspect.isgenerator(self._rows.inner):
            # Its code starts only now, and the program may have drawn random numbers since `open`.
            self.place = self.place._replace(start=self.generators.dump())
        batch = self._read()
        if self._is_stateful:
            self._keep_shortcut()
        return batch

    def go_to(self, place: Place, way: WayBack) -> bool:
        """Whether the batches on the way were the same. If not, the data set may be left in any state."""
        if way is WayBack.SHORTCUT and self._persistent and not self._shortcut_is_harmless(place):
            return False
        for epoch, count in enumerate(place.earlier):
            self._close()
            self.place, self._loop = NOWHERE, Loop.load(place.loop).earlier(len(place.earlier) - epoch)
            self._skip(1)
            if way is WayBack.ALL_EPOCHS:
                if not epoch and self.place.first != place.origin:
                    return False
                self._skip(count - 1)
        if not (self._jump(place) if way is WayBack.SHORTCUT else self._replay(place)):
            return False
        self.place = place._replace(read_ahead=0)
        self._skip(place.read_ahead)
        return True

    def _close(self) -> None:
        self._rows = None
        self._is_stateful = True  # until it turns out not to be
        self._unproven: tuple[int, bytes] | None = None
        self._shortcut_number, self._shortcut_due = 0, 0.0

    def _read(self) -> Any:
        if self.place.end:
            raise StopIteration
        try:
            batch = self._fetch(self._rows or self.open())
        except BaseException as error:
            self._count(type(error).__name__)
            if isinstance(error, StopIteration):
                self.place = self.place._replace(end=self.generators.dump())
            raise
        self._count(batch)
        return batch

    def _fetch(self, iterator: ResumableIterator) -> Any:
        size, rows, token = self._batch_size, list[Any](), active_loop.set(self._loop)
        try:
            iterator.read_into(rows, size or 1)
            if len(rows) < (size if size and self._drop_last else 1):
                raise StopIteration
            return self._collate(rows if size else rows[0])
        finally:
            active_loop.reset(token)

    def _count(self, outcome: Any) -> None:
        place = self.place
        number = place.number + 1
        checksum = extend(place.checksum, outcome, reads_devices=number.bit_count() == 1)
        first = checksum if number == 1 else place.first
        self.place = Place(place.epoch, number, checksum, first, *place[4:])  # `_replace` is slow

    def _skip(self, count: int) -> None:
        """Read batches and drop them. They are collated too, since collating may draw random numbers."""
        for _ in range(count):
            if self.place.end:
                return
            with suppress(Exception):  # the checksum tells whether it was raised the first time too
                self._read()
            self.after_replayed()

    def _go_to_start(self, place: Place) -> None:
        self._close()
        self.generators.load(place.start)
        self._loop = Loop.load(place.loop)

    def _replay(self, place: Place) -> bool:
        self._go_to_start(place)
        self.place = NOWHERE
        self._skip(1)
        return self.place.first == place.first and self._arrives_at(place)

    def _arrives_at(self, place: Place) -> bool:
        self._skip(place.number - self.place.number)
        return (self.place.number, self.place.checksum) == (place.number, place.checksum)

    def _jump(self, place: Place, loads: bool = True) -> bool:
        number, checksum, generators, shortcut = nest.loads(place.shortcut)
        self._go_to_start(place)
        try:
            self.open(shortcut if loads else (None, None))
        except Exception:
            return False
        self.generators.load(generators)
        self.place = Place(place.epoch, number, checksum)
        arrived = self._arrives_at(place)
        datasets.forget_loaded_state(self._dataset)
        return arrived

    def _shortcut_is_harmless(self, place: Place) -> bool:
        """On a copy, the shortcut must lead to the place, and the next `iter` must forget it."""
        try:
            dataset = copy.deepcopy(self._dataset)  # not `collate_fn`, which may be a method of the model
        except Exception:
            return False
        twin = WorkerStream(dataset, self._collate, self._batch_size, self._drop_last, persistent=False)
        twin.after_replayed = self.after_replayed
        return twin._jump(place) and not twin._jump(place, loads=False)

    def _keep_shortcut(self) -> None:
        """A source's state becomes the place's shortcut once enough batches have followed to prove it."""
        number = self.place.number
        if self._unproven and number >= self._unproven[0] + self._proving_batches:
            self.place, self._unproven = self.place._replace(shortcut=self._unproven[1]), None
        if self._unproven or (monotonic() < self._shortcut_due and number < 2 * self._shortcut_number):
            return
        began = monotonic()
        if shortcut := self._rows and self._rows.shortcut(_MAX_SHORTCUT_BYTES):
            data = nest.dumps([number, self.place.checksum, self.generators.dump(), shortcut])
            self._unproven, self._shortcut_number = (number, data), number
            self._shortcut_due = next_shortcut_time(monotonic() - began)
        else:
            self._is_stateful = False
