"""Seeding the global random generators that data sets and models draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from loader_workers.compat import numpy_random

States = tuple[Any, Any, torch.Tensor]


def seed_everything(seed: int) -> None:
    """Seed `random`, `numpy.random` and torch's CPU generator."""
    random.seed(seed)
    np.random.seed((seed ^ seed >> 32) & 0xFFFFFFFF)
    torch.default_generator.manual_seed(seed)  # `torch.manual_seed` takes 70 times as long


def save_states() -> States:
    """The states of the three generators that `seed_everything` seeds."""
    return random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()


def restore_states(states: States) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])


@contextmanager
def undisturbed() -> Iterator[None]:
    """After the block, the global generators go on as if nothing had seeded them or drawn from them."""
    states = save_states()
    try:
        yield
    finally:
        restore_states(states)


class Watch:
    """Tells which global generators have been drawn from or seeded since it was made. It is quick."""

    def __init__(self) -> None:
        self._python, self._numpy = random.getstate(), numpy_random.snapshot()
        self._torch = torch.default_generator.get_state()

    def changed(self) -> list[str]:
        now = Watch()
        same = {
            "random": now._python == self._python,
            "numpy.random": now._numpy == self._numpy,
            "torch": torch.equal(now._torch, self._torch),
        }
        return [name for name, is_same in same.items() if not is_same]

    def undo(self) -> None:
        random.setstate(self._python)
        numpy_random.restore(self._numpy)
        torch.default_generator.set_state(self._torch)
