"""A length of time, as `--time_limit` spells it."""

import re

from loader_workers import StokerError

_UNITS = {"d": 86_400, "h": 3_600, "m": 60, "s": 1}
_PATTERN = re.compile("".join(rf"(?:(\d+(?:\.\d+)?) *{unit} *)?" for unit in _UNITS))


def seconds_in(text: int | str, option: str) -> float:
    """A bare number is refused, since Slurm would mean minutes by it, and `timeout` seconds."""
    amounts = match.groups() if (match := _PATTERN.fullmatch(str(text).strip())) else ()
    seconds = sum(float(amount or 0) * unit for amount, unit in zip(amounts, _UNITS.values(), strict=False))
    if not seconds:
        raise StokerError(f"--{option} cannot be {text!r}; give a time with units, as in 3h50m, 90m or 20s")
    return seconds
