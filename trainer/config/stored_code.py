"""Keeps a checkpoint's options from naming code, since opening a checkpoint must not run a stranger's code.

jsonargparse imports a dotted path for many kinds of annotation, and a `class_path` even where there is none.
"""

import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import ModuleType
from typing import Any

from loader_workers import migrations
from loader_workers.command_line.job_function import JobFunction
from loader_workers.command_line.parsing import OptionParser, plain
from loader_workers.compat.jsonargparse import import_object, imports_replaced
from loader_workers.errors import StokerError


def without_code(function: JobFunction, saved: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's `job.` options, safe to call the job with. Only the user and the job may name code."""
    values = {key: saved[key] for key in function.keys if key in saved}
    for key, path in _code_named_by(function.parser, values).items():
        if key in given:
            values[key] = given[key]
        elif plain(migrations.option_value(saved[key])) == plain(function.parser.default(key)):
            del values[key]
        else:
            raise StokerError(
                f"the checkpoint's --{key} names code, {path}, and Stoker imports nothing that only a "
                "checkpoint names; if you trust it, give that option again"
            )
    return values


def _code_named_by(parser: OptionParser, values: Mapping[str, Any]) -> dict[str, str]:
    """By option, the path that parsing its value would import, unless the job's signature names it."""
    suspects = [key for key, value in values.items() if value is not None and not parser.takes_only_data(key)]
    if not suspects:  # each parse takes tens of milliseconds
        return {}
    of_defaults: dict[str, Any] = {}
    # Every parse also imports the classes of the parameters' defaults, which the job itself has named.
    _parse(parser, {}, lambda path: of_defaults.setdefault(path, import_object(path)))
    named: dict[str, str] = {}

    def look_up(path: str) -> Any:
        if path in of_defaults or path in re.findall(r"[\w.]+", str(parser.type_of(key))):
            return import_object(path)
        module, _, name = path.rpartition(".")
        found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        if not (found is None or callable(found) or isinstance(found, ModuleType)):
            return found  # a constant that is already loaded, such as torch.bfloat16
        named.setdefault(key, path)
        raise ImportError(path)

    for key in suspects:
        _parse(parser, {key: values[key]}, look_up)
    return named


def _parse(parser: OptionParser, values: Mapping[str, Any], look_up: Callable[[str], Any]) -> None:
    # The real parse reports a value that is wrong or missing.
    with imports_replaced(look_up), suppress(StokerError, ImportError):
        parser.parse(values)
