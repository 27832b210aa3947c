"""Converts option values from text to their annotated types, with jsonargparse."""

import argparse
import enum
import inspect
import re
import sys
import types
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentParser, Namespace

from loader_workers import migrations
from loader_workers.command_line.yaml_file import TextLoader
from loader_workers.credentials import names_secret
from loader_workers.errors import StokerError
from loader_workers.leaves import map_leaves


class _NoValue(str):
    pass


NO_VALUE = _NoValue("true")
"""The value of a flag that was given none. Only a boolean option accepts it."""


class OptionParser:
    """A jsonargparse parser that also keeps each option's type, to prepare text for it."""

    def __init__(self, **help_details: str) -> None:
        self._parser = ArgumentParser(exit_on_error=False, **help_details)  # type: ignore[arg-type]
        self._types: dict[str, Any] = {}
        self._annotated_secret: set[str] = set()

    def add_dataclass(self, options: type) -> list[str]:
        """An option for each field, dotted for the fields of nested dataclasses. Returns their keys."""
        self._parser.add_class_arguments(options)
        self._types |= (added := _field_types(options))
        return list(added)

    def add_function(self, function: Callable[..., Any], section: str) -> list[str]:
        """An option for each parameter. Returns their keys."""
        keys = self._parser.add_function_arguments(function, section, fail_untyped=False)
        namespace = getattr(inspect.unwrap(function), "__globals__", {})
        for name, parameter in inspect.signature(function).parameters.items():
            if (annotation := parameter.annotation) is not parameter.empty:
                # One at a time, since an annotation may name what is imported only for type checkers.
                with suppress(NameError):
                    holder = types.SimpleNamespace(__annotations__={name: annotation})
                    annotation = typing.get_type_hints(holder, namespace, include_extras=True)[name]
                    kind = typing.get_type_hints(holder, namespace)[name]
                    optional = parameter.default is None
                    self._types[f"{section}.{name}"] = typing.Optional[kind] if optional else kind  # noqa: UP045
                if re.search(r"\bSecret(Str)?\b", str(annotation)):
                    self._annotated_secret.add(f"{section}.{name}")
        return keys

    def is_secret(self, key: str) -> bool:
        """Whether an option is annotated as a `Secret`, or takes text and has a name such as `api_key`."""
        if key in self._annotated_secret:
            return True
        kinds = _members(self.type_of(key)) if names_secret(key.rpartition(".")[2]) else ()
        return any((typing.get_origin(kind) or kind) in (str, Any, list, dict) for kind in kinds)

    def takes_only_data(self, key: str) -> bool:
        """Whether an option is annotated as text, a path or a number, or as a list of them."""
        return _is_data(self._types.get(key, Any))

    def add_option(self, key: str, kind: Any, default: Any) -> None:
        self._parser.add_argument(f"--{key}", type=kind, default=default)
        self._types[key] = kind

    def format_help(self) -> str:
        return self._parser.format_help()

    def parse(self, values: Mapping[str, Any]) -> Namespace:
        """Convert values to their options' types, and fill in the defaults."""
        kinds = {key: self.type_of(key) for key in values}
        prepared = Namespace()
        for key, value in values.items():
            # A copy, since jsonargparse converts items in place, which could change a manifest.
            prepared[key] = _prepare(key, map_leaves(lambda _, leaf: leaf, value), kinds[key])
        try:
            parsed = self._parser.parse_object(prepared)
        except argparse.ArgumentError as error:
            for key, value in values.items():
                if f'"{key}"' in str(error):
                    raise _wrong_type(key, value, kinds[key]) from None
            raise StokerError(str(error)) from None
        for key, value in values.items():
            if isinstance(value, str) and ":" in value and isinstance(parsed[key], int | float):
                if kinds[key] is not Any and str not in _members(kinds[key]):  # YAML reads 5:8 in base 60
                    raise _wrong_type(key, value, kinds[key])
                parsed[key] = value
        return parsed

    def default(self, key: str) -> Any:
        return self._parser.get_defaults(skip_validation=True).get(key)

    def type_of(self, key: str) -> Any:
        return self._types.get(key) or self._infer_type(key)

    def _infer_type(self, key: str) -> Any:
        """For a parameter that has no usable annotation, or that jsonargparse found behind `**kwargs`."""
        if (default := self.default(key)) is not None:
            return Path if isinstance(default, Path) else type(default)
        accepted = [kind for kind in (bool, int, list) if self._accepts(key, kind())]
        return accepted[0] | None if len(accepted) == 1 else Any

    def _accepts(self, key: str, value: Any) -> bool:
        try:
            self._parser.validate(Namespace({key: value}), skip_required=True)
        except TypeError:
            return False
        return True


def plain(value: Any) -> Any:
    """An option's value as YAML and msgpack would give it back."""
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, dict | Namespace):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, set | frozenset):
        return sorted(map(plain, value), key=str)
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        is_importable = getattr(sys.modules.get(value.__module__), value.__name__, None) is value
        return f"{value.__module__}.{value.__name__}" if is_importable else str(value)
    return value if value is None or isinstance(value, bool | int | float) else str(value)


def _field_types(options: type, prefix: str = "") -> dict[str, Any]:
    found = {}
    for name, kind in typing.get_type_hints(options).items():
        found.update(_field_types(kind, f"{name}.") if is_dataclass(kind) else {prefix + name: kind})  # type: ignore[arg-type]
    return found


def _members(kind: Any) -> tuple[Any, ...]:
    return typing.get_args(kind) if typing.get_origin(kind) in (typing.Union, types.UnionType) else (kind,)


def _is_data(kind: Any) -> bool:
    if (origin := typing.get_origin(kind)) in (list, typing.Union, types.UnionType):
        return all(map(_is_data, typing.get_args(kind) or [Any]))
    return origin is typing.Literal or kind in (str, Path, int, float, bool, type(None))


def empty_option(key: str) -> StokerError:
    return StokerError(f"--{key} is empty, as from a variable that is not set; give a value, or leave it out")


def _wrong_type(key: str, value: Any, kind: Any) -> StokerError:
    expected = inspect.formatannotation(kind).replace("typing.", "")
    shown = "what was given" if "{" in str(value) else repr(value)  # a dict may hold a secret
    hint = ", with a space after each colon" if re.match(r"\{\w+:\S", str(value)) else ""
    return StokerError(f"--{key} cannot be {shown}; it takes {expected}{hint}")


def _read_list(key: str, text: str) -> list[Any]:
    try:
        return yaml.load(text, TextLoader)
    except yaml.YAMLError:
        pass  # YAML's message quotes pieces of the text, and a piece of a secret could not be hidden
    raise StokerError(f"--{key} is not a list such as [a, b]; put quotes around items with braces or commas")


def _prepare(key: str, value: Any, kind: Any) -> Any:
    """jsonargparse reads text as YAML, which suits neither paths nor numbers with leading zeros."""
    kinds = _members(kind)
    if value is NO_VALUE and bool not in kinds:
        raise StokerError(f"--{key} needs a value")
    if isinstance(value, Path) and str in kinds:  # an option that takes a path or a URL
        return str(value)
    if not isinstance(value, str) or (value == "null" and type(None) in kinds):
        return value
    required = {typing.get_origin(one) or one for one in kinds} - {type(None)}
    if not value and str not in kinds and (Path in kinds or list[Path] in kinds):
        raise empty_option(key)  # as a path, it would be the working directory
    if required == {list}:
        return _read_list(key, value) if re.fullmatch(r"\[.*\]", value) else [value]
    if required & {int, float} and re.fullmatch(r"\d+(_\d+)*", value):
        return int(value)
    if required & {set, frozenset, type, Callable} and str not in required:
        return plain(migrations.option_value(str(value)))
    return Path(value) if required == {Path} else str(value)
