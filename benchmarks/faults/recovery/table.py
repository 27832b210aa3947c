"""A Markdown table that is printed row by row, since each row takes minutes."""

import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import TypeVar

from benchmarks.faults.recovery.run import Failed, Run

R = TypeVar("R", bound=Run)
T = TypeVar("T")


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_head(columns: Sequence[str]) -> None:
    print_row("trainer", *columns)
    print_row("---", *["--:"] * len(columns))


def measure_or_report(name: object, run: R, measure: Callable[[R], T]) -> T | None:
    """Measure a run and end it. If it fails, print a row that says so, and the end of its output."""
    with closing(run):
        try:
            return measure(run)
        except Failed as reason:
            print(run.output()[-4000:], file=sys.stderr)
            print_row(name, f"FAILED: {reason}")
            return None
