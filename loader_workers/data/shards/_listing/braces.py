"""Brace patterns, such as train-{000..127}.tar."""

import os
import re
from collections.abc import Sequence

from loader_workers.credentials import without_credentials
from loader_workers.errors import StokerError, require

MAX_NAMES = 1_000_000
_TOKEN = re.compile(r"\{(-?\d+|[A-Za-z])\.\.(-?\d+|[A-Za-z])(?:\.\.-?(\d+))?\}|\\.|[{,}]")


def expand_braces(patterns: Sequence[str]) -> list[str]:
    """The names are counted first, since `braceexpand` builds each range in full before it gives a name."""
    has_braces = ["{" in pattern and not os.path.exists(pattern) for pattern in patterns]
    total = 0
    for pattern, expands in zip(patterns, has_braces, strict=True):
        if expands and (total := total + count_names(pattern)) > MAX_NAMES:
            raise StokerError(
                f"{without_credentials(pattern)}: the braces give over {MAX_NAMES:,} names, which is the "
                "limit; check the range, or name the shards with a folder or a glob"
            )
    return [
        name
        for pattern, expands in zip(patterns, has_braces, strict=True)
        for name in (_expand(pattern) if expands else [pattern])
    ]


def count_names(pattern: str) -> int:
    """Braces side by side multiply, and the choices within one pair add up."""
    finished, current = 0, 1  # names from the earlier choices in these braces, and from the one being read
    outer: list[tuple[int, int]] = []
    for token in _TOKEN.finditer(pattern + "}" * pattern.count("{")):
        if token[1]:
            current *= _range_size(token[0], *token.groups())
        elif token[0] == "{":
            outer.append((finished, current))
            finished, current = 0, 1
        elif token[0] == "," and outer:
            finished, current = finished + current, 1
        elif token[0] == "}" and outer:
            inner, (finished, current) = finished + current, outer.pop()
            current *= inner
    return current


def _range_size(text: str, first: str, last: str, step: str | None) -> int:
    if first.isalpha() or last.isalpha():
        return len(_expand(text))
    return abs(int(last) - int(first)) // (int(step or 1) or 1) + 1


def _expand(pattern: str) -> list[str]:
    braceexpand = require("braceexpand", "shards")
    try:
        return list(braceexpand.braceexpand(pattern))
    except braceexpand.UnbalancedBracesError:
        pass  # its message quotes the pattern, with any credentials
    raise StokerError(f"{without_credentials(pattern)}: the braces do not pair up")
