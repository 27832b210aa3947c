"""A generator that the data set holds repeats its draws in every worker. The loader says so, once."""

import random
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils import data

from loader_workers import DataLoader
from tests.loader_workers.data_loader.noisy import Noisy, WithOwnGenerator, seed_worker

SHARED = random.Random(0)


class Transformed(Noisy):
    def __init__(self, transform):
        super().__init__(8)
        self.transform = transform

    def __getitem__(self, i):
        return float(self.transform())


class ClassWide:
    R = np.random.RandomState(0)

    def __call__(self):
        return self.R.rand()


class Compose:
    def __init__(self, *transforms):
        self.transforms = list(transforms)

    def __call__(self):
        return sum(transform() for transform in self.transforms)


def warnings_of(dataset, **options):
    loader = DataLoader(dataset, 2, **{"num_workers": 2, **options})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            list(loader)
    return [str(one.message) for one in caught if one.category is UserWarning]


@pytest.mark.parametrize(
    ("dataset", "path"),
    [
        (WithOwnGenerator(8), "dataset.rng"),
        (data.Subset(data.ConcatDataset([WithOwnGenerator()]), range(8)), "dataset.dataset.datasets[0].rng"),
        (Transformed(Compose(float, ClassWide())), "dataset.transform.transforms[1].R"),
        (Transformed(partial(torch.rand, (), generator=torch.Generator())), "keywords['generator']"),
        (Transformed(lambda: SHARED.random()), "dataset.transform: SHARED"),
        (Transformed(np.random.default_rng().random), "dataset.transform"),
        (Transformed(random.Random().random), "dataset.transform"),
    ],
)
def test_it_warns_once_and_names_the_generator_and_the_cure(dataset, path):
    (warning,) = warnings_of(dataset, worker_init_fn=torch.manual_seed)
    assert f"{path} is a random generator" in warning and "worker_init_fn" in warning


def test_it_does_not_warn_where_no_draw_repeats():
    unused = Noisy(8)
    unused.split = SimpleNamespace(rng=np.random.default_rng(0))
    assert warnings_of(unused) == warnings_of(Transformed(np.random.rand)) == []
    assert warnings_of(WithOwnGenerator(8), num_workers=0) == []
    assert warnings_of(WithOwnGenerator(8), num_workers=1, persistent_workers=True) == []
    assert warnings_of(WithOwnGenerator(8), worker_init_fn=seed_worker) == []


@pytest.mark.parametrize("persistent", [False, True])
def test_worker_init_fn_is_the_cure(persistent):
    loader = DataLoader(
        WithOwnGenerator(), 4, num_workers=2, worker_init_fn=seed_worker, persistent_workers=persistent
    )
    assert len(torch.cat([*loader, *loader])[:, 1].unique()) == 80


def test_no_two_examples_share_draws_even_with_the_same_keys():
    loader = DataLoader(Noisy(), batch_sampler=[[0, 1]] * 10)
    assert len(torch.cat([*loader, *loader])[:, 1:].unique()) == 120


def test_a_prefetching_thread_with_no_workers_never_seeds_the_training_threads_generator():
    class Seeds(Noisy):
        def __getitem__(self, i):
            return str(torch.initial_seed())

    torch.manual_seed(7)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(list, DataLoader(Seeds(2), None)).result() == ["7", "7"]
