"""Reads batches from an `IterableDataset` as torch does, keeps its place, and can get back to one."""

import copy
import enum
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from time import perf_counter
from typing import Any

from torch.utils.data._utils.fetch import _IterableDatasetFetcher

from loader_workers.plan.generators import GLOBALS, find_generators, set_state, state_of
from loader_workers.protocol import nest
from loader_workers.replay.checksum import extend
from loader_workers.replay.loop import Loop, active_loop, sources_in
from loader_workers.replay.place import NOWHERE, Place
from loader_workers.sources.source import own_states

WHY_STREAMS_DIFFER = (
    "A stream can be read again only if its rows follow from its attributes and from `random`, "
    "`numpy.random` and `torch`. Give each shuffle a seed (in WebDataset, `detshuffle=True, seed=0` and "
    "`.shuffle(size, seed=0)`), and read from files, not from a queue or a socket"
)
_SHORTCUT_TIME_SHARE = 0.02
_MAX_SHORTCUT_BYTES = 16 << 20
_PROVING_ROWS = 32  # after a lost shuffle buffer, a few rows may be the same by chance


class Route(enum.Enum):
    """The ways back to a place, quickest first."""

    SHORTCUT = enum.auto()
    """As `THIS_EPOCH`, but from a `state_dict` of the source's."""
    THIS_EPOCH = enum.auto()
    """One batch of each earlier epoch, for a source that counts its epochs, and then this epoch."""
    ALL_EPOCHS = enum.auto()


def routes_to(place: Place) -> list[Route]:
    useful = bool(place.shortcut), True, max(place.earlier, default=0) > 1
    return [route for route, is_useful in zip(Route, useful, strict=True) if is_useful]


class StreamReader:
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
        self._keys = [None] * batch_size if batch_size else None
        self._proving_batches = max(2, -(-_PROVING_ROWS // (batch_size or 1)))
        self._generators = find_generators({"dataset": dataset, "collate_fn": collate}) | dict(GLOBALS)
        self._sources, self._loop = sources_in(dataset), Loop()
        self._fetcher: Any
        self._close()

    def begin(self, epoch: int, loop: bytes) -> None:
        """Leave the stream where it is, for a new epoch."""
        before = self.place
        earlier = (*before.earlier, before.number) if before.number else before.earlier
        origin = before.origin if before.earlier else before.first
        self._close()
        self.place = Place(epoch, start=self._generator_states(), earlier=earlier, origin=origin, loop=loop)
        self._loop = Loop.load(loop)

    def open(self) -> None:
        """`read` does this if need be."""
        self._loop = self._loop._replace()  # by a new object, a source tells this pass from the one before
        for path in self._sources.keys() & self._loop.set_epochs.keys():
            self._sources[path].set_epoch(self._loop.set_epochs[path])
        token = active_loop.set(self._loop)
        try:
            self._fetcher = _IterableDatasetFetcher(
                self._dataset, bool(self._keys), self._collate, self._drop_last
            )
        finally:
            active_loop.reset(token)

    def read(self) -> Any:
        """The next batch. Raises `StopIteration` at the end."""
        if not self.place.number and self._fetcher and inspect.isgenerator(self._fetcher.dataset_iter):
            # Its code starts only now, and the program may have drawn random numbers since `open`.
            self.place = self.place._replace(start=self._generator_states())
        batch = self._read()
        if self._is_stateful:
            self._keep_shortcut()
        return batch

    def go_to(self, place: Place, route: Route) -> bool:
        """Whether the batches on the way were the same. If not, the data set may be left in any state."""
        if route is Route.SHORTCUT and self._persistent and not self._shortcut_is_harmless(place):
            return False
        for epoch, count in enumerate(place.earlier):
            self._close()
            self.place, self._loop = NOWHERE, Loop.load(place.loop).earlier(len(place.earlier) - epoch)
            self._skip(1)
            if route is Route.ALL_EPOCHS:
                if not epoch and self.place.first != place.origin:
                    return False
                self._skip(count - 1)
        if not (self._jump(place) if route is Route.SHORTCUT else self._replay(place)):
            return False
        self.place = place._replace(read_ahead=0)
        self._skip(place.read_ahead)
        return True

    def restore_generators(self, states: bytes, with_globals: bool = True) -> None:
        saved: Mapping[str, Any] = nest.loads(states) if states else {}
        for path in saved.keys() & self._generators.keys():
            if with_globals or path not in GLOBALS:
                set_state(self._generators[path], saved[path])

    def _close(self) -> None:
        self._fetcher = None
        self._is_stateful = True  # until it turns out not to be
        self._unproven: tuple[int, bytes] | None = None
        self._shortcut_number, self._shortcut_due = 0, 0.0

    def _generator_states(self) -> bytes:
        return nest.dumps({path: state_of(generator) for path, generator in self._generators.items()})

    def _read(self) -> Any:
        if self.place.end:
            raise StopIteration
        try:
            if not self._fetcher:
                self.open()
            batch = self._fetch()
        except BaseException as error:
            self._count(type(error).__name__)
            if isinstance(error, StopIteration):
                self.place = self.place._replace(end=self._generator_states())
            raise
        self._count(batch)
        return batch

    def _fetch(self) -> Any:
        token = active_loop.set(self._loop)
        try:
            return self._fetcher.fetch(self._keys)
        finally:
            active_loop.reset(token)

    def _count(self, outcome: Any) -> None:
        place = self.place
        number = place.number + 1
        checksum = extend(place.checksum, outcome, reads_devices=number.bit_count() == 1)
        first = checksum if number == 1 else place.first
        self.place = Place(place.epoch, number, checksum, first, *place[4:])  # `_replace` is slow

    def _skip(self, count: int) -> None:
        """Collating too, since that may draw random numbers."""
        for _ in range(count):
            if self.place.end:
                return
            with suppress(Exception):  # the checksum tells whether it was raised the first time too
                self._read()
            self.after_replayed()

    def _go_to_start(self, place: Place) -> None:
        self._close()
        self.restore_generators(place.start)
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
        number, checksum, generators, (of_dataset, of_iterator) = nest.loads(place.shortcut)
        self._go_to_start(place)
        try:
            if loads and of_dataset is not None:
                self._dataset.load_state_dict(of_dataset)
            self.open()
            if loads and of_iterator is not None:
                self._fetcher.dataset_iter.load_state_dict(of_iterator)
        except Exception:
            return False
        self.restore_generators(generators)
        self.place = Place(place.epoch, number, checksum)
        arrived = self._arrives_at(place)
        if any(kind.__module__ == "datasets.iterable_dataset" for kind in type(self._dataset).__mro__):
            self._dataset.load_state_dict({})  # or Hugging Face's stream starts every later epoch there
        return arrived

    def _shortcut_is_harmless(self, place: Place) -> bool:
        """Tried on a copy: the state must lead to the place, and the next `iter` must have forgotten it."""
        try:
            dataset = copy.deepcopy(self._dataset)  # not `collate_fn`, which may be a method of the model
        except Exception:
            return False
        twin = StreamReader(dataset, self._collate, self._batch_size, self._drop_last, persistent=False)
        twin.after_replayed = self.after_replayed
        return twin._jump(place) and not twin._jump(place, loads=False)

    def _keep_shortcut(self) -> None:
        """A source's state becomes the place's shortcut once enough batches follow it to prove it by."""
        number = self.place.number
        if self._unproven and number >= self._unproven[0] + self._proving_batches:
            self.place, self._unproven = self.place._replace(shortcut=self._unproven[1]), None
        if self._unproven or (perf_counter() < self._shortcut_due and number < 2 * self._shortcut_number):
            return
        began = perf_counter()
        if shortcut := self._shortcut():
            self._unproven, self._shortcut_number = (number, shortcut), number
            self._shortcut_due = began + (perf_counter() - began) / _SHORTCUT_TIME_SHARE
        else:
            self._is_stateful = False

    def _shortcut(self) -> bytes:
        """Empty if the source has no state that a nest can hold."""
        with suppress(Exception):
            if states := own_states(self._dataset, self._fetcher.dataset_iter):
                data = nest.dumps([self.place.number, self.place.checksum, self._generator_states(), states])
                return data if len(data) <= _MAX_SHORTCUT_BYTES else b""
        return b""
