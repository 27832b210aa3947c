"""`DataLoader` reads the keys that torch's would, and leaves every generator as torch's would."""

import enum
import itertools
import random
from collections import namedtuple
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils import data

from loader_workers import DataLoader
from tests.loader_workers.data_loader.differential import (
    MARKS,
    Examples,
    TorchLoader,
    describe,
    draw_globals,
    on_both,
    outcomes,
    seed_globals,
    seeded,
    unchanged,
)

pytestmark = MARKS


class Eager(data.Sampler):
    """Draws the whole order in `iter`, which torch calls twice when it starts workers."""

    def __init__(self, size):
        self.order = list(range(size))

    def __iter__(self):
        random.shuffle(self.order)
        return iter(np.random.permutation(self.order)[torch.randperm(len(self.order))].tolist())


class Lazy(data.Sampler):
    """Draws each key as it is asked for, so the loop's own draws come in between."""

    def __init__(self, size, generator=None):
        self.size, self.generator = size, generator

    def __iter__(self):
        for _ in range(self.size):
            yield int(1000 * (sum(draw_globals()) + torch.rand((), generator=self.generator)))


class Counting(data.Sampler):
    """Its order follows from how often it was iterated."""

    def __init__(self, size):
        self.size, self.calls = size, 0

    def __iter__(self):
        self.calls += 1
        return iter(range(self.calls, self.calls + self.size))


SAMPLERS = {
    "sequential": lambda size, _: data.SequentialSampler(range(size)),
    "random": lambda size, own: data.RandomSampler(range(size), generator=own),
    "replacement": lambda size, own: data.RandomSampler(range(5), True, size, own),
    "several-passes": lambda size, own: data.RandomSampler(range(5), False, size, own),
    "part-of-a-pass": lambda size, own: data.RandomSampler(range(2 * size), False, size, own),
    "default-generator": lambda size, _: data.RandomSampler(range(size), generator=torch.default_generator),
    "subset": lambda size, own: data.SubsetRandomSampler(range(3, 3 + size), own),
    "weighted": lambda size, own: data.WeightedRandomSampler([1, 2, 3, 0], size, generator=own),
    "distributed": lambda size, _: data.DistributedSampler(range(2 * size - 1), 2, 1, seed=4),
    "list": lambda size, _: list(range(size, 0, -1)),
    "array": lambda size, _: np.arange(size),
    "tensor": lambda size, _: torch.arange(size),
    "used-up": lambda size, _: (random.randrange(9) for _ in range(size + 3)),
    "eager": lambda size, _: Eager(size),
    "lazy": Lazy,
    "counting": lambda size, _: Counting(size),
}


def train(loader, stops, own):
    """One epoch for each stop, with draws after `iter`, after each batch and after the loop."""
    seen = []
    for epoch, stop in enumerate(stops):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        iterator = iter(loader)
        seen.append(draw_globals())
        for batch in itertools.islice(iterator, stop):
            seen += [batch, draw_globals(), torch.rand((), generator=own)]
        del iterator
        seen += [draw_globals(), torch.rand((), generator=own)]
    return seen


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", SAMPLERS)
def test_each_sampler_gives_torchs_order(name, workers):
    def case(kind):
        own = seeded()
        sampler = SAMPLERS[name](13, own)
        loader = kind(Examples(13), 2, sampler=sampler, num_workers=workers, persistent_workers=bool(workers))
        return train(loader, [None, 2, None], own)

    on_both(case)


@settings(max_examples=10)
@given(
    name=st.sampled_from(["shuffle", *SAMPLERS]),
    size=st.sampled_from([1, 7, 40, 400]),
    batching=st.sampled_from([(None, False), (1, False), (3, False), (3, True)]),
    workers=st.sampled_from([(0, False, None), *itertools.product([1, 3], [False, True], [None, 1])]),
    has_generator=st.booleans(),
    stops=st.lists(st.none() | st.integers(-8, 3), min_size=2, max_size=2),
)
@example("shuffle", 400, (1, False), (1, True, None), True, [-3, -2])
@example("shuffle", 400, (3, True), (3, False, None), True, [-7, -6])
@example("shuffle", 7, (3, False), (0, False, None), False, [1, None])
def test_generators_are_left_as_torch_leaves_them(name, size, batching, workers, has_generator, stops):
    """A negative stop counts from the epoch's end, where `RandomSampler` draws once more."""
    (batch_size, drop_last), (count, persistent, prefetch) = batching, workers
    batches = size // (batch_size or 1)
    stops = [stop if stop is None or stop >= 0 else max(0, batches + stop) for stop in stops]

    def case(kind):
        own = seeded() if has_generator else None
        order = {"shuffle": True} if name == "shuffle" else {"sampler": SAMPLERS[name](size, own)}
        options = {"num_workers": count, "persistent_workers": persistent, "prefetch_factor": prefetch}
        # Lists, because torch's workers take a millisecond to send a tensor.
        options["collate_fn"] = lambda keys: np.asarray(keys).tolist()
        loader = kind(Examples(size), batch_size, drop_last=drop_last, generator=own, **order, **options)
        return train(loader, stops, own)

    on_both(case)


@pytest.mark.parametrize(("workers", "prefetch"), [(0, None), (1, None), (3, None), (2, 5)])
def test_an_endless_sampler_sees_the_loops_changes_as_late_as_under_torch(workers, prefetch):
    class Curriculum:
        level = 0

        def __iter__(self):
            while True:
                yield [self.level]

    def case(kind):
        sampler, seen = Curriculum(), []
        loader = kind(Examples(0), batch_sampler=sampler, num_workers=workers, prefetch_factor=prefetch)
        for batch in itertools.islice(loader, 40):
            seen.append(batch.item())
            sampler.level += 1
        return seen

    assert on_both(case)[-1] == 39 - workers * (prefetch or 2)


def test_a_list_of_keys_that_the_loop_changes_is_read_as_late_as_under_torch():
    def case(kind):
        keys, seen = list(range(300)), []
        for step, key in enumerate(kind(Examples(0), None, sampler=keys, num_workers=1)):
            seen.append(key)
            keys[(step + 5) % 300] = -key
        return seen

    on_both(case)


ATTRIBUTES = {
    "sparse": lambda: torch.eye(2).to_sparse(),
    "meta": lambda: torch.empty(2, device="meta"),
    "graph": lambda: torch.ones(2, requires_grad=True) * 2,
    "nan": lambda: [float("nan"), np.array([np.nan])],
    "objects": lambda: np.array([np.arange(2), np.arange(3)], object),
    "mixed": lambda: {"a": [1], "b": np.arange(3), "c": object()},
    "cyclic": lambda: (lambda items: items.append(items) or items)([]),
    "system-random": random.SystemRandom,
    "generators": lambda: np.random.Generator(np.random.Philox(1)),
}


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_a_sampler_may_hold_anything(name):
    def case(kind):
        sampler = Counting(3)
        sampler.held = ATTRIBUTES[name]()
        loader = kind(Examples(0), sampler=sampler)
        return list(loader), list(loader)

    on_both(case)


Place = namedtuple("Place", "file row")


class Split(enum.IntEnum):
    TRAIN = 1


@dataclass
class Crop:
    image: int
    box: np.ndarray


class Opaque:
    def __init__(self, name):
        self.name = name


KEYS = [
    *(0, -1, 2**63 - 1, 2**63, 2**64, -(2**70), True, 1.5, None, Split.TRAIN),
    *("", "naïve\udc80", b"\0", Path("a/b"), (1, "x"), Place("f", 2), [], [1, 2], [[1], [2]], {"row": 1}),
    *(np.int64(3), np.uint8(3), np.arange(3), torch.tensor(3), torch.arange(1000)[5:7], torch.ones(2) > 0),
    *(slice(1, None, 2), (..., slice(3)), range(4), frozenset([1]), Crop(1, np.ones(4)), Opaque("x")),
]


@pytest.mark.parametrize("workers", [0, 1])
def test_any_key_reaches_the_data_set_as_it_is(workers):
    def case(kind):
        options = {"collate_fn": unchanged, "num_workers": workers}
        alone = kind(Examples(0), None, sampler=KEYS, **options)
        in_pairs = kind(Examples(0), batch_sampler=[[0, key] for key in KEYS], **options)
        return list(alone), list(in_pairs)

    assert describe(on_both(case)[0]) == describe(KEYS)


@pytest.mark.parametrize("workers", [0, 1])
def test_getitems_is_given_the_batch_samplers_own_container(workers):
    class Whole(Examples):
        def __getitems__(self, keys):
            return {"keys": keys}

    batches = [[1, 2], [], (1, 2), range(2), np.arange(2), torch.arange(2), [np.int32(1)], {3}, "ab", 7]
    got = on_both(
        lambda kind: list(kind(Whole(0), batch_sampler=batches, collate_fn=unchanged, num_workers=workers))
    )
    assert describe([batch["keys"] for batch in got]) == describe(batches)


@pytest.mark.parametrize("workers", [0, 1])
def test_getitems_is_left_out_if_it_is_none_or_there_are_no_batches(workers):
    class Disabled(Examples):
        __getitems__ = None

    class Unwanted(Examples):
        def __getitems__(self, keys):
            raise AssertionError

    on_both(lambda kind: list(kind(Disabled(3), 2, num_workers=workers)))
    on_both(lambda kind: list(kind(Unwanted(3), None, num_workers=workers)))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_tensor_data_set_takes_and_refuses_torchs_keys(workers):
    dataset = data.TensorDataset(torch.arange(8.0).view(4, 2), torch.arange(4))
    batches = [[3, 3, 0], [-1, 0], [4], [], [-5], [True, False], [[0, 1], [2, 3]], torch.arange(2), [1]]
    on_both(lambda kind: outcomes(kind(dataset, batch_sampler=batches, num_workers=workers)))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("failing_at", [0, 2, 7])
def test_a_samplers_error_comes_when_it_does_under_torch(workers, failing_at):
    def keys():
        yield from range(failing_at)
        raise LookupError

    def case(kind):
        try:
            return outcomes(kind(Examples(0), sampler=keys(), num_workers=workers))
        except LookupError:
            return "in iter"

    on_both(case)


def test_draws_in_examples_follow_from_the_seed_and_not_from_the_workers():
    """This differs from torch's, whose draws follow from the worker."""

    def epochs(kind, seed=0, **options):
        seed_globals(seed)
        dataset = Examples(6, lambda _: draw_globals())
        loader = kind(dataset, 2, collate_fn=lambda rows: [*rows, draw_globals()], **options)
        return np.array([list(loader), list(loader)])

    alone = epochs(DataLoader)
    assert len(np.unique(alone)) == alone.size
    assert (alone == epochs(DataLoader, num_workers=3, worker_init_fn=unchanged)).all()
    assert (alone != epochs(DataLoader, seed=1)).all()
    assert len(np.unique(epochs(DataLoader, num_workers=1, persistent_workers=True))) == alone.size
    assert (epochs(TorchLoader) != epochs(TorchLoader, num_workers=1, multiprocessing_context="fork")).any()


def test_draws_in_examples_leave_the_loops_generators_alone():
    """This differs from torch's with no workers."""

    def after_epoch(read):
        seed_globals()
        outcomes(DataLoader(Examples(3, read)))
        return draw_globals()

    assert after_epoch(lambda key: draw_globals()[key * 2]) == after_epoch(unchanged)


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_a_data_sets_own_generator_draws_as_under_torch(workers, persistent):
    class Noisy(Examples):
        def __getitem__(self, key):
            return self.rng.random()

    def seed_worker(_):
        info = data.get_worker_info()
        info.dataset.rng = np.random.default_rng(info.seed)

    def case(kind):
        dataset = Noisy(30)
        dataset.rng = np.random.default_rng(0)
        loader = kind(
            dataset, 2, num_workers=workers, persistent_workers=persistent, worker_init_fn=seed_worker
        )
        return train(loader, [None, 3, 0, None], None)

    on_both(case)
