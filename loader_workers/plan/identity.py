"""Describes a user's sampler or function in a way that is the same in every process."""

import enum
import hashlib
import inspect
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from types import CodeType
from typing import Any

import numpy as np

from loader_workers.credentials import hide

_SHOWN_CHARACTERS = 80
_MAX_ITEMS = 100_000  # anything larger may be the data itself, which is too slow to read


def settings_of(thing: Any) -> dict[str, str]:
    """The numbers, strings and arrays that an object, a closure or a `partial` holds, by name."""
    if isinstance(thing, partial):
        arguments = {f"argument {number}": one for number, one in enumerate(thing.args, 1)}
        return settings_of(thing.func) | _shown(arguments | thing.keywords)
    if inspect.ismethod(thing):
        return settings_of(thing.__self__)
    if inspect.isfunction(thing):
        held = {}
        for name, cell in zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                held[name] = cell.cell_contents
        with suppress(ValueError):  # it wraps a function that has no signature
            held |= {name: one.default for name, one in inspect.signature(thing).parameters.items()}
        return _shown(held)
    names = [
        *getattr(thing, "_fields", ()),
        *getattr(thing, "__slots__", ()),
        *getattr(thing, "__dict__", ()),
    ]
    # Private attributes are left out, since they are usually caches.
    return _shown({name: getattr(thing, name, None) for name in names if not name.startswith("_")})


def code_of(function: Any) -> str:
    """The Python version, and a hash of the function's own bytecode. Empty if it has none."""
    while isinstance(function, partial):
        function = function.func
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    if not isinstance(code, CodeType):
        return ""
    docstring = getattr(
        function if hasattr(function, "__code__") else type(function).__call__, "__doc__", None
    )
    return f"{sys.version_info[:3]} {hash_of(_instructions(code, docstring).encode())}"


def same_code(ours: str, theirs: str) -> bool:
    """Whether two results of `code_of` are equal, or cannot be compared."""
    return ours == theirs or not ours or ours.rpartition(" ")[0] != theirs.rpartition(" ")[0]


def hash_of(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def _instructions(code: CodeType, docstring: str | None = None) -> str:
    constants = [
        _instructions(one) if isinstance(one, CodeType) else _text(one) or repr(one)
        for one in code.co_consts
        if one is None or one is not docstring
    ]
    return ascii([code.co_code, code.co_names, constants])


def _shown(values: Mapping[str, Any]) -> dict[str, str]:
    texts = {name: hide(_text(value)) for name, value in values.items()}
    return {
        name: text if len(text) <= _SHOWN_CHARACTERS else f"values with the hash {hash_of(text.encode())}"
        for name, text in texts.items()
        if text
    }


def _text(value: Any, room: int = _MAX_ITEMS, depth: int = 0) -> str:
    """Empty for more than `room` items, and for what is not plain data, whose `repr` may hold an address."""
    if isinstance(value, enum.Enum):
        return str(value.name)
    torch = sys.modules.get("torch")  # `import trainer` must not load it
    if torch and type(value) is torch.Tensor and value.is_cpu and value.numel() <= room:
        with suppress(TypeError, RuntimeError):  # NumPy lacks its type or its layout
            value = value.detach().numpy()
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU" and value.size <= room:
        if value.size > _SHOWN_CHARACTERS:
            return f"an array with the hash {hash_of(value.tobytes())}"
        value = value.tolist()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, str | bytes):
        return ascii(value) if len(value) <= _MAX_ITEMS else ""
    if value is None or isinstance(value, int | float | range):
        return ascii(value)
    if depth < 4 and isinstance(value, list | tuple | set | frozenset | dict) and len(value) <= room:
        items = value.items() if isinstance(value, dict) else value
        texts = [_text(one, room // len(value), depth + 1) for one in items]
        if all(texts):
            return f"[{', '.join(texts if isinstance(value, list | tuple) else sorted(texts))}]"
    return ""
