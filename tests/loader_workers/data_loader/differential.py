"""Runs a case on torch's `DataLoader` and on Stoker's, and the data sets that several test files use."""

import enum
import multiprocessing
import os
import random
import traceback
import warnings
from collections import deque
from collections.abc import Mapping
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.utils import data

from loader_workers import DataLoader

TorchLoader = data.DataLoader
FORK = multiprocessing.get_context("fork")
PATIENCE_SECONDS = 10
"""For waits that end at once unless the loader is at fault."""
MARKS = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.filterwarnings("ignore:This process .* is multi-threaded"),
]


def on_both(case):
    """Call `case` with each class, from the same seeds. Both must give the same; it returns Stoker's."""
    with forking():
        seed_globals()
        theirs = describe(case(TorchLoader))
        seed_globals()
        ours = case(DataLoader)
    assert describe(ours) == theirs
    return ours


@contextmanager
def forking():
    """From Python 3.14 torch's workers would not be forked, and could not run a test's local functions."""
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("fork", force=True)
    try:
        yield
    finally:
        multiprocessing.set_start_method(before, force=True)


def seed_globals(seed=0):
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def draw_globals():
    return [random.random(), np.random.rand(), torch.rand(()).item()]


def seeded(seed=1):
    return torch.Generator().manual_seed(seed)


def unchanged(batch):
    return batch


def outcomes(loader, limit=100):
    """The batches of one loop that goes on after errors, with each error's class in its batch's place."""
    iterator, found = iter(loader), []
    while len(found) < limit:
        try:
            found.append(next(iterator))
        except StopIteration:
            break
        except Exception as error:
            found.append(type(error))
            _release_frames(error)
    return found


def error_of(action):
    try:
        action()
    except Exception as error:
        _release_frames(error)
        return type(error), str(error)
    pytest.fail("it raised nothing")


def _release_frames(error):
    """They hold torch's iterator in a cycle, and collecting that takes 5 s for each worker."""
    traceback.clear_frames(error.__traceback__)
    error.__traceback__ = None


def warnings_of(action, containing):
    """The category of each warning that has these words."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [one.category for one in caught if containing in str(one.message)]


def describe(value):
    """Plain data that is equal only for values of the same classes, types, shapes and contents."""
    kind = type(value)
    if isinstance(value, torch.Tensor):
        return kind, value.dtype, value.layout, value.device, value.requires_grad, _contents(value.detach())
    if isinstance(value, np.ndarray):
        return kind, value.dtype, value.shape, repr(value.tolist())
    if isinstance(value, Mapping):
        return kind, [(key, describe(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | deque):
        return kind, [describe(item) for item in value]
    if isinstance(value, enum.Enum):
        return kind, value.name
    if kind.__eq__ is object.__eq__ or hasattr(value, "__dataclass_fields__"):
        return (kind, describe(vars(value))) if kind is not type and hasattr(value, "__dict__") else value
    return kind, value


def _contents(tensor):
    if tensor.is_nested:
        return [describe(part) for part in tensor.unbind()]
    if tensor.is_meta:
        return tensor.shape
    if tensor.is_quantized:
        return tensor.qscheme(), _contents(tensor.dequantize())
    if tensor.layout != torch.strided:
        return tensor.layout == torch.sparse_coo and tensor.is_coalesced(), _contents(tensor.to_dense())
    plain = tensor.as_subclass(torch.Tensor).resolve_conj().resolve_neg()
    flat = plain.clone(memory_format=torch.contiguous_format).view(-1)
    return tensor.shape, flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""


class Examples(data.Dataset):
    """Example `key` is `read(key)`."""

    def __init__(self, length, read=unchanged):
        self.length, self.read = length, read

    def __len__(self):
        return self.length

    def __getitem__(self, key):
        return self.read(key)


class Stream(data.IterableDataset):
    """Each worker reads `read(its id)`."""

    def __init__(self, read):
        self.read = read

    def __iter__(self):
        return iter(self.read(worker_id()))


def worker_id():
    info = data.get_worker_info()
    return info.id if info else 0


class Sharing(data.Dataset):
    """Holds one of each thing that processes can share. A new interpreter can import it."""

    forked_from_the_test = False

    def __init__(self, context):
        self.tensor = torch.zeros(4).share_memory_()
        self.reads, self.lock, self.queue = context.Value("i", 0, lock=False), context.Lock(), context.Queue()
        self.offset = context.Value("i", 0)

    def __len__(self):
        return 4

    def __getitem__(self, key):
        with self.lock:
            self.reads.value += 1
        self.tensor[key] += 1
        self.queue.put(key)
        info = data.get_worker_info()
        return torch.tensor([key + self.offset.value, info.id, info.seed, self.started, info.dataset is self])

    def __setstate__(self, state):
        vars(self).update(state, unpickled_in=os.getpid())


def start_sharing(worker):
    dataset = data.get_worker_info().dataset
    dataset.started = worker + 10
    if hasattr(dataset, "unpickled_in"):
        assert dataset.unpickled_in == os.getpid() and not Sharing.forked_from_the_test
