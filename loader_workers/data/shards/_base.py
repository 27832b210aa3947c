"""What `Shards` and its stages share: a sequence of rows for each partition, and a small cursor in it."""

import copy
import os
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple, Protocol, Self

import msgpack
from torch.utils.data import IterableDataset, get_worker_info

from loader_workers import context, migrations
from loader_workers.compat import accelerate
from loader_workers.errors import StokerError
from loader_workers.plan.partitioned import ORDER
from loader_workers.plan.seeds import derive
from loader_workers.streams.loop import Loop, LoopSource, active_loop, launched_rank_and_count
from loader_workers.streams.source import Origin, active_terms


class Partition(NamedTuple):
    """Which rows to read, and in which order."""

    number: int
    of: int
    """How many partitions share the rows."""
    seed: int
    """The same for all partitions of an epoch, and another in each epoch."""
    order: int = ORDER
    evaluates: bool = False
    """Each row must come once, and the rows need not be well mixed."""
    share: float = 0.0
    """In a mix, the part of its rows that this source gives."""
    leftover: Any = None
    """In the pass that an amendment has cut: a `Leftover` for `Shards`, or a `Debt` for each mixed source."""


Mark = Any
"""Says which rows have been given: a `WindowMark` or a mix's dict, False for none of them and True for all.

None stands for a source that has not been read since it was opened at a cursor.
"""
UNTOLD = "untold"
"""The mark of a partition that reads another partition's rows, as only the first order has it do."""


class Rows(Protocol):
    """One partition's rows. It can go on after it has raised `BadRow`."""

    def __next__(self) -> Any: ...

    def cursor(self) -> Any:
        """The position after the last row given, as a few numbers in lists."""

    def mark(self, cut: int) -> Mark:
        """Call it after a row. `cut` is the tokens that `pack` has taken of that row, unless it has all."""

    def tokens_taken(self) -> int:
        """How many of the last row's tokens `pack` had taken before an amendment."""

    def drawn(self) -> list[int]:
        """For each source of a mix in turn: its rows since the last call, and the passes it has begun."""

    def where(self) -> str:
        """Names the last row given, for a `BadRow`. It may be slow."""

    def keep_origins(self) -> None:
        """Keep what `origin` needs, which ordinary reading does not. Call it before the first row."""

    def origin(self) -> Origin:
        """Of the last row given. It is quick, and the result holds after later rows and after `close`."""

    def close(self) -> None: ...


class Resumable(LoopSource, IterableDataset):
    """An `IterableDataset` that splits itself among workers, and saves its position."""

    _seed: int | None = None
    """If set, it takes the place of the DataLoader's seed."""
    _passes = 0
    """The iterators that it has begun since `set_epoch`, in the process and the loop of `_counted_in`."""
    _counted_in: tuple[int, Loop | None] = 0, None
    _spawned_by: tuple[int, int] | None = None
    """In a spawned process, which has no process group: its parent's rank, and the number of ranks."""
    _order = ORDER
    """That of the latest state that was loaded."""

    def __init__(self) -> None:
        self._reading: tuple[dict[str, Any], Rows, _Marker | None] | None = None
        self._loaded: Mapping[str, Any] | None = None

    def open(self, partition: Partition, cursor: Any = None) -> Rows:
        """The partition's rows, from its start or from a result of `Rows.cursor`."""
        raise NotImplementedError

    def fingerprint(self) -> str:
        """Changes with the rows or their order, but not when the files are moved."""
        raise NotImplementedError

    @property
    def num_shards(self) -> int:
        """The most partitions that are worth having."""
        raise NotImplementedError

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the passes from now on. Without it, each pass has another order."""
        super().set_epoch(epoch)
        self._passes = 0

    def state_dict(self) -> dict[str, Any]:
        """The position of the newest iterator."""
        if self._loaded or not self._reading:
            return dict(self._loaded or {})
        state, rows, marker = self._reading
        return (
            copy.deepcopy(state)
            | {"cursor": rows.cursor()}
            | ({"mark": msgpack.packb(marker.mark())} if marker else {})
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iterator go on from a saved position."""
        self._loaded = state

    def __iter__(self) -> Iterator[Any]:
        worker, loaded = get_worker_info(), self._loaded
        number, count = (worker.id, worker.num_workers) if worker else (0, 1)
        rank, ranks = self._rank_and_count()
        seed = self._begin_pass(_common_seed(worker))
        place = [number, count, derive(seed, "rank", rank) if ranks > 1 else seed]
        if loaded:
            place, self._passes = list(loaded["partition"]), loaded.get("passes", 0)
            self._order = migrations.shards_order(loaded)
            _require_same_share("worker", (place[0], place[1]), (number, count))
            _require_same_share("rank", tuple(loaded.get("rank", (0, 1))), (rank, ranks))
        loop, terms = active_loop.get(), active_terms.get()
        order = min(self._order, terms.order, 1 if loop and not loop.reshuffles else ORDER)
        state: dict[str, Any] = {"partition": place, "order": order}
        if self._passes:
            state["passes"] = self._passes
        if ranks > 1:
            state["rank"] = [rank, ranks]
        share = self._share(rank, ranks) if ranks > 1 else self
        leftover = self._read_leftover(terms.leftover) if terms.leftover else None
        partition = Partition(place[0], place[1], place[2], order, terms.evaluates, leftover=leftover)
        rows = share.open(partition, loaded["cursor"] if loaded else None)
        marker = _Marker(rows, place[2], loaded.get("mark") if loaded else None) if terms.marks else None
        self._loaded, self._reading = None, (state, rows, marker)
        return _Iterator(rows, marker)

    def _read_leftover(self, data: bytes) -> Any:
        raise NotImplementedError

    def _share(self, rank: int, ranks: int) -> Self:
        """A source of one rank's rows. No seed, epoch or number of workers changes which rows those are."""
        return self

    def _rank_and_count(self) -> tuple[int, int]:
        """Among the ranks that divide the rows."""
        if loop := active_loop.get():
            self._check_split(loop.ranks)
            return (loop.rank, loop.ranks) if self._split_by_rank else (0, 1)
        if not self._split_by_rank or _is_planned():
            return 0, 1
        return self._spawned_by or launched_rank_and_count()

    def _begin_pass(self, worker_seed: int | None) -> int:
        """Count a pass over the rows, and return its seed, which is the same in all workers."""
        loop = active_loop.get()
        if os.getpid() != self._counted_in[0] or loop is not self._counted_in[1]:
            self._counted_in, self._passes = (os.getpid(), loop), 0
        if self._seed is not None or (loop and loop.ignores_worker_seed):
            seed, worker_seed = self._seed or 0, None
        else:
            seed = worker_seed or 0
        passes, epoch = self._passes, self._epoch
        if loop:
            self._passes += loop.reshuffles
            if epoch is None:
                epoch = loop.epoch if worker_seed is None else loop.repeats
            return derive(seed, epoch, passes) if passes else derive(seed, epoch)
        # Under torch's loader a persistent worker counts on, since later calls of `set_epoch` miss its copy.
        self._passes += not _is_planned() and (epoch is None or get_worker_info() is not None)
        return derive(seed, (epoch or 0) + passes)

    def __getstate__(self) -> dict[str, Any]:
        spawned_by = launched_rank_and_count() if get_spawning_popen() else self._spawned_by
        return _SharedState(vars(self), _reading=None, _passes=0, _spawned_by=spawned_by)


class _SharedState(dict):
    """Copies of a source share everything but their position, since reading changes nothing else.

    The source has no `__deepcopy__` itself: a wrapper that forwards attributes would be copied as the source.
    """

    def __deepcopy__(self, memo: dict) -> Self:
        return self


def _common_seed(worker: Any) -> int | None:
    """The seed that a loader's workers share. None under Accelerate, whose ranks need one order of rows."""
    if not worker or (not active_loop.get() and accelerate.wraps_source(worker.dataset)):
        return None
    return worker.seed - worker.id


def _is_planned() -> bool:
    """Whether a job or a `BatchQueue` is reading. Its plan seeds each epoch, and deals rows to the ranks."""
    return context.active.get(None) is not None


def _require_same_share(reader: str, saved: tuple[int, ...], own: tuple[int, int]) -> None:
    if saved != own:
        raise StokerError(
            f"the saved position is that of {reader} {saved[0]} of {saved[1]}, "
            f"and this is {reader} {own[0]} of {own[1]}"
        )


class Marked(NamedTuple):
    """A `Report.mark`."""

    seed: int
    mark: Mark
    before: Any
    """The cursor before the batch."""

    @classmethod
    def load(cls, data: bytes) -> "Marked":
        return cls(*msgpack.unpackb(data))

    def state_before(self, number: int, of: int, order: int) -> dict[str, Any]:
        """The mark holds before the batch too, for the sources that the batch has not read."""
        state = {"partition": [number, of, self.seed], "order": order, "cursor": self.before}
        return state | {"mark": msgpack.packb(self.mark)}


class _Marker:
    def __init__(self, rows: Rows, seed: int, saved: bytes | None) -> None:
        """`saved` is the mark of the cursor at which the rows were opened."""
        self._rows, self._seed, self._saved = rows, seed, saved and msgpack.unpackb(saved)
        self._before = rows.cursor()

    def mark(self) -> Mark:
        return _filled(self._rows.mark(0), self._saved)

    def __call__(self) -> tuple[bytes, list[int]]:
        """Call it after each batch's last row."""
        marked, self._before = Marked(self._seed, self.mark(), self._before), self._rows.cursor()
        return msgpack.packb(marked), self._rows.drawn()


def _filled(mark: Mark, earlier: Mark) -> Mark:
    if mark is None or not (isinstance(mark, dict) and isinstance(earlier, dict)):
        return earlier if mark is None else mark
    return mark | {"sources": list(map(_filled, mark["sources"], earlier["sources"]))}


class _Iterator:
    survives_bad_rows = True

    def __init__(self, rows: Rows, marker: _Marker | None) -> None:
        self._next, self.close, self.marker = rows.__next__, rows.close, marker
        self._rows = rows

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self._next()

    def keep_origins(self) -> Callable[[], Origin]:
        """Returns the function that gives the last row's."""
        self._rows.keep_origins()
        return self._rows.origin

    def __del__(self) -> None:
        self.close()
