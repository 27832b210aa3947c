"""Builds any batch of any partition of one stream. The iterators that it keeps open are only a cache."""

import copy
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any

from loader_workers import context
from loader_workers.errors import BadRow, StokerError, explain
from loader_workers.plan.global_rng import seed_everything
from loader_workers.protocol import messages
from loader_workers.protocol.digests import packed_digests
from loader_workers.protocol.messages import Bookmark, Permit, Report
from loader_workers.protocol.nest import Packed
from loader_workers.sources.partition import Partition

_BOOKMARK_SHARE = 0.03
"""Of a loader's time, at most. Bookmarks only shorten the way back, so their timing changes no batch."""
_IDLE_SECONDS = {True: 300.0, False: 3600.0}
"""Until an unused partition is closed, by whether its source can jump back. Its run has probably ended."""
_MAX_BAD_ROWS = 10_000
"""In one batch. Reading a source that has only bad rows must end."""


class Changed(StokerError):
    """A partition was read again, and gave other rows."""


@dataclass
class _Open:
    partition: Partition
    epoch: int
    used: float
    idle_seconds: float
    next_state: bytes | None = b""
    """The source's state before the next batch, if that is to have a bookmark."""
    bookmark_at: float = 0.0
    state_seconds: float = 0.0
    last_rows: list[Any] | None = None
    error: BaseException | None = None
    """From reading ahead. It belongs to the next batch."""


class PartitionBatches:
    def __init__(
        self,
        copy_source: Callable[[], Any],
        collate: Callable[[Any], Any] | None,
        default_collate: Callable[[Any], Any],
        on_progress: Callable[[], object],
    ) -> None:
        self._copy_source, self._on_progress = copy_source, on_progress
        self._collate, self._is_default = collate or default_collate, not collate
        self._open: dict[tuple[int, int, int], _Open] = {}
        self._failed: dict[tuple[int, int, int], tuple[int, int, str]] = {}  # the epoch, the batch, and why

    def build(
        self, permit: Permit, learned: Any, may_retry: Callable[[Exception], bool]
    ) -> tuple[Packed, Report]:
        # A rank reads at most one epoch ahead.
        key = permit.reading.reader, permit.reading.partition, permit.epoch % 2
        epoch, number, failure = self._failed.get(key, (-1, 0, ""))
        if epoch == permit.epoch and number < permit.number:  # do not read up to the same error again
            raise StokerError(failure)
        self._failed.pop(key, None)
        while True:
            try:
                result = self._build(key, permit, learned)
            except BaseException as error:
                self._close(key)
                if not isinstance(error, Exception):
                    raise
                if isinstance(error, BadRow) or not may_retry(error):
                    self._failed[key] = permit.epoch, permit.number, (failure := _failure(permit, error))
                    raise StokerError(failure) from error
            else:
                if permit.reading.closes:
                    self._close(key)
                return result

    def close(self) -> None:
        for key in list(self._open):
            self._close(key)

    def _build(self, key: tuple[int, int, int], permit: Permit, learned: Any) -> tuple[Packed, Report]:
        reading, found = permit.reading, self._open.get(key)
        if (
            found
            and found.last_rows
            and (found.epoch, found.partition.number - 1) == (permit.epoch, permit.number)
        ):
            rows = copy.deepcopy(found.last_rows[slice(*reading.rows or [None])])
            return self._collated(permit, rows, learned)[0], Report(len(rows), True)
        opened = self._seek(key, permit, learned)
        partition, max_bad = opened.partition, _MAX_BAD_ROWS if permit.may_skip else 0
        if opened.error:
            raise opened.error
        if partition.number < permit.number or not partition.has_batch(max_bad):
            partition.close()
            return Packed(None), Report(0, True, _drain(partition))
        state, rows = opened.next_state, partition.take(max_bad)
        if reading.size == 1:  # a source that makes whole batches may fill the same buffer again
            rows = copy.deepcopy(rows)
        skipped = _drain(partition)
        last = not reading.closes and self._is_last(opened, permit, max_bad)
        if last:
            skipped += _drain(partition)
            opened.last_rows = copy.deepcopy(rows) if reading.keeps_last else None
            partition.close()
        if reading.probes:
            state = state or b""
        if reading.rows:
            rows, state = rows[slice(*reading.rows)], None
        packed, failing = self._collated(permit, rows, learned)
        bookmark = (
            b"" if state is None or not reading.repeats else self._bookmark(opened, permit, packed, state)
        )
        knows_worker = reading.probes and partition.worker.id_was_read
        return packed, Report(len(rows), last, skipped + failing, bookmark, partition.jumped, knows_worker)

    def _is_last(self, opened: _Open, permit: Permit, max_bad: int) -> bool:
        reading, start = permit.reading, monotonic()
        opened.next_state = None
        if reading.probes or start >= opened.bookmark_at:
            opened.next_state = opened.partition.state() if reading.jumps else b""
            opened.bookmark_at, opened.state_seconds = math.inf, monotonic() - start
        try:
            return not opened.partition.has_batch(max_bad)
        except Exception as error:
            opened.error = error
            return False

    def _bookmark(self, opened: _Open, permit: Permit, packed: Packed, state: bytes) -> bytes:
        start = monotonic()
        bookmark = Bookmark(permit.number, _digest(packed), permit.values["published"], state)
        now = monotonic()
        opened.bookmark_at = now + (now - start + opened.state_seconds) * len(self._open) / _BOOKMARK_SHARE
        return messages.encode_record(bookmark)

    def _seek(self, key: tuple[int, int, int], permit: Permit, learned: Any) -> _Open:
        """The partition, open before the permit's batch, or at its end if that comes first."""
        opened = self._open.get(key)
        if opened and (opened.epoch != permit.epoch or opened.partition.number > permit.number):
            opened = None
        if opened:
            opened.used = monotonic()
            if opened.partition.number == permit.number:
                return opened
        data = permit.reading.bookmark
        bookmark = messages.decode_record(Bookmark, data) if data else None
        bookmark = bookmark if bookmark and bookmark.number < permit.number else None
        if bookmark and bookmark.state and (not opened or opened.partition.number < bookmark.number):
            with suppress(Exception):  # reading from the start shows whether it is the state that is at fault
                opened = self._reopen(key, permit, learned, bookmark)
                self._read_up_to(bookmark.number + 1, opened, permit, learned, bookmark)
                bookmark = None
            opened = None if bookmark else opened
        opened = opened or self._reopen(key, permit, learned, None)
        self._read_up_to(permit.number, opened, permit, learned, bookmark if permit.reading.strict else None)
        return opened

    def _read_up_to(
        self, number: int, opened: _Open, permit: Permit, learned: Any, bookmark: Bookmark | None
    ) -> None:
        """Nothing is collated but the bookmark's batch. Bad rows were counted when they were first read."""
        partition = opened.partition
        if opened.error:
            raise opened.error
        while partition.number < number and partition.has_batch(math.inf):
            rows, opened.next_state, opened.bookmark_at = partition.take(math.inf), None, 0.0
            partition.bad_rows.clear()
            self._on_progress()
            if bookmark and bookmark.number + 1 == partition.number:
                values = permit.values | {"published": bookmark.published}
                earlier = permit._replace(number=bookmark.number, values=values, may_skip=True)
                seed = messages.partition_seed(permit.reading, permit.epoch, bookmark.number)
                if _digest(self._collated(earlier._replace(seed=seed), rows, learned)[0]) != bookmark.digest:
                    raise Changed(f"its batch {bookmark.number} is not what it was")
        if bookmark and partition.number <= bookmark.number:
            raise Changed(f"it now ends before its batch {bookmark.number}")

    def _reopen(
        self, key: tuple[int, int, int], permit: Permit, learned: Any, start: Bookmark | None
    ) -> _Open:
        now = monotonic()
        for unused in [
            key,
            *(other for other, one in self._open.items() if now - one.used > one.idle_seconds),
        ]:
            self._close(unused)
        partition = Partition(self._copy_source(), permit.reading, permit.epoch, learned, start)
        self._open[key] = _Open(partition, permit.epoch, now, _IDLE_SECONDS[permit.reading.jumps])
        return self._open[key]

    def _close(self, key: tuple[int, int, int]) -> None:
        if opened := self._open.pop(key, None):
            opened.partition.close()

    def _collated(self, permit: Permit, rows: list[Any], learned: Any) -> tuple[Packed, list[str]]:
        """The batch, and the names of the rows that had to be left out of it."""

        def collate(some: list[Any]) -> Packed:
            if not self._is_default:
                seed_everything(permit.seed)
                some = copy.deepcopy(some) if permit.may_skip else some  # it may change them, and then fail
            return Packed(self._collate(some), strict=True)

        def fails_alone(row: Any) -> bool:
            with suppress(Exception):
                collate([row])
                return False
            return True

        token = context.active.set(
            context.Context(permit.seed, permit.epoch, permit.values["published"], learned)
        )
        try:
            return collate(rows), []
        except Exception:
            if not permit.may_skip or not (bad := [at for at, row in enumerate(rows) if fails_alone(row)]):
                raise
            good = [row for at, row in enumerate(rows) if at not in bad]
            return collate(good) if good else Packed(None), [_name(permit, at, rows[at]) for at in bad]
        finally:
            context.active.reset(token)


def _drain(partition: Partition) -> list[str]:
    names, partition.bad_rows = [error.where for error in partition.bad_rows], []
    return names


def _name(permit: Permit, at: int, row: Any) -> str:
    if isinstance(row, Mapping) and isinstance(row.get("__key__"), str):
        return row["__key__"]
    reading = permit.reading
    return f"row {permit.number * reading.size + at} in partition {reading.partition} in epoch {permit.epoch}"


def _digest(packed: Packed) -> str:
    return messages.digest(ascii(sorted(packed_digests(packed).items())).encode())


def _failure(permit: Permit, error: Exception) -> str:
    reading = permit.reading
    if isinstance(error, Changed):
        return (
            f"partition {reading.partition} of {permit.stream} was read again to get back to its batch "
            f"{permit.number}, and {error}. Either the data or its code has changed, or the source does not "
            "repeat itself and needs a seed. To go on regardless, turn check_batches off "
            "(--loaders.check_batches false)"
        )
    failure = f"{permit} failed: {explain(error)}"
    if not permit.number and reading.partition and not reading.stride and not isinstance(error, StokerError):
        failure += (
            f"\nIf the source has fewer shards than its {reading.partitions} partitions, give it fewer with "
            "--batch.partitions, or with partitions= in its Stream or BatchQueue"
        )
    return failure
