"""What several recipes share: checks of their options, and a `predict` that answers line by line."""

from collections.abc import Callable, Iterator
from typing import Any

from trainer import Data, StokerError


def check_at_least(least: int, **options: float | None) -> None:
    """Refuse an option that is below `least`, or is NaN. None means that the option was not given."""
    for name, value in options.items():
        if value is not None and not value >= least:
            raise StokerError(f"--job.{name} must be at least {least}, not {value}")


def check_fractions(**options: float) -> None:
    for name, value in options.items():
        if not 0 <= value < 1:
            raise StokerError(f"--job.{name} must be at least 0 and under 1, not {value}")


def line_by_line(answer: Callable[[Any, Data, str], str]) -> Callable[..., Iterator[str]]:
    """A job's `predict`, from `answer(model, data, line)`. Blank lines stay blank. Errors name their line."""

    def predict(model: Any, data: Data, lines: Iterator[str]) -> Iterator[str]:
        for number, line in enumerate(lines, 1):
            try:
                yield answer(model, data, line) if line.strip() else ""
            except StokerError as error:
                raise StokerError(f"line {number}: {error}") from None

    return predict
