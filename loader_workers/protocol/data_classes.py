"""Takes a dataclass instance apart into its attributes, and puts it together again without running its code.

Attributes are read and written where they are stored, so no property, `__setattr__` or `__post_init__` runs.
A reader uses only dataclasses that it has already defined, so a peer cannot cause an import.
"""

import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from types import MemberDescriptorType
from typing import Any

from loader_workers.errors import StokerError
from loader_workers.protocol import subclasses


def is_instance(node: Any) -> bool:
    """False for a dataclass that is also a mapping, a list or the like. Those types' rules apply to it."""
    return hasattr(type(node), "__dataclass_fields__") and not isinstance(
        node, (Mapping, *subclasses.SUBCLASSED)
    )


def attributes_of(node: Any) -> dict[str, Any]:
    """The fields that are set, and any other attributes."""
    kind: Any = type(node)
    attributes = dict(_dict_of(node)) if kind.__dictoffset__ else {}
    attributes.pop("__orig_class__", None)  # `Batch[int](...)` leaves its type arguments there
    for name, slot in _slots(kind).items():
        with suppress(AttributeError):  # never set
            attributes[name] = slot.__get__(node)
    return attributes


def identify(kind: Any) -> tuple[str, str, list[str]]:
    """The module, name and fields by which a reader knows the class. Raises if no reader could rebuild it."""
    if obstacle := _obstacle(kind):
        raise StokerError(f"the dataclass {kind.__qualname__} cannot be sent or saved, since {obstacle}")
    return kind.__module__, kind.__qualname__, _fields(kind)


def find(module: str, name: str, fields: list[str]) -> Any:
    """The class that `identify` described. Raises `StokerError` if this process has none like it."""
    wanted = _HasFields(frozenset(fields))
    if kind := subclasses.find_class(module, name, (object,), wanted):
        return kind
    subclasses.forget_classes()  # it may have been defined since the last search
    if kind := subclasses.find_class(module, name, (object,), wanted):
        return kind
    if other := subclasses.find_class(module, name, (object,), dataclasses.is_dataclass):
        raise StokerError(
            f"the dataclass {module}.{name} has the fields ({', '.join(_fields(other))}) in this process but "
            f"({', '.join(fields)}) in the data; use the definition that the data was written with"
        )
    raise StokerError(
        f"the dataclass {module}.{name} is not defined in this process; "
        "define or import it at the top level of the job's or the script's file"
    )


def put_together(kind: Any, attributes: Mapping[str, Any]) -> Any:
    if obstacle := _obstacle(kind):
        raise StokerError(f"the dataclass {kind.__qualname__} cannot be rebuilt, since {obstacle}")
    made, slots = object.__new__(kind), _slots(kind)
    for name, value in attributes.items():
        if name in slots:
            slots[name].__set__(made, value)
        elif kind.__dictoffset__:
            _dict_of(made)[name] = value
        else:
            raise StokerError(
                f"the dataclass {kind.__qualname__} has no slot for the data's attribute {name} in this "
                "process; use the definition that the data was written with"
            )
    return made


@lru_cache(maxsize=256)
def _obstacle(kind: Any) -> str:
    """Why an instance cannot be made from attributes alone. Empty if it can."""
    if hasattr(kind, "__del__"):
        return "it has __del__"
    try:
        object.__new__(kind)
    except TypeError:
        return "it is abstract, or extends a built-in type"
    return ""


@dataclasses.dataclass(frozen=True)
class _HasFields:
    """A test for `find_class`. Equal tests share its cache, which closures would not."""

    names: frozenset[str]

    def __call__(self, kind: Any) -> bool:
        return hasattr(kind, "__dataclass_fields__") and self.names == set(_fields(kind))


@lru_cache(maxsize=256)
def _fields(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


@lru_cache(maxsize=256)
def _slots(kind: Any) -> dict[str, MemberDescriptorType]:
    visible = {name: value for base in reversed(kind.__mro__) for name, value in vars(base).items()}
    return {name: value for name, value in visible.items() if type(value) is MemberDescriptorType}


def _dict_of(node: Any) -> dict[str, Any]:
    return object.__getattribute__(node, "__dict__")
