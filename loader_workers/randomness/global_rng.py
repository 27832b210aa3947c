"""Seeding the global random generators that data sets and models draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

States = tuple[Any, Any, torch.Tensor]


def seed_everything(seed: int) -> None:
    """Seed `random`, `numpy.random` and torch's CPU generator."""
    random.seed(seed)
    np.random.seed((seed ^ seed >> 32) & 0xFFFFFFFF)
    torch.default_generator.manual_seed(seed)  # `torch.manual_seed` takes 70 times as long


def save_states() -> States:
    """The states of the three generators that `seed_everything` seeds."""
    return random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()


def changed_since(states: States) -> list[str]:
    """The names of the generators that have been drawn from or seeded."""
    now = save_states()
    same = {
        "random": now[0] == states[0],
        "numpy.random": _comparable(now[1]) == _comparable(states[1]),
        "torch": torch.equal(now[2], states[2]),
    }
    return [name for name, is_same in same.items() if not is_same]


def _comparable(state: Any) -> Any:
    if type(state) is dict:
        return [_comparable(value) for value in state.values()]
    return state.tobytes() if type(state) is np.ndarray else state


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
