"""`DataLoader` takes torch's arguments, and can be copied and subclassed as torch's can."""

import copy
import inspect
import pickle
import random
import threading

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.datapipes.map import SequenceWrapper

from loader_workers import DataLoader
from tests.loader_workers.data_loader.differential import (
    MARKS,
    Examples,
    Stream,
    TorchLoader,
    error_of,
    on_both,
    outcomes,
    seeded,
    unchanged,
    warnings_of,
)

pytestmark = MARKS
TORCHS_PARAMETERS = inspect.signature(TorchLoader).parameters


def lengthen(worker):
    data.get_worker_info().dataset.read = lambda key: key + 100 * (worker + 1)


def uses():
    """Made anew for each loader, since generators have state."""
    return [
        {},
        {"dataset": ["a", "b", "c"], "batch_size": 2},
        {"batch_size": None},
        {"batch_size": 3, "drop_last": True},
        {"batch_size": 3, "shuffle": True, "generator": seeded()},
        {"batch_size": 2, "sampler": [5, 1, 1]},
        {"batch_sampler": [[1], [6, 2]], "collate_fn": sum},
        {"pin_memory": True, "pin_memory_device": "cuda"},
        {"num_workers": 2, "worker_init_fn": lengthen, "multiprocessing_context": "fork", "timeout": 60},
        {"num_workers": 1, "prefetch_factor": 3, "persistent_workers": True, "in_order": False},
    ]


def test_torchs_parameters_come_first_with_their_kinds_and_defaults():
    ours = list(inspect.signature(DataLoader).parameters.values())
    assert [(one.name, one.kind, one.default) for one in ours[: len(TORCHS_PARAMETERS)]] == [
        (one.name, one.kind, one.default) for one in TORCHS_PARAMETERS.values()
    ]
    assert {one.kind for one in ours[len(TORCHS_PARAMETERS) :]} == {inspect.Parameter.KEYWORD_ONLY}


def test_each_of_torchs_arguments_has_a_case():
    assert {name for arguments in uses() for name in arguments} == set(TORCHS_PARAMETERS)


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("number", range(len(uses())), ids=["+".join(one) or "defaults" for one in uses()])
def test_arguments_give_the_same_attributes_lengths_and_batches(number):
    def case(kind):
        loader = kind(**{"dataset": Examples(7), **uses()[number]})
        names = set(TORCHS_PARAMETERS) - {"shuffle", "generator", "dataset", "prefetch_factor"}
        attributes = {name: getattr(loader, name) for name in sorted(names)}
        for name in "sampler", "batch_sampler", "multiprocessing_context":
            attributes[name] = type(attributes[name])
        iterator = iter(loader)
        lengths = len(loader), len(iterator)
        return attributes, str(loader.prefetch_factor), lengths, iter(iterator) is iterator, list(iterator)

    on_both(case)


def test_it_is_a_generic_subclass_of_torchs():
    assert isinstance(DataLoader[int](Examples(1)), TorchLoader)


STREAM = Stream(lambda _: range(3))


@pytest.mark.parametrize(
    "arguments",
    [
        {"num_workers": -1},
        {"timeout": -1},
        {"batch_size": 0},
        {"batch_size": 1.5},
        {"batch_size": True},
        {"drop_last": 1},
        {"prefetch_factor": 2},
        {"prefetch_factor": -1, "num_workers": 1},
        {"persistent_workers": True},
        {"sampler": [0], "shuffle": True},
        {"batch_size": None, "drop_last": True},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"batch_sampler": [[0]], "shuffle": True},
        {"batch_sampler": [[0]], "sampler": [0]},
        {"batch_sampler": [[0]], "drop_last": True},
        {"multiprocessing_context": "fork"},
        {"multiprocessing_context": "clone", "num_workers": 1},
        {"multiprocessing_context": 3, "num_workers": 1},
        {"dataset": [], "shuffle": True},
        {"dataset": STREAM, "shuffle": True},
        {"dataset": STREAM, "sampler": [0]},
        {"dataset": STREAM, "batch_sampler": [[0]]},
        {"workers": 2},
    ],
    ids="+".join,
)
def test_the_constructor_refuses_what_torchs_refuses(arguments):
    on_both(lambda kind: error_of(lambda: kind(**{"dataset": Examples(3), **arguments})))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # torch's half-made iterator
@pytest.mark.parametrize(
    "arguments",
    [{"timeout": 1}, {"prefetch_factor": 0, "num_workers": 1}, {"generator": 3}, {"batch_sampler": 3}],
    ids="+".join,
)
def test_iter_refuses_what_torchs_refuses(arguments):
    on_both(lambda kind: error_of(kind(Examples(3), **arguments).__iter__)[0])


@pytest.mark.parametrize(
    "name", ["dataset", "batch_size", "sampler", "batch_sampler", "drop_last", "persistent_workers"]
)
def test_attributes_that_torch_fixes_cannot_be_set(name):
    on_both(lambda kind: error_of(lambda: setattr(kind(Examples(3)), name, None)))


def test_other_attributes_count_from_the_next_epoch():
    def case(kind):
        loader, epochs = kind(Examples(6), batch_size=2, shuffle=True, num_workers=1), []
        for name, value in ("collate_fn", sum), ("worker_init_fn", lengthen), ("num_workers", 0):
            setattr(loader, name, value)
            epochs.append(list(loader))
        loader.batch_sampler.batch_size, loader.batch_sampler.sampler = 3, [5, 4, 3, 2]
        return epochs, len(loader), list(loader)

    on_both(case)


@pytest.mark.parametrize("size", [0, 1, 6, 7])
@pytest.mark.parametrize(("batch_size", "drop_last"), [(None, False), (3, False), (3, True)])
def test_len_counts_batches(size, batch_size, drop_last):
    class Sized(Stream):
        def __len__(self):
            return size

    datasets = Examples(size), Sized(range)
    on_both(lambda kind: [len(kind(one, batch_size, drop_last=drop_last)) for one in datasets])


def test_len_fails_where_the_sampler_or_the_stream_has_none():
    on_both(lambda kind: error_of(lambda: len(kind(STREAM))))
    on_both(lambda kind: error_of(lambda: len(kind(Examples(3), sampler=iter([0])))))


@pytest.mark.parametrize("workers", [0, 2])
def test_an_empty_data_set_gives_no_batch(workers):
    def case(kind):
        short = kind(Examples(2), batch_size=3, drop_last=True, num_workers=workers)
        empty = kind([], num_workers=workers, persistent_workers=bool(workers))
        return list(short), list(empty), list(empty)

    assert on_both(case) == ([], [], [])


@pytest.mark.skipif(torch.accelerator.is_available(), reason="pinning works here")
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("dataset", [Examples(2), STREAM], ids=["map", "iterable"])
def test_pin_memory_warns_without_an_accelerator(dataset, workers):
    def case(kind):
        loader = kind(dataset, num_workers=workers, pin_memory=True, pin_memory_device="cuda")
        return warnings_of(lambda: list(loader), "pin_memory")

    assert on_both(case) == [UserWarning, UserWarning]


def test_more_workers_than_cores_warn():
    assert on_both(lambda kind: warnings_of(lambda: kind([0], num_workers=10_000), "will create"))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_copy_made_in_the_middle_of_an_epoch_gives_the_same_batches(duplicate, workers):
    def case(kind):
        loader = kind(Examples(8), batch_size=2, shuffle=True, generator=seeded(), num_workers=workers)
        iterator = iter(loader)
        first, other = next(iterator), duplicate(loader)
        return first, type(other) is kind, list(other), list(iterator)

    on_both(case)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_iterator_cannot_be_pickled(workers):
    on_both(lambda kind: error_of(lambda: pickle.dumps(iter(kind([0], num_workers=workers))))[0])


class Repeated:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


@pytest.mark.parametrize("workers", [0, 2])
def test_a_subclass_can_keep_one_iterator_for_all_epochs(workers):
    """As timm's `MultiEpochsDataLoader` and YOLO's `InfiniteDataLoader` do."""

    def case(kind):
        class Endless(kind):
            def __init__(self, *arguments, **options):
                super().__init__(*arguments, **options)
                object.__setattr__(self, "batch_sampler", Repeated(self.batch_sampler))
                self.iterator = super().__iter__()

            def __len__(self):
                return len(self.batch_sampler.sampler)

            def __iter__(self):
                return (next(self.iterator) for _ in range(len(self)))

        loader = Endless(Examples(7), batch_size=2, shuffle=True, num_workers=workers)
        return [(list(loader), torch.rand(())) for _ in range(3)]

    on_both(case)


def test_a_subclass_may_have_attributes_named_like_the_added_arguments():
    """Prefetching subclasses keep a CUDA stream in `stream`, and their device in `device`."""

    def case(kind):
        class Prefetching(kind):
            def __init__(self, dataset):
                self.keys = ["image"]
                super().__init__(dataset, num_workers=1)
                self.stream, self.device = object(), "cpu"

        loader = Prefetching(Examples(3))
        return outcomes(loader), loader.keys

    on_both(case)


def test_a_loader_of_pairs_makes_a_dict():
    """`dict` takes whatever has an attribute `keys` for a mapping."""
    on_both(lambda kind: dict(kind([("a", 1), ("b", 2)], batch_size=None)))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_set_may_hold_anything(workers):
    class Forwarding:
        def __getattr__(self, name):
            raise KeyError(name)

    def case(kind):
        dataset = Examples(3)
        dataset.held = [dataset, Forwarding(), random.SystemRandom(), random, np.random, threading.Lock()]
        dataset.lazy = (one for one in range(3))
        return list(kind(dataset, num_workers=workers)), list(dataset.lazy)

    on_both(case)


@pytest.mark.parametrize("workers", [0, 2])
def test_torchs_data_set_classes_give_the_same_batches(workers):
    def case(kind):
        pairs = data.TensorDataset(torch.arange(12.0).view(6, 2), torch.arange(6))
        first, second = data.random_split(pairs, [4, 2])
        datasets = pairs, second + first, data.StackDataset(pair=pairs, key=Examples(6))
        return [list(kind(one, batch_size=4, shuffle=True, num_workers=workers)) for one in datasets]

    on_both(case)


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_a_data_pipe_is_shuffled_and_sharded_as_by_torch(workers, persistent):
    def case(kind):
        pipe = IterableWrapper(range(10)).shuffle().sharding_filter()
        loader = kind(pipe, 2, shuffle=True, num_workers=workers, persistent_workers=persistent)
        return list(loader), list(loader), torch.rand(())

    assert sorted(torch.cat(on_both(case)[0]).tolist()) == list(range(10))


def test_a_map_data_pipe_runs_on_torchs_workers():
    def case(kind):
        pipe = SequenceWrapper(range(4)).map(unchanged)
        return [(batch, batch.is_shared()) for batch in kind(pipe, 2, shuffle=True, num_workers=1)]

    assert all(shared for _, shared in on_both(case))


@pytest.mark.parametrize(
    "dataset", [Examples(9), STREAM, IterableWrapper(range(9))], ids=["map", "iterable", "pipe"]
)
def test_programs_can_shut_the_workers_down_as_they_do_torchs(dataset):
    def case(kind):
        loader = kind(dataset, num_workers=1, persistent_workers=True)
        first = next(iter(loader))
        loader._iterator._shutdown_workers()
        loader._iterator = None
        return first, list(loader)

    on_both(case)


def test_the_profiler_shows_each_batch():
    def case(kind):
        with torch.autograd.profiler.profile() as profile:
            list(kind(Examples(3)))
        return sum(one.name.startswith("enumerate(DataLoader)#") for one in profile.function_events)

    assert on_both(case) == 4
