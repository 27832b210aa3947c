"""What an `IterableDataset` tells of itself, and the world that it sees while it is read."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist
from torch.utils.data import IterableDataset

from loader_workers.compat import datasets, webdataset
from loader_workers.compat.cpython import deepcopy_sharing
from loader_workers.compat.torch_data import hidden_process_group, set_worker_info
from loader_workers.errors import StokerError
from loader_workers.plan.partitioned import ORDER
from loader_workers.randomness.generators import GLOBALS

Origin = Callable[[], dict[str, Any]] | list["Origin"]
"""A function that finds a row's file and its place there, which may be slow. A packed row has a list."""


class Terms(NamedTuple):
    """What a plan tells Stoker's own sources, such as `Shards`, about the partition that it opens."""

    order: int = ORDER
    evaluates: bool = False
    """Each row must come once."""
    marks: bool = False
    """The source must say, after each batch, which rows it has given. An amendment goes on from there."""
    leftover: bytes = b""
    """What an amendment has left of the epoch."""


active_terms = ContextVar("terms", default=Terms())  # noqa: B039
"""Set while a partition is read, so it reaches a source inside any wrapper."""

_ALONE = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
# `deepcopy` would read a whole memory-mapped file into memory, and refuses the others.
_SHARED = (np.memmap, ModuleType, type(threading.Lock()), type(threading.RLock()))


def is_iterable(dataset: Any) -> bool:
    """Whether a data set is read from start to end, and not by index."""
    if isinstance(dataset, IterableDataset):
        return True
    return hasattr(dataset, "__iter__") and not hasattr(dataset, "__getitem__")


def library_of(kind: type) -> str:
    """The package whose `__iter__` a class has, if it is Stoker, WebDataset or Hugging Face's `datasets`."""
    package = (getattr(getattr(kind, "__iter__", None), "__module__", None) or "").partition(".")[0]
    return package if package in ("loader_workers", "webdataset", "datasets") else ""


def shards_of(source: Any) -> int:
    """The most workers that the source can split itself among, or 0 if it does not tell."""
    if webdataset.stages_of(source):
        return webdataset.shard_count(source)
    shards = getattr(source, "num_shards", None)  # Hugging Face's name
    return shards if type(shards) is int and shards > 0 else 0


def why_not_parallel(source: Any) -> str:
    """Why several workers might not give the rows that one does, whatever shards the source declares."""
    library = library_of(type(source))
    if library == "webdataset" and webdataset.stages_of(source):
        return webdataset.why_not_parallel(source)
    if library == "datasets":
        return datasets.why_not_parallel(source)
    if not library and any(map(library_of, type(source).__mro__)):
        return "its shards are those of the class that it extends"
    if not library and any(isinstance(one, IterableDataset) and shards_of(one) for one in _held_by(source)):
        return "its shards are those of a stream that it wraps"
    return ""


def has_other_ranks() -> bool:
    """Whether there is anything for `seen_as` to hide."""
    return os.environ.get("WORLD_SIZE", "1") != "1" or (dist.is_available() and dist.is_initialized())


def own_copy(name: str, source: Any, factory: Callable[[], Any]) -> Any:
    """A copy that shares no state with other partitions, as a forked worker's copy shares none."""
    try:
        # A source that holds `random.shuffle` must still draw from the generator that is seeded for it.
        return deepcopy_sharing(source, _SHARED, GLOBALS.values())
    except Exception as error:
        with seen_as(None):
            fresh = factory()
        if fresh is not source:
            return fresh
        raise StokerError(
            f"each partition needs its own copy of the {name} data set, and this {type(source).__name__} "
            f"cannot be copied ({error}); open its files, memory maps and generators in `__iter__`"
        ) from None


@contextmanager
def seen_as(worker: Any) -> Iterator[None]:
    """Within the block, `get_worker_info` gives `worker`, and there is no other rank to leave rows to."""
    variables = {name: value for name in _ALONE if (value := os.environ.get(name))}
    outer = set_worker_info(worker)
    for name in variables:
        os.environ[name] = _ALONE[name]
    try:
        with hidden_process_group():
            yield
    finally:
        set_worker_info(outer)
        os.environ.update(variables)


def _held_by(source: Any) -> Iterator[Any]:
    """The source's attributes. A list or a dict stands for its first item."""
    for value in getattr(source, "__dict__", {}).values():
        items = (
            value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
        )
        yield next(iter(items), value)
