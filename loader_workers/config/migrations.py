"""Options as earlier releases stored them. A loader host needs this too, since it reads `config.yaml`."""

import ast
import re
from contextlib import suppress
from typing import Any


def upgraded(value: Any) -> Any:
    """Up to release 0e2fe13, a set or a class was stored as its `repr`. This gives the set, or a path."""
    if not isinstance(value, str):
        return value
    if found := re.fullmatch(r"<class '([\w.]+)'>", value):
        return found[1] if "." in found[1] else f"builtins.{found[1]}"
    if found := re.fullmatch(r"(?:frozenset\()?(\{.+\}|(?:frozen)?set\(\))\)?", value):
        with suppress(ValueError, SyntaxError, TypeError):
            if isinstance(items := ast.literal_eval(found[1].removeprefix("frozen")), set):
                return items
    return value
