"""Finds the code that an option's value names, without importing it.

jsonargparse imports a dotted path for many kinds of annotation, and a `class_path` even where there is none.
Not every version that we support can be told not to, so this stands in for its private importing functions.
"""

import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import ModuleType
from typing import Any
from unittest.mock import patch

from jsonargparse import _actions, _typehints

from loader_workers.config.parsing import OptionParser
from loader_workers.errors import StokerError


def code_named_by(parser: OptionParser, values: Mapping[str, Any]) -> dict[str, str]:
    """For each value whose parsing would import what the job's signature does not name, the path."""
    suspects = [key for key, value in values.items() if value is not None and not parser.takes_only_data(key)]
    if not suspects:  # each parse takes tens of milliseconds
        return {}
    import_object, of_defaults = _typehints.import_object, dict[str, Any]()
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
    def stand_in(path: Any, *_: Any, **__: Any) -> Any:
        return look_up(str(path))

    with (
        patch.object(_typehints, "import_object", stand_in),
        patch.object(_actions, "import_object", stand_in),
        patch.object(_typehints, "is_importable_module_path", stand_in, create=True),  # it imports parents
        suppress(StokerError, ImportError),  # the real parse reports a value that is wrong or missing
    ):
        parser.parse(values)
