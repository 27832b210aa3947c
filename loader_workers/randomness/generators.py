"""Saves, compares and restores random generators, and finds the generators that a user's objects hold."""

import random
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any
from zlib import crc32

import numpy as np
import torch

from loader_workers.protocol import nest

_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_LEAVES = (str, bytes, int, float, type(None), np.ndarray, np.generic, torch.Tensor, ModuleType, type)
_METHODS = ("__getitem__", "__getitems__", "__iter__", "__call__")
_MAX_OBJECTS = 4096
_MAX_ITEMS = 256  # a longer list or dict is the data itself


class Generators(dict[str, Any]):
    """Random generators, each by a path such as `dataset.transform.rng`."""

    @classmethod
    def held_by(cls, dataset: Any, collate: Any) -> "Generators":
        """The generators within reach of these two, which seeding the global generators misses."""
        return cls(find({"dataset": dataset, "collate_fn": collate}, is_own_generator))

    def with_globals(self) -> "Generators":
        return Generators(self | GLOBALS)

    def states(self) -> dict[str, Any]:
        return {path: state_of(generator) for path, generator in self.items()}

    def restore(self, states: Mapping[str, Any], leave: Collection[str] = ()) -> None:
        """A generator stays as it is if `states` lacks its path, or `leave` has it."""
        for path, generator in self.items():
            if path in states and path not in leave:
                _set_state(generator, states[path])

    def dump(self) -> bytes:
        """The states as a nest. Empty if there are no generators."""
        return nest.dumps(self.states()) if self else b""

    def load(self, data: bytes, leave: Collection[str] = ()) -> None:
        self.restore(nest.loads(data) if data else {}, leave)

    def fingerprints(self) -> dict[str, int]:
        return {path: fingerprint(generator) for path, generator in self.items()}

    def changed_since(self, fingerprints: Mapping[str, int]) -> list[str]:
        """The paths among these whose generator has been drawn from, or seeded, since."""
        return [path for path, before in fingerprints.items() if fingerprint(self[path]) != before]


GLOBALS = Generators(
    {
        "torch": torch.default_generator,
        "numpy.random": np.random.get_state.__self__,  # type: ignore[attr-defined]
        "random": random.random.__self__,  # type: ignore[attr-defined]
    }
)


def is_own_generator(value: Any) -> bool:
    """Whether the value is a generator with a state, other than the three global generators."""
    return (
        issubclass(type(value), _KINDS)
        and not isinstance(value, random.SystemRandom)
        and not any(value is one for one in GLOBALS.values())
    )


def state_of(generator: Any) -> Any:
    """The generator's state, as a nest."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    version, words, gauss = generator.getstate()
    return version, np.array(words, np.uint32), gauss


def fingerprint(generator: Any) -> int:
    """A checksum of the generator's state. A `DataLoader`'s saved state holds such checksums."""
    return crc32(nest.dumps(state_of(generator)))


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(state.copy()))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        version, words, gauss = state
        generator.setstate((version, tuple(words.tolist()), gauss))


def find(roots: Mapping[str, Any], is_wanted: Callable[[Any], bool]) -> dict[str, Any]:
    """The wanted objects within reach of these, by their paths. Wanted objects are not looked into.

    The search covers attributes, short containers, and the variables that functions name, breadth first.
    """
    found, seen, waiting = {}, set[int](), deque(roots.items())
    while waiting and len(seen) < _MAX_OBJECTS:
        path, value = waiting.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if is_wanted(value):
            found[path] = value
        else:
            members = _members(value, seen)
            waiting += [(path + step, one) for step, one in members if not issubclass(type(one), _LEAVES)]
    return found


def _members(value: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """What an object holds. None of its own code runs, since that might load data or use the network."""
    kind = type(value)
    for base in list, tuple, dict:
        if issubclass(kind, base) and base.__len__(value) <= _MAX_ITEMS:
            items = dict.items(value) if base is dict else enumerate(base.__iter__(value))
            yield from ((f"[{key!r}]", one) for key, one in items if type(key) in (str, int))
    if kind is MethodType:
        yield from (("", value.__self__), ("", value.__func__))
    elif kind is BuiltinMethodType:
        yield "", value.__self__
    elif kind is partial:
        yield from (("", value.func), (".args", value.args), (".keywords", value.keywords))
    elif kind is FunctionType:
        yield from _variables(value)
    elif kind.__dictoffset__:
        yield from ((f".{name}", one) for name, one in object.__getattribute__(value, "__dict__").items())
        for owner in kind.__mro__[:-1]:
            if id(owner) not in seen:
                seen.add(id(owner))
                for name, one in vars(owner).items():
                    if name in _METHODS or is_own_generator(one):
                        yield f".{name}", one


def _variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """The variables of a function's closure, and the module's generators that the function names."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield f": {name}", cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    for name in function.__code__.co_names:
        if is_own_generator(function.__globals__.get(name)):
            yield f": {name}", function.__globals__[name]
