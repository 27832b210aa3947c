"""Reads a source's first rows several times, to learn whether it splits itself, repeats, and can jump."""

import math
import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from loader_workers.client.feed import Feed
from loader_workers.client.permit_scheduler import Request
from loader_workers.errors import Starved, StokerError
from loader_workers.plan.partitioned import BatchId, Layout
from loader_workers.protocol.messages import Bookmark, Report, decode_record
from loader_workers.streaming.permits import PartitionPermits

_ROWS = 16
"""At least, so that two shuffles do not agree by chance."""
SEED_CURE = (
    "give its shuffle a seed (in WebDataset: `shardshuffle` with `seed=` and `detshuffle=True`, and "
    "`.shuffle(n, seed=0)`), or draw from `random`, `numpy.random` or `torch`"
)


class Findings(NamedTuple):
    layout: Layout
    note: str
    """What a split by stride costs."""
    warning: str


def probe(
    feed: Feed, permits: PartitionPermits, published: Mapping[str, float], split: str | None, is_given: bool
) -> Findings:
    """`permits.layout` has the partitions that are wanted. Unless they are given, they may become 1."""
    partitions = permits.layout.partitions
    permits = replace(permits, layout=Layout(partitions, split or "source", jumps=True))
    reader = _Reader(feed, permits, published)
    while True:  # a few rows cannot tell much of a partition that is empty
        first, again = reader.ask(), reader.ask()
        other = reader.ask(offset=1) if not split and reader.partition + 1 < partitions else None
        reports = reader.reports(first)
        if reports[0].rows or split == "stride" or reader.partition + 1 == partitions:
            break
        reader.partition += 1
    repeats = _digests(reports) == _digests(reader.reports(again))
    if other and repeats and not reader.partition:
        splits = _digests(reader.reports(other)) != _digests(reports)
    else:
        splits = partitions == 1 or any(report.knows_worker for report in reports)
    jumps = repeats and reader.can_jump(reports)

    name, note, warning = permits.stream, "", ""
    if not repeats:
        warning = (
            f"the {name} data gave other rows when it was read again, so after a resume or a loader's death "
            f"an epoch may repeat or miss some; {SEED_CURE}"
        )
        if split == "stride" and partitions > 1:
            raise StokerError(
                f"copies of the {name} data differ, so it cannot be split by stride; {SEED_CURE}"
            )
    if not split and not splits:
        split, partitions = "stride", partitions if is_given else 1
        if not repeats and partitions > 1:  # copies that differ cannot share their rows by stride
            split = "source"
            warning += (
                f". It does not split itself either, so each of its {partitions} partitions has all rows"
            )
    if split == "stride":
        readers = "one loader reads" if partitions == 1 else f"each of its {partitions} partitions reads"
        note = (
            f"{name} does not split itself among workers, so it is split by stride: {readers} all of it. "
            "To read faster, split it by `get_worker_info()`"
        )
    return Findings(Layout(partitions, split or "source", repeats, jumps), note, warning)


class _Reader:
    def __init__(self, feed: Feed, permits: PartitionPermits, published: Mapping[str, float]) -> None:
        self.partition = 0
        self._feed, self._permits, self._published = feed, permits, published
        self._batches = max(3, math.ceil(_ROWS / permits.size))
        self._reader = secrets.randbits(48)

    def ask(self, offset: int = 0, start: int = 0, bookmark: bytes = b"") -> list[Request]:
        """The first batches from a fresh copy of the source, on the next loader."""
        self._reader += 1
        return [
            self._feed.release(
                self._permits.permit(
                    BatchId(0, number, self.partition + offset),
                    self._published,
                    reader=self._reader,
                    bookmark=bookmark,
                    strict=False,
                    probes=True,
                    closes=number == self._batches - 1,
                )
            )
            for number in range(start, self._batches)
        ]

    def reports(self, requests: list[Request]) -> list[Report]:
        """Up to the first batch that fails. Training will meet that in its turn, unless it is the first."""
        reports: list[Report] = []
        for request in requests:
            try:
                self._feed.wait(request)
                self._feed.claim(request)
            except StokerError as error:
                if not request.permit.number or isinstance(error, Starved):
                    raise
                break
            assert request.answer is not None
            reports.append(decode_record(Report, request.answer.worker_state))
        return reports

    def can_jump(self, reports: list[Report]) -> bool:
        marked = [report.bookmark for report in reports[1 : self._batches - 1] if report.bookmark]
        if not marked or not (bookmark := decode_record(Bookmark, marked[-1])).state:
            return False
        after = self.reports(self.ask(start=bookmark.number + 1, bookmark=marked[-1]))
        return bool(after) and after[0].jumped and _digests(after) == _digests(reports[bookmark.number + 1 :])


def _digests(reports: list[Report]) -> list[str]:
    return [decode_record(Bookmark, report.bookmark).digest for report in reports if report.rows]
