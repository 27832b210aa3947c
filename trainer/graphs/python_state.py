"""The Python values that a loss can reach. A replay changes none of them, so the loss must not either."""

import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.compat.modules import attributes_of
from trainer.compat.tensors import version_of

_MAX_ITEMS = 10_000
"""For a longer container, such as a data set, only the length is noted."""
_LIBRARIES = sys.stdlib_module_names | {"loader_workers", "numpy", "torch"}
_PLAIN = (bool, int, float, complex, str, bytes, type(None), np.generic)
_MISSING = object()


class PythonState:
    """A snapshot, by name, of attributes, items, closures and the globals that functions mention."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._values: dict[str, Any] = {}
        self._tensors: dict[
            str, Tensor
        ] = {}  # holding them also keeps the memory that a graph reads from reuse
        seen, waiting = {}, deque(roots.items())
        while waiting:
            name, value = waiting.popleft()
            if isinstance(value, _PLAIN):
                self._values[name] = repr(value)  # a NaN would not equal itself
            elif isinstance(value, np.ndarray):
                self._values[name] = value.tobytes() if value.size <= _MAX_ITEMS else id(value)
            elif isinstance(value, Tensor):
                self._note_tensor(name, value)
            elif id(value) not in seen:
                seen[id(value)] = value
                if isinstance(value, list | tuple | dict | set | deque):
                    self._values[name] = len(value)
                waiting.extend(_members(name, value))

    def first_change(self, later: "PythonState") -> str | None:
        if self._values == later._values:
            return None
        ours, theirs = self._values, later._values
        return next(
            name for name in {**ours, **theirs} if ours.get(name, _MISSING) != theirs.get(name, _MISSING)
        )

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Afterwards, tensors have the values that they had before. Waits for the device."""
        copies = [(one, one.clone()) for one in self._tensors.values()]
        yield
        for tensor, copy in copies:
            if not torch.equal(tensor, copy):
                tensor.copy_(copy)

    def _note_tensor(self, name: str, tensor: Tensor) -> None:
        if tensor.grad_fn:  # each forward pass computes it anew, as it does `weight_norm`'s weight
            self._values[name] = "computed"
        elif tensor.layout != torch.strided or tensor.is_meta:
            self._values[name] = id(tensor)
        elif tensor.is_cpu:
            self._values[name] = tensor.data_ptr(), 0 if tensor.is_inference() else version_of(tensor)
        else:
            self._values[name] = tensor.data_ptr(), tensor.shape
            self._tensors[name] = tensor.data


def _members(name: str, value: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(value, list | tuple | deque | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [(f"{name}[{key!r}]", item) for key, item in items] if len(value) <= _MAX_ITEMS else ()
    if isinstance(value, nn.Module):
        attributes = attributes_of(value)
        attributes.setdefault("forward", type(value).forward)
        attributes["__class__"] = type(value)
        return [(f"{name}.{key}", one) for key, one in attributes.items()]
    if isinstance(value, type) and not _is_library(value):
        return [
            (f"{name}.{key}", one) for key, one in vars(value).items() if isinstance(one, (*_PLAIN, Tensor))
        ]
    if isinstance(value, MethodType):
        return [(f"{name}.__self__", value.__self__), (name, value.__func__)]
    if isinstance(value, partial):
        return [(name, value.func), (f"{name}.args", value.args), (f"{name}.keywords", value.keywords)]
    if isinstance(value, FunctionType):
        return _variables(name, inspect.unwrap(value))
    if isinstance(value, SimpleNamespace) or not (
        isinstance(value, type | ModuleType) or _is_library(type(value))
    ):
        return [(f"{name}.{key}", one) for key, one in getattr(value, "__dict__", {}).items()]
    return ()


def _variables(name: str, function: Callable[..., Any]) -> Iterator[tuple[str, Any]]:
    if not isinstance(function, FunctionType) or _is_library(function):
        return
    variables = {
        key: function.__globals__[key] for key in _names_in(function.__code__) if key in function.__globals__
    }
    for key, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has not been assigned
            variables[key] = cell.cell_contents
    for key, value in {**vars(function), **variables, "defaults": function.__defaults__}.items():
        yield f"{name}'s {key}", value


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _is_library(definition: Any) -> bool:
    """A library's caches and counters may change. `Run` counts as a library, but the recipes do not."""
    module = definition.__module__ or ""
    return module.partition(".")[0] in _LIBRARIES or module == "trainer.run"
