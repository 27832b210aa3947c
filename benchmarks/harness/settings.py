"""The options that every benchmark takes."""

from dataclasses import dataclass, replace
from pathlib import Path

ROOT = Path(__file__).parents[2]
"""The repository's root."""


class Skipped(Exception):
    """This machine lacks what a benchmark needs."""


@dataclass(frozen=True)
class Effort:
    rounds: int = 5
    seconds: float = 1.0
    """The length of one sample."""
    toy: bool = False
    """Shrink the work until it shows only that the benchmark runs."""
    data: Path = Path("data")
    """The folder that holds `flowers` and `multi30k`."""

    def folder(self, name: str) -> Path:
        if not (self.data / name).is_dir():
            raise Skipped(f"there is no {self.data / name}; name the folder that holds {name}/ with --data")
        return (self.data / name).resolve()

    def times(self, factor: float) -> "Effort":
        return replace(self, seconds=self.seconds * factor)
