"""The random generators that a user's objects hold: finding them, and saving and restoring their states."""

import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

GLOBALS: Mapping[str, Any] = {
    "torch": torch.default_generator,
    "numpy.random": np.random.mtrand._rand,
    "random": random.random.__self__,  # type: ignore[attr-defined]
}
_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_LEAVES = (str, bytes, int, float, type(None), np.ndarray, np.generic, torch.Tensor, ModuleType, type)
_METHODS = ("__getitem__", "__getitems__", "__iter__", "__call__")
_MAX_OBJECTS = 4096
_MAX_ITEMS = 256  # a longer list or dict is the data itself


def is_own_generator(value: Any) -> bool:
    """Whether it is a generator with a state, and not one of the global three."""
    return (
        issubclass(type(value), _KINDS)
        and not isinstance(value, random.SystemRandom)
        and not any(value is one for one in GLOBALS.values())
    )


def state_of(generator: Any) -> Any:
    """As a nest."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    version, words, gauss = generator.getstate()
    return version, np.array(words, np.uint32), gauss


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(state.copy()))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        version, words, gauss = state
        generator.setstate((version, tuple(words.tolist()), gauss))


def find_generators(roots: Mapping[str, Any]) -> dict[str, Any]:
    """The generators within reach of these objects, by a path such as `dataset.transform.rng`."""
    return find(roots, is_own_generator)


def find(roots: Mapping[str, Any], is_wanted: Callable[[Any], bool]) -> dict[str, Any]:
    """The wanted objects within reach of these, by their paths. It does not look inside a wanted one.

    It searches attributes, short containers, and the variables that functions name, breadth first.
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
    """It runs none of the object's own code, which might load data or talk to another process."""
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
    """Those of its closure, and the global generators that it names."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield f": {name}", cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    for name in function.__code__.co_names:
        if is_own_generator(function.__globals__.get(name)):
            yield f": {name}", function.__globals__[name]
