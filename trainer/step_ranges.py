"""Ranges of steps, as `--skip_steps` and `--profile` spell them."""

import re
from collections.abc import Iterable

from loader_workers import StokerError

Range = tuple[int, int]
"""The first step and the last."""


class StepRanges(tuple[Range, ...]):
    """Sorted ranges, of which no two overlap or touch."""

    def __new__(cls, ranges: Iterable[Range] = ()) -> "StepRanges":
        merged: list[Range] = []
        for first, last in sorted(ranges):
            if merged and first <= merged[-1][1] + 1:
                merged[-1] = merged[-1][0], max(last, merged[-1][1])
            else:
                merged.append((first, last))
        return super().__new__(cls, merged)

    @classmethod
    def of(cls, value: int | str | None, option: str = "") -> "StepRanges":
        ranges = []
        for part in [] if value is None else str(value).replace("_", "").split(","):
            match = re.fullmatch(r" *(\d+) *(?:: *(\d+) *)?", part)
            if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]):
                raise StokerError(
                    f"--{option} cannot be {value!r}; give steps from 1 up, or the first and the last of a "
                    "range, as in 5:8,20"
                )
            ranges.append((int(match[1]), int(match[2] or match[1])))
        return cls(ranges)

    def __str__(self) -> str:
        return ",".join(str(first) if first == last else f"{first}:{last}" for first, last in self)

    def around(self, step: int) -> Range | None:
        """The range that contains this step, if any."""
        return next((one for one in self if one[0] <= step <= one[1]), None)

    def up_to(self, step: int) -> "StepRanges":
        return StepRanges((first, min(last, step)) for first, last in self if first <= step)

    def first_outside(self, other: "StepRanges") -> int | None:
        """The first of these steps that `other` lacks."""
        for first, last in self:
            step = covering[1] + 1 if (covering := other.around(first)) else first
            if step <= last:
                return step
        return None


def describe(steps: Range) -> str:
    first, last = steps
    return f"step {first}" if first == last else f"steps {first} to {last}"
