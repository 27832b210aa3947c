"""What an `IterableDataset` tells of itself, and the world that it sees while it is read."""

import copy
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import numpy as np
from torch.distributed import is_available as has_distributed
from torch.utils.data import IterableDataset
from torch.utils.data._utils import worker as torch_worker

from loader_workers.errors import StokerError
from loader_workers.plan.generators import GLOBALS
from loader_workers.sources.libraries import webdataset_stages

if has_distributed():
    from torch.distributed.distributed_c10d import _world

Origin = Callable[[], dict[str, Any]] | list["Origin"]
"""A function that finds a row's file and its place there, which may be slow. A packed row has a list."""

evaluating = ContextVar("evaluating", default=False)
"""Whether the rows that are being read are for an evaluation, in which each must come once."""

_ALONE = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
# `deepcopy` would read a whole memory-mapped file into memory, and refuses the others.
_SHARED = (np.memmap, ModuleType, type(threading.Lock()), type(threading.RLock()))


def is_iterable(dataset: Any) -> bool:
    """Whether a data set is read from start to end, and not by index."""
    if isinstance(dataset, IterableDataset):
        return True
    return hasattr(dataset, "__iter__") and not hasattr(dataset, "__getitem__")


def own_states(source: Any, iterator: Any) -> tuple[Any, Any] | None:
    """The `state_dict` of the source and of its iterator, each None if it has none. None if neither has."""
    holders: tuple[Any, Any] = source, None if iterator is source else iterator
    of_source, of_iterator = (
        one.state_dict() if hasattr(one, "state_dict") and hasattr(one, "load_state_dict") else None
        for one in holders
    )
    return None if of_source is None and of_iterator is None else (of_source, of_iterator)


def set_epoch(source: Any, epoch: int) -> None:
    """On a fresh copy. WebDataset's stages count their own passes, and would shuffle alike each time."""
    if hasattr(source, "set_epoch"):
        source.set_epoch(epoch)
    for stage in webdataset_stages(source):
        if type(getattr(stage, "epoch", None)) is int:
            stage.epoch += epoch


def skip_exit_delays() -> None:
    """For a process that ends by being killed.

    Hugging Face's streams sleep 5 s as they close, lest PyArrow's threads outlive the interpreter. A loader
    would pay that for each of its partitions in turn.
    """
    if config := sys.modules.get("datasets.config"):
        config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # type: ignore[attr-defined]


def has_other_ranks() -> bool:
    """Whether there is anything for `seen_as` to hide."""
    return os.environ.get("WORLD_SIZE", "1") != "1" or (has_distributed() and _world.default_pg is not None)


def own_copy(name: str, source: Any, factory: Callable[[], Any]) -> Any:
    """A copy that shares no state with other partitions, as a forked worker's does not."""
    rules = copy._deepcopy_dispatch  # type: ignore[attr-defined]
    added = {kind: lambda one, _: one for kind in _SHARED if kind not in rules}
    rules.update(added)
    try:
        # A source that holds `random.shuffle` must still draw from the generator that is seeded for it.
        return copy.deepcopy(source, {id(one): one for one in GLOBALS.values()})
    except Exception as error:
        with seen_as(None):
            fresh = factory()
        if fresh is not source:
            return fresh
        raise StokerError(
            f"each partition needs its own copy of the {name} data set, and this {type(source).__name__} "
            f"cannot be copied ({error}); open its files, memory maps and generators in `__iter__`"
        ) from None
    finally:
        for kind in added:
            del rules[kind]


class WatchedWorker:
    """A `WorkerInfo` that notes whether its `id` was read. No source can split itself without it."""

    def __init__(self, info: Any) -> None:
        self.id_was_read, self._info = False, info

    def __getattr__(self, name: str) -> Any:
        self.id_was_read |= name == "id"
        return getattr(self._info, name)


def worker_info(number: int, count: int, base_seed: int, source: Any) -> Any:
    return torch_worker.WorkerInfo(id=number, num_workers=count, seed=base_seed + number, dataset=source)


@contextmanager
def seen_as(worker: Any) -> Iterator[None]:
    """`get_worker_info` gives `worker`, and there is no other rank to leave rows to."""
    variables = {name: value for name in _ALONE if (value := os.environ.get(name))}
    group = _world.default_pg if has_distributed() else None
    outer, torch_worker._worker_info = torch_worker._worker_info, worker
    for name in variables:
        os.environ[name] = _ALONE[name]
    if group is not None:
        _world.default_pg = None
    try:
        yield
    finally:
        torch_worker._worker_info = outer
        os.environ.update(variables)
        if group is not None:
            _world.default_pg = group
