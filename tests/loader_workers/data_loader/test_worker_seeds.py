"""A seed that `worker_init_fn` gives the global generators counts, as it does under torch."""

import json
import random
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils import data

from loader_workers import DataLoader
from tests.loader_workers.data_loader.differential import MARKS
from tests.loader_workers.data_loader.noisy import Noisy, rows, seed_globals, seeded
from tests.loader_workers.streams.streams import Deaths

pytestmark = [pytest.mark.filterwarnings("error:DataLoader. "), *MARKS]


def as_torch_documents(_):
    seed = torch.initial_seed() % 2**32
    np.random.seed(seed)
    random.seed(seed)


def only_numpy(_):
    """As timm does with `worker_seeding="part"`."""
    np.random.seed(data.get_worker_info().seed % (2**32 - 1))


class Dying(Noisy):
    def __init__(self, deaths):
        super().__init__(24)
        self.deaths = deaths

    def __getitem__(self, i):
        example = super().__getitem__(i)
        self.deaths()
        return example


def make(init, kind=DataLoader, deaths=lambda: None, **options):
    options |= {"num_workers": 2, "multiprocessing_context": "fork", "generator": seeded()}
    return kind(Dying(deaths), 2, True, worker_init_fn=init, **options)


@pytest.mark.parametrize(
    ("init", "persistent"), [(as_torch_documents, False), (only_numpy, True), (seed_globals, False)]
)
def test_the_draws_are_torchs_through_a_death_and_a_resume(init, persistent):
    oracle, deaths = make(init, data.DataLoader, persistent_workers=persistent), Deaths(8)
    expected = [rows(oracle) for _ in range(3)]
    first, second = (make(init, deaths=deaths, persistent_workers=persistent) for _ in range(2))
    assert [rows(first), rows(islice(first, 3))] == [expected[0], expected[1][:3]] and deaths.all_happened()
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert [rows(second), rows(second)] == [expected[1][3:], expected[2]]


def test_a_state_from_before_such_seeds_counted_keeps_its_draws():
    unseeded, loader = make(None), make(seed_globals)
    batches = iter(unseeded)
    next(batches)
    state = unseeded.state_dict()
    del state["seeding"]
    loader.load_state_dict(state)
    assert [rows(loader), rows(loader)] == [rows(batches), rows(unseeded)]
    assert loader.state_dict()["seeding"] == 1
