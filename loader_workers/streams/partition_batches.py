"""Builds any batch of any partition of one stream. The iterators that it keeps open are only a cache."""

import copy
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic, thread_time
from typing import Any

from loader_workers import context, migrations
from loader_workers.errors import BadRow, StokerError, explain
from loader_workers.plan.partitioned import EPOCH_MARK
from loader_workers.protocol import messages
from loader_workers.protocol.digests import packed_digests
from loader_workers.protocol.messages import Bookmark, Permit, Report
from loader_workers.protocol.nest import Packed
from loader_workers.randomness.global_rng import seed_everything
from loader_workers.streams.partition import OpenPartition, RawBatch
from loader_workers.streams.resumable import SEED_CURE, next_shortcut_time
from loader_workers.streams.source import Terms, active_terms

_IDLE_SECONDS = {"jumps": 300.0, "repeats": 3600.0, "lost": 86_400.0}
"""Until an unused partition is closed, since its run has probably ended. A costlier way back earns more."""
_MAX_BAD_ROWS = 10_000
"""In one batch. Reading a source that has only bad rows must end."""

UNCHECKED = "turn check_batches off (--loaders.check_batches false)"

Key = tuple[int, int, int]
"""A reader, a partition, and whether the epoch is odd: a rank reads at most one epoch ahead."""


class OtherRows(StokerError):
    """A partition was read again, and gave other rows."""


class NoWayBack(StokerError):
    """A partition that does not repeat itself would have to be read again."""


@dataclass
class _Entry:
    partition: OpenPartition
    used: float
    idle_seconds: float
    kept: dict[int, list[Any]] = field(default_factory=dict)
    """The rows of its last batches, by their numbers."""


class PartitionBatches:
    def __init__(
        self,
        copy_source: Callable[[], Any],
        collate: Callable[[Any], Any] | None,
        default_collate: Callable[[Any], Any],
        on_progress: Callable[[], object],
        is_transient: Callable[[Exception], bool],
    ) -> None:
        self._copy_source, self._on_progress, self._is_transient = copy_source, on_progress, is_transient
        self._collate, self._is_default = collate or default_collate, not collate
        self._open: dict[Key, _Entry] = {}
        self._failed: dict[Key, tuple[int, int, str]] = {}  # the epoch, the batch, and why

    def build(
        self, permit: Permit, learned: Any, may_retry: Callable[[Exception], bool]
    ) -> tuple[Packed, Report]:
        """A batch also fails if the next row does, since it is then unknown whether the batch is the last."""
        key = permit.reading.reader, permit.reading.partition, permit.epoch % 2
        epoch, number, failure = self._failed.get(key, (-1, 0, ""))
        if epoch == permit.epoch and number < permit.number:  # do not read up to the same error again
            raise StokerError(failure)
        self._failed.pop(key, None)
        while True:
            token = active_terms.set(_terms_of(permit))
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
                if permit.reading.then_close:
                    self._close(key)
                return result
            finally:
                active_terms.reset(token)

    def close(self) -> None:
        for key in list(self._open):
            self._close(key)

    def _build(self, key: Key, permit: Permit, learned: Any) -> tuple[Packed, Report]:
        reading, entry = permit.reading, self._open.get(key)
        wanted = slice(*reading.rows or [None])
        if reading.rows and entry and entry.partition.epoch == permit.epoch and permit.number in entry.kept:
            rows = copy.deepcopy(entry.kept[permit.number][wanted])
            return self._collated(permit, rows, learned)[0], Report(len(rows), False)
        entry = self._seek(key, permit, learned)
        partition = entry.partition
        batch, rows_after = self._take(partition, permit)
        knows_worker = partition.knows_worker
        if not (batch.rows or permit.number or reading.repeats) and reading.partitions == 1:
            raise StokerError(
                "the source has no rows this time. If it remembers the rows that it has given, as to drop "
                "duplicates, have it start afresh in the `__iter__` of an IterableDataset"
            )
        if rows_after < reading.kept_rows and batch.rows:
            entry.kept[permit.number] = copy.deepcopy(batch.rows)  # the collate function may change them
        if not rows_after:
            partition.close()
        rows = batch.rows[wanted]
        packed, failing = self._collated(permit, rows, learned) if rows else (Packed(None), [])
        has_bookmark = batch.wants_bookmark and rows and not reading.rows
        return packed, Report(
            len(rows),
            not rows_after,
            [*(error.where for error in batch.bad_rows), *(_name(permit, at, rows[at]) for at in failing)],
            self._bookmark(partition, permit, packed, batch) if has_bookmark else b"",
            partition.jumped,
            knows_worker,
            partition.has_drawn,
            *batch.mark,
        )

    def _take(self, partition: OpenPartition, permit: Permit) -> tuple[RawBatch, int]:
        rows_ahead = permit.reading.kept_rows or 1
        batch, rows_after = partition.take(rows_ahead, _MAX_BAD_ROWS if permit.may_skip else 0)
        if batch.bad_rows and not permit.may_skip:  # they were read ahead on the way here
            raise batch.bad_rows[0]
        return batch, rows_after

    def _bookmark(self, partition: OpenPartition, permit: Permit, packed: Packed, batch: RawBatch) -> bytes:
        start = thread_time()  # by the clock, a wait for the source's threads would count too
        bookmark = Bookmark(permit.number, _digest(packed), permit.values["published"], batch.state)
        seconds = thread_time() - start + batch.state_seconds
        partition.bookmark_at = next_shortcut_time(seconds * len(self._open))
        return messages.encode_record(bookmark)

    def _seek(self, key: Key, permit: Permit, learned: Any) -> _Entry:
        """The partition, open before the permit's batch, or at its end if that comes first."""
        entry = self._open.get(key)
        if entry and (entry.partition.epoch != permit.epoch or entry.partition.number > permit.number):
            entry = None
        if entry and entry.partition.number == permit.number:
            entry.used = monotonic()
            return entry
        reading, data = permit.reading, permit.reading.bookmark
        is_midway = (permit.number or reading.rows) and not (entry and entry.partition.is_finished)
        if is_midway and reading.strict and not reading.repeats:
            raise NoWayBack
        bookmark = messages.decode_record(Bookmark, data) if data else None
        if bookmark and not (entry.partition.number if entry else 0) <= bookmark.number < permit.number:
            bookmark = None
        if bookmark and bookmark.state:
            entry = self._jump(key, permit, learned, bookmark)
            bookmark = None if entry else bookmark
        entry = entry or self._reopen(key, permit, learned, None)
        self._read_up_to(permit.number, entry, permit, learned, bookmark if reading.strict else None)
        if reading.strict and permit.values.get("mark", entry.partition.mark) != entry.partition.mark:
            raise OtherRows("the batches before that one have other rows than they had")
        return entry

    def _jump(self, key: Key, permit: Permit, learned: Any, bookmark: Bookmark) -> _Entry | None:
        """Take the bookmark's shortcut, to just after its batch. None if the shortcut leads elsewhere."""
        try:
            entry = self._reopen(key, permit, learned, bookmark)
            self._read_up_to(bookmark.number + 1, entry, permit, learned, bookmark)
        except Exception as error:  # reading from the start will show if the data is at fault
            if self._is_transient(error):
                raise
            return None
        return entry

    def _read_up_to(
        self, number: int, entry: _Entry, permit: Permit, learned: Any, bookmark: Bookmark | None
    ) -> None:
        """Nothing is collated but the bookmark's batch. Bad rows were counted when they were first read."""
        partition = entry.partition
        while partition.number < number:
            partition.bookmark_at = math.inf
            if not (rows := partition.take(1, _MAX_BAD_ROWS)[0].rows):
                break
            self._on_progress()
            if bookmark and bookmark.digest and bookmark.number + 1 == partition.number:
                values = permit.values | {"published": bookmark.published}
                seed = messages.partition_seed(permit.reading, permit.epoch, bookmark.number)
                earlier = permit._replace(number=bookmark.number, seed=seed, values=values, may_skip=True)
                if _digest(self._collated(earlier, rows, learned)[0]) != bookmark.digest:
                    raise OtherRows(f"its batch {bookmark.number} is not what it was")
        if bookmark and partition.number <= bookmark.number:
            raise OtherRows(f"it now ends before its batch {bookmark.number}")
        partition.bookmark_at, entry.used = 0.0, monotonic()

    def _reopen(self, key: Key, permit: Permit, learned: Any, start: Bookmark | None) -> _Entry:
        now = monotonic()
        idle = [other for other, entry in self._open.items() if now - entry.used > entry.idle_seconds]
        for unwanted in key, *idle:
            self._close(unwanted)
        partition = OpenPartition(self._copy_source(), permit, learned, start)
        way_back = "jumps" if permit.reading.jumps else "repeats" if permit.reading.repeats else "lost"
        self._open[key] = _Entry(partition, now, _IDLE_SECONDS[way_back])
        return self._open[key]

    def _close(self, key: Key) -> None:
        if entry := self._open.pop(key, None):
            entry.partition.close()

    def _collated(self, permit: Permit, rows: list[Any], learned: Any) -> tuple[Packed, list[int]]:
        """The batch, and the indices of the rows that had to be left out of it."""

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
            return collate(good) if good else Packed(None), bad
        finally:
            context.active.reset(token)


def _terms_of(permit: Permit) -> Terms:
    values = permit.values
    order = migrations.shards_order(values)
    return Terms(order, "evaluates" in values, "marks" in values, values.get("leftover", b""))


def _name(permit: Permit, at: int, row: Any) -> str:
    if isinstance(row, Mapping) and isinstance(row.get("__key__"), str):
        return row["__key__"]
    reading = permit.reading
    return (
        f"row {permit.number * reading.size + at} in partition {reading.partition}{EPOCH_MARK}{permit.epoch}"
    )


def _digest(packed: Packed) -> str:
    return messages.digest(ascii(sorted(packed_digests(packed).items())).encode())


def _failure(permit: Permit, error: Exception) -> str:
    reading = permit.reading
    if isinstance(error, OtherRows):
        amend = "To go on with a change, give --amend with a new label. " * ("marks" in permit.values)
        return (
            f"partition {reading.partition} of {permit.stream} was read again to get back to its batch "
            f"{permit.number}, and {error}. Either the data or its code has changed, or the source does not "
            f"repeat itself and needs a seed. {amend}To go on regardless, {UNCHECKED}"
        )
    if isinstance(error, NoWayBack):
        return (
            f"there is no way back to {permit} after a resume, a loader's death or an I/O error, since the "
            "source gave other rows when it was read again. To go on, though this epoch may then repeat or "
            f"miss rows, {UNCHECKED}. To make such stops exact, {SEED_CURE}"
        )
    failure = f"{permit} failed: {explain(error)}"
    if "init_process_group" in str(error):
        failure += "\nA partition sees no rank. Leave out the split by rank, since the ranks share the stream"
    elif (
        not permit.number and reading.partition and not reading.stride and not isinstance(error, StokerError)
    ):
        failure += (
            f"\nIf the source has fewer shards than its {reading.partitions} partitions, give it fewer with "
            "--batch.partitions, or with partitions= in its Stream or BatchQueue"
        )
    return failure
