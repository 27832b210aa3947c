"""What a `DataLoader` tells Stoker's own sources, such as `Shards`, about the loop that reads them.

A source cannot find this out. Its copy in a new worker has seen no earlier epoch, its copy in a persistent
worker misses calls of `set_epoch`, and a spawned worker has no process group.
"""

import os
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import msgpack
import torch.distributed as dist

from loader_workers.errors import StokerError
from loader_workers.randomness.generators import find


class Loop(NamedTuple):
    """The defaults give the order of a `DataLoader` whose state has the first version of `seeding`."""

    reshuffles: bool = False
    epoch: int = 0
    repeats: int = 0
    """The earlier epochs in which the workers had the same seeds."""
    ignores_worker_seed: bool = False
    rank: int = 0
    ranks: int = 1
    set_epochs: Mapping[str, int] = {}
    """What `set_epoch` was given in the user's process, by each source's path in the data set."""

    def earlier(self, epochs: int) -> "Loop":
        return self._replace(epoch=max(self.epoch - epochs, 0), repeats=max(self.repeats - epochs, 0))

    def dump(self) -> bytes:
        return msgpack.packb(self)

    @classmethod
    def load(cls, data: bytes) -> "Loop":
        return cls(*msgpack.unpackb(data)) if data else cls()


active_loop: ContextVar[Loop | None] = ContextVar("loop", default=None)
"""Set while the data set is read, so it reaches a source inside any wrapper. Each `iter` has a new object."""


class LoopSource:
    """A source that reads `active_loop`."""

    _epoch: int | None = None
    """What `set_epoch` was given."""
    _split_by_rank: bool | None = False
    """None if the user has not said."""

    def set_epoch(self, epoch: int) -> None:
        self._epoch = int(epoch)

    def _check_split(self, ranks: int) -> None:
        if ranks > 1 and self._split_by_rank is None:
            raise StokerError(
                f"this DataLoader would give each of the {ranks} ranks all the rows of Shards. Say "
                "Shards(..., split_by_rank=True) to give each rank a share, or split_by_rank=False if every "
                "rank should read them all. Shares may differ in their number of batches; "
                "loader_workers.BatchQueue shares the rows out and keeps the ranks even"
            )


def sources_in(dataset: Any) -> dict[str, LoopSource]:
    return find({"dataset": dataset}, lambda value: issubclass(type(value), LoopSource))


def rank_and_count() -> tuple[int, int]:
    """In the default process group."""
    return (dist.get_rank(), dist.get_world_size()) if _has_group() else (0, 1)


def launched_rank_and_count() -> tuple[int, int]:
    """As `rank_and_count`, but with no group it reads the variables that torchrun has set."""
    if _has_group() or not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        return rank_and_count()
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()
