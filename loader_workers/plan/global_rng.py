"""Seeding the global random generators that data sets and models draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_everything(seed: int) -> None:
    """Seed `random`, `numpy.random` and torch's CPU generator."""
    random.seed(seed)
    np.random.seed((seed ^ seed >> 32) & 0xFFFFFFFF)
    torch.default_generator.manual_seed(seed)  # `torch.manual_seed` takes 70 times as long


@contextmanager
def undisturbed() -> Iterator[None]:
    """Afterwards those three go on as if nothing had seeded them or drawn from them."""
    python, numpy, tensors = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(tensors)
