"""Takes an instance of a subclass apart into plain data, and puts it together again without its constructor.

A reader uses only classes that it has already defined, so a peer cannot cause an import.
"""

import enum
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from loader_workers.errors import StokerError

_BASES: dict[type, Callable[[Any], Any]] = {  # each gives an instance's value, as the base type holds it
    torch.Tensor: lambda tensor: torch.Tensor.as_subclass(tensor, torch.Tensor),
    np.ndarray: lambda array: np.ndarray.view(array, np.ndarray),
    list: list.copy,
    tuple: lambda items: tuple(tuple.__iter__(items)),
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
    complex: complex.__complex__,
    bytes: bytes.__bytes__,
    bytearray: lambda data: bytes(memoryview(data)),
}
_HARMLESS = {"__new__", "__init__", "__repr__", "__str__", "__reduce__", "__reduce_ex__", "__getnewargs__"}
SUBCLASSED = (enum.Enum, *_BASES)
_Fields = int | Callable[[type], bool] | None


def take_apart(node: Any) -> tuple[Any, dict[str, Any], bool]:
    """Its value in its base type, its attributes, and whether that value alone would behave differently."""
    kind: Any = type(node)
    if isinstance(node, enum.Enum):
        return node.value, {}, not isinstance(node, int | str | float)
    base = next(base for base in _BASES if isinstance(node, base))
    if base is torch.Tensor and (
        kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        or node.is_nested
        or node.layout != torch.strided
    ):
        raise StokerError("its values are not in one plain tensor")
    state: Any = object.__getstate__(node) if hasattr(kind, "__slots__") else getattr(node, "__dict__", None)
    if isinstance(state, tuple) or hasattr(kind, "__del__"):
        raise StokerError("it has __slots__ or __del__")
    attributes = dict(state or {})
    return _BASES[base](node), attributes, bool(attributes) or _overrides(kind, base)


def put_together(module: str, name: str, needed: bool, value: Any, attributes: dict[str, Any]) -> Any:
    """If the class is not defined here, the plain value, or `LookupError` if that would not do."""
    base = next((base for base in _BASES if isinstance(value, base)), enum.Enum)
    kind = find_class(module, name, (enum.Enum, base, bytearray) if base is bytes else (enum.Enum, base))
    if kind is None or hasattr(kind, "__del__"):
        if needed:
            raise LookupError(f"the class {module}.{name} is not defined in this process")
        return value
    return kind(value) if issubclass(kind, enum.Enum) else instance_of(kind, value, attributes)


def instance_of(kind: Any, value: Any, attributes: dict[str, Any]) -> Any:
    made: Any
    if isinstance(value, torch.Tensor):
        made = value.as_subclass(kind)
    elif isinstance(value, np.ndarray):
        made = value.view(kind)
    elif isinstance(value, list):
        list.extend(made := list.__new__(kind), value)
    elif issubclass(kind, bytearray):
        bytearray.extend(made := bytearray.__new__(kind), value)
    elif kind is torch.Size or hasattr(kind, "n_sequence_fields"):  # written in C, as `torch.max`'s result is
        made = kind(value) if "__new__" in vars(kind) else value
    else:
        made = type(value).__new__(kind, value)
    if attributes:
        vars(made).update(attributes)
    return made


def find_class(module: str, name: str, bases: tuple[type, ...], fields: _Fields = None) -> Any:
    """The subclass of one of `bases` that has this name, or None.

    `fields` is the number that a named tuple must have, or a test of the class.
    """
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if isinstance(found, type) and issubclass(found, bases) and _fits(found, module, name, fields):
        return found
    return _search(module, name, bases, fields, len(sys.modules))


def forget_classes() -> None:
    """A function that defines a class may have run again, and the newest definition counts."""
    _search.cache_clear()


@lru_cache(maxsize=256)
def _search(module: str, name: str, bases: tuple[type, ...], fields: _Fields, modules: int) -> type | None:
    """For a class that is defined in a function or in another class. An import makes it search again."""
    matches = [kind for base in bases for kind in _descendants(base) if _fits(kind, module, name, fields)]
    return matches[-1] if matches else None


def _fits(kind: Any, module: str, name: str, fields: _Fields) -> bool:
    if kind.__qualname__ != name or getattr(kind, "__module__", "") != module:
        return False
    if callable(fields):
        return fields(kind)
    return fields is None or (hasattr(kind, "_fields") and len(kind._fields) == fields)


def _descendants(parent: type) -> Iterator[type]:
    child: type
    for child in type.__subclasses__(parent):
        yield child
        yield from _descendants(child)


@lru_cache(maxsize=256)
def _overrides(kind: type, base: type) -> bool:
    """Whether it changes what the base type does. A method that it adds fails loudly if it is missing."""
    return any(
        name not in _HARMLESS and hasattr(base, name) and callable(getattr(kind, name))
        for one in kind.__mro__
        if one not in base.__mro__
        for name in vars(one)
    )
