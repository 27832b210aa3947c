"""The files in which a run's processes note what they do, and the benchmark reads it."""

import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

RANKS = 4
_TAIL_BYTES = 4096  # several lines


class MicroBatch(NamedTuple):
    """A micro-batch that a rank has begun. Its step may never have been committed."""

    time: float
    """By `time.monotonic`, which all processes of a machine share."""
    step: int
    pid: int
    rank: int
    ids: tuple[int, ...]


def append(name: str, numbers: Iterable[int]) -> None:
    """Add the time and the numbers to a file of the working directory, as one line in one write."""
    with open(name, "ab", buffering=0) as file:
        file.write(f"{time.monotonic()} {' '.join(map(str, numbers))}\n".encode())


def note(step: int, ids: Iterable[int]) -> None:
    rank = int(os.environ["RANK"])
    append(f"rank-{rank}.trace", [step, os.getpid(), rank, *ids])


def read(folder: Path) -> list[MicroBatch]:
    """Every rank's micro-batches, in the order of time."""
    return sorted(_parse(line) for path in folder.glob("rank-*.trace") for line in whole_lines(path))


def latest(folder: Path) -> dict[int, MicroBatch]:
    """The newest micro-batch of each rank that has begun one."""
    tails = (whole_lines(path, _TAIL_BYTES) for path in folder.glob("rank-*.trace"))
    return {batch.rank: batch for batch in (_parse(lines[-1]) for lines in tails if lines)}


def whole_lines(path: Path, last_bytes: int | None = None) -> list[bytes]:
    """Leaves out a line that is still being written."""
    with path.open("rb") as file:
        if last_bytes:
            file.seek(max(0, path.stat().st_size - last_bytes))
        return file.read().split(b"\n")[:-1]


def _parse(line: bytes) -> MicroBatch:
    moment, *numbers = line.split()
    step, pid, rank, *ids = map(int, numbers)
    return MicroBatch(float(moment), step, pid, rank, tuple(ids))
