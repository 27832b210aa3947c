"""The private parts of `torch.utils.data` and `torch.distributed` that loaders use."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader
from torch.utils.data._utils import worker
from torch.utils.data._utils.collate import collate, default_collate_fn_map
from torch.utils.data._utils.pin_memory import pin_memory
from torch.utils.data._utils.worker import WorkerInfo
from torch.utils.data.dataloader import _BaseDataLoaderIter as DataLoaderIterator

__all__ = ["DataLoaderIterator", "WorkerInfo", "collate", "default_collate_fn_map", "pin_memory"]

is_profiling = torch.autograd._profiler_enabled


def set_worker_info(info: Any) -> Any:
    """Make `get_worker_info` return `info`. Returns what it gave before."""
    before, worker._worker_info = worker._worker_info, info
    return before


def numpy_seed(base_seed: int, number: int) -> Any:
    """The seed that torch gives `numpy.random` in a worker."""
    return worker._generate_state(base_seed, number)


def index_sampler(loader: DataLoader) -> Any:
    """The sampler that gives one batch's keys at a time."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def is_batched(loader: DataLoader) -> bool:
    """False under `batch_size=None`."""
    return loader.batch_sampler is not None


def reported_length(loader: DataLoader) -> int | None:
    """The length that an `IterableDataset` gave, if the program has called `len(loader)`."""
    return loader._IterableDataset_len_called


def is_data_pipe(dataset: Any) -> bool:
    """Whether a loader has wrapped a DataPipe. Only torch's own iterator shares its seeds and shards."""
    return type(dataset).__name__.endswith("DataPipeSerializationWrapper")


def reraise(kind: type[Exception], text: str, where: str) -> NoReturn:
    """Raise a worker's error as torch does, with its own type and its traceback's text."""
    wrapper = ExceptionWrapper((kind, Exception(), None), where)
    wrapper.exc_msg = text
    wrapper.reraise()
    raise AssertionError("unreachable")


@contextmanager
def hidden_process_group() -> Iterator[None]:
    """Within the block, `torch.distributed` seems not to be initialised."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        yield
        return
    world = torch.distributed.distributed_c10d._world
    group, world.default_pg = world.default_pg, None
    try:
        yield
    finally:
        world.default_pg = group
