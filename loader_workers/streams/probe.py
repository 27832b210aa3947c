"""Reads a source's first rows several times, to learn whether it splits itself, repeats, and can jump."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from loader_workers.errors import StokerError
from loader_workers.protocol.messages import Bookmark, Permit, Report, decode_record, partition_seed

_ROWS = 16
"""At least this many rows are compared, so that two shuffles do not agree by chance."""
CHANCES = 8
"""A shuffle of a few shards may well begin alike twice, so a likeness is tried this often."""


class Traits(NamedTuple):
    """What the first rows have shown."""

    repeats: bool
    """A second copy of the source gave the same rows, in the same process."""
    remembers: bool
    """Only a copy in a fresh process gave the same rows. So reading changes something outside the source."""
    interferes: bool
    """Two copies that are read in turns disturb each other."""
    splits: bool
    """Two workers get different rows."""
    jumps: bool
    draws: bool
    """The source has drawn from the global random generators."""
    doubt: str = ""
    """Why several workers might give other rows than one, as far as that is known without reading."""


class FirstRows:
    """Reads the first batches of fresh copies of a source. Use it only in a fork that is thrown away."""

    def __init__(self, permit: Permit, read: Callable[[Permit], Report]) -> None:
        """`permit` names the first partition to try. `read` builds a permit's batch."""
        self._permit, self._read = permit, read
        self._batches = max(3, math.ceil(_ROWS / permit.reading.size))
        self._readers = itertools.count(1)

    def examine(self, tries: int) -> tuple[Traits, list[str]]:
        """The traits, and the first batches' hashes. To find `remembers`, the caller compares those hashes
        with what `digests` gives in other forks.

        The source repeats itself if it begins alike in `tries` more readings.
        """
        partitions = self._permit.reading.partitions
        partition, first = self._first_with_rows()
        # Two copies take turns, as two partitions in one loader would.
        pair = range(partition, min(partition + 2, partitions))
        again, *other = map(_digests, self._reports(pair, range(self._batches)))

        def begins_alike(times: int) -> bool:
            return all(_digests(self._alone(partition, stop=1)) == _digests(first[:1]) for _ in range(times))

        repeats = _digests(first) == again and begins_alike(tries - 1)
        interferes = (
            _digests(first) != again
            and bool(other)
            and _digests(self._alone(partition)) == _digests(first)
            and begins_alike(CHANCES)
        )
        if other and repeats and not partition:
            splits = other != [again]
        else:
            splits = any(report.knows_worker for report in first)
        repeats |= interferes
        jumps, draws = repeats and self._can_jump(partition, first), any(report.draws for report in first)
        return Traits(repeats, False, interferes, splits, jumps, draws), _digests(first)

    def digests(self) -> list[str]:
        return _digests(self._first_with_rows()[1])

    def _first_with_rows(self) -> tuple[int, list[Report]]:
        """The first partition that is not empty, and its first batches' reports."""
        reading = self._permit.reading
        for partition in range(1 if reading.stride else reading.partitions):
            if (reports := self._alone(partition))[0].rows:
                break
        return partition, reports

    def _can_jump(self, partition: int, reports: list[Report]) -> bool:
        marked = [report.bookmark for report in reports[1 : self._batches - 1] if report.bookmark]
        if not marked or not (bookmark := decode_record(Bookmark, marked[-1])).state:
            return False
        after = self._alone(partition, bookmark.number + 1, bookmark=marked[-1])
        return bool(after) and after[0].jumped and _digests(after) == _digests(reports[bookmark.number + 1 :])

    def _alone(self, partition: int, start: int = 0, stop: int = 0, bookmark: bytes = b"") -> list[Report]:
        return self._reports(range(partition, partition + 1), range(start, stop or self._batches), bookmark)[
            0
        ]

    def _reports(self, partitions: range, numbers: range, bookmark: bytes = b"") -> list[list[Report]]:
        """Each partition's, up to a batch that fails. Only batch 0 raises: training meets the others."""
        permit, reader = self._permit, next(self._readers)
        reports: list[list[Report]] = [[] for _ in partitions]
        for number in numbers:
            for partition, some in zip(partitions, reports, strict=True):
                if len(some) < number - numbers.start:
                    continue
                reading = permit.reading._replace(
                    reader=reader,
                    partition=partition,
                    bookmark=bookmark,
                    then_close=number == numbers[-1],
                )
                seed, values = partition_seed(reading, 0, number), permit.values | {"reading": reading}
                try:
                    some.append(self._read(permit._replace(number=number, seed=seed, values=values)))
                except StokerError:
                    if not number:
                        raise
        return reports


def _digests(reports: list[Report]) -> list[str]:
    return [decode_record(Bookmark, report.bookmark).digest for report in reports if report.rows]
