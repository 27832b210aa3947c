"""What `Shards` and its stages share: a sequence of rows for each partition, and a small cursor in it."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol, Self

from torch.utils.data import IterableDataset, get_worker_info

from loader_workers.errors import StokerError
from loader_workers.plan.seeds import derive
from loader_workers.sources.source import Origin


class Partition(NamedTuple):
    """Which rows to read, and in which order."""

    number: int
    of: int
    """How many partitions share the rows."""
    seed: int
    """The same for all partitions of an epoch, and another in each epoch."""


class Rows(Protocol):
    """One partition's rows. It can go on after it has raised `BadRow`."""

    def __next__(self) -> Any: ...

    def cursor(self) -> Any:
        """The position after the last row given, as a few numbers in lists."""

    def where(self) -> str:
        """Names the last row given, for a `BadRow`. It may be slow."""

    def keep_origins(self) -> None:
        """Keep what `origin` needs, which ordinary reading does not. Call it before the first row."""

    def origin(self) -> Origin:
        """Of the last row given. It is quick, and the result holds after later rows and after `close`."""

    def close(self) -> None: ...


class Resumable(IterableDataset):
    """An `IterableDataset` that splits itself among workers, and saves its position."""

    _seed: int | None = None
    """If set, it takes the place of the DataLoader's seed."""

    def __init__(self) -> None:
        self._epoch = 0
        self._reading: tuple[Partition, Rows] | None = None
        self._loaded: Mapping[str, Any] | None = None

    def open(self, partition: Partition, cursor: Any = None) -> Rows:
        """The partition's rows, from its start or from a result of `Rows.cursor`."""
        raise NotImplementedError

    def fingerprint(self) -> str:
        """Changes with the rows or their order, but not when the files are moved."""
        raise NotImplementedError

    @property
    def num_shards(self) -> int:
        """The most partitions that can all have rows."""
        raise NotImplementedError

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def state_dict(self) -> dict[str, Any]:
        """The position of the newest iterator."""
        if self._loaded or not self._reading:
            return dict(self._loaded or {})
        partition, rows = self._reading
        return {"partition": list(partition), "cursor": rows.cursor()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iterator go on from a saved position."""
        self._loaded = state

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        number, count, seed = (
            (worker.id, worker.num_workers, worker.seed - worker.id) if worker else (0, 1, 0)
        )
        seed = seed if self._seed is None else self._seed
        partition, cursor = Partition(number, count, derive(seed, self._epoch)), None
        if self._loaded:
            partition, cursor = Partition(*self._loaded["partition"]), self._loaded["cursor"]
            if partition[:2] != (number, count):
                raise StokerError(
                    f"the saved position is that of worker {partition.number} of {partition.of}, "
                    f"and this is worker {number} of {count}"
                )
        self._loaded, self._reading = None, (partition, self.open(partition, cursor))
        return _Iterator(self._reading[1])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reading": None}

    def __deepcopy__(self, memo: dict) -> Self:
        """Copies share everything but their position, since reading changes nothing else."""
        return copy.copy(self)


class _Iterator:
    survives_bad_rows = True

    def __init__(self, rows: Rows) -> None:
        self._next, self.close = rows.__next__, rows.close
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
