"""The options that every benchmark takes."""

from dataclasses import dataclass, replace
from pathlib import Path

ROOT = Path(__file__).parents[2]
"""The repository's root."""


class Skipped(Exception):
    """This machine lacks what a benchmark needs."""


@dataclass(frozen=True)
class Settings:
    rounds: int = 5
    """The number of samples of each candidate."""
    seconds: float = 1.0
    """The length of one sample."""
    toy: bool = False
    """Use tiny workloads, only to check that the benchmark runs."""
    data: Path = Path("data")
    """The folder that holds `flowers` and `multi30k`."""

    def data_folder(self, name: str) -> Path:
        if not (self.data / name).is_dir():
            raise Skipped(f"there is no {self.data / name}; name the folder that holds {name}/ with --data")
        return (self.data / name).resolve()

    def with_longer_samples(self, factor: float) -> "Settings":
        return replace(self, seconds=self.seconds * factor)
