"""One partition's rows, for the stages that pass rows on one at a time: map, filter, take and mix."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal

from loader_workers.data.shards._base import Partition, Resumable, Rows
from loader_workers.errors import BadRow, StokerError, explain
from loader_workers.plan.seeds import derive
from loader_workers.store.retries import is_transient
from loader_workers.streams.source import Origin, evaluating

Epoch = Literal["at_least_once", "exactly_once", "endless"]

_GOLDEN_RATIO = 0x9E3779B97F4A7C15
"""Its multiples cover [0, 2**64) evenly, so the weights hold in every batch, and not only on average."""


def apply(function: Callable[[Any], Any], row: Any, rows: Rows) -> Any:
    """Call `function` on the latest row of `rows`. An error that the row causes becomes a `BadRow`."""
    try:
        return function(row)
    except (BadRow, MemoryError):
        raise
    except Exception as error:
        if is_transient(error):  # skipping the row would make the data depend on the network
            error.add_note(f"while working on {rows.where()}")
            raise
        raise BadRow(rows.where(), explain(error)) from error


class StageRows:
    """The base of a stage's rows. By default the cursor is that of the upstream rows."""

    def __init__(self, upstream: Rows) -> None:
        self._upstream = upstream

    def cursor(self) -> Any:
        return self._upstream.cursor()

    def where(self) -> str:
        return self._upstream.where()

    def keep_origins(self) -> None:
        self._upstream.keep_origins()

    def origin(self) -> Origin:
        return self._upstream.origin()

    def close(self) -> None:
        self._upstream.close()


class MappedRows(StageRows):
    def __init__(self, upstream: Rows, function: Callable[[Any], Any]) -> None:
        super().__init__(upstream)
        self._function = function

    def __next__(self) -> Any:
        return apply(self._function, next(self._upstream), self._upstream)


class FilteredRows(StageRows):
    def __init__(self, upstream: Rows, keep: Callable[[Any], Any]) -> None:
        super().__init__(upstream)
        self._keep = lambda row: bool(keep(row))  # so that an array's error in `bool` is a `BadRow` too

    def __next__(self) -> Any:
        while True:
            row = next(self._upstream)
            if apply(self._keep, row, self._upstream):
                return row


class TakenRows(StageRows):
    def __init__(self, upstream: Rows, limit: int, given: int) -> None:
        super().__init__(upstream)
        self._limit, self._given = limit, given

    def __next__(self) -> Any:
        if self._given >= self._limit:
            raise StopIteration
        row = next(self._upstream)
        self._given += 1
        return row

    def cursor(self) -> Any:
        return [self._upstream.cursor(), self._given]


class StridedRows(StageRows):
    """Every `stride`-th row, after skipping `ahead`. Bad rows count too, so each is reported only once."""

    def __init__(self, upstream: Rows, stride: int, ahead: int) -> None:
        super().__init__(upstream)
        self._stride, self._ahead = stride, ahead

    def __next__(self) -> Any:
        while self._ahead:
            try:  # noqa: SIM105, since `suppress` costs more than a row
                next(self._upstream)
            except BadRow:
                pass
            self._ahead -= 1
        self._ahead = self._stride - 1
        return next(self._upstream)

    def cursor(self) -> Any:
        return [self._upstream.cursor(), self._ahead]


class _Passes:
    """One source's rows, pass after pass. Each pass divides the rows among the partitions anew."""

    def __init__(self, source: Resumable, index: int, partition: Partition, cursor: Any) -> None:
        self._source, self._index, self._partition = source, index, partition
        start: Any = cursor or (0, 0, False, None)
        self.finished, self._empty_shares, self._has_given, self._cursor = start
        self.rows: Rows | None = None
        self.keeps_origins = False

    def __next__(self) -> Any:
        """Raises `StopIteration` at the end of each pass."""
        while True:
            self.rows = self.rows or self._open()
            try:
                row = next(self.rows)
            except StopIteration:
                self.close()
                self.rows = self._cursor = None
                if self._has_given or not self.finished:
                    self.finished, self._empty_shares, self._has_given = self.finished + 1, 0, False
                    raise
                # To keep the mix's weights, a partition whose share of a later pass is empty reads the next.
                self._empty_shares += 1
                if self._empty_shares >= self._partition.of:
                    raise StokerError(
                        f"source {self._index + 1} of the mix has no rows; remove it, or give it the weight 0"
                    ) from None
            else:
                self._has_given = True
                return row

    def _open(self) -> Rows:
        number, count, seed = self._partition
        # Shares differ in size. If they did not rotate, the rows of a small share would come more often.
        share = (number + self.finished + self._empty_shares) % count
        partition = Partition(share, count, derive(seed, "mix", self._index, self.finished))
        rows = self._source.open(partition, self._cursor)
        if self.keeps_origins:
            rows.keep_origins()
        return rows

    def cursor(self) -> Any:
        inner = self.rows.cursor() if self.rows else self._cursor
        return [self.finished, self._empty_shares, int(self._has_given), inner]

    def close(self) -> None:
        if self.rows:
            self.rows.close()


class MixedRows:
    """Decides which source gives the next row, and when the epoch ends. An evaluation repeats no source."""

    def __init__(
        self,
        sources: Sequence[Resumable],
        weights: Sequence[float],
        epoch: Epoch,
        partition: Partition,
        cursor: Any,
    ) -> None:
        self._weights, self._epoch = weights, "exactly_once" if evaluating.get() else epoch
        self._first_point = 2 * derive(partition.seed, "mix", partition.number)
        self._given, *cursors = cursor or [0, *[None] * len(sources)]
        self._sources = [_Passes(one, index, partition, cursors[index]) for index, one in enumerate(sources)]
        self._last = self._sources[0]
        self._find_live_sources()

    def _find_live_sources(self) -> None:
        weighted = [pair for pair in zip(self._sources, self._weights, strict=True) if pair[1]]
        unfinished = [pair for pair in weighted if not pair[0].finished]
        over = not unfinished and self._epoch != "endless"
        live = unfinished if over or self._epoch == "exactly_once" else weighted
        self._live = [source for source, _ in live]
        sums = list(itertools.accumulate(weight for _, weight in live))
        self._edges = [int(one / sums[-1] * 2**64) for one in sums]

    def __next__(self) -> Any:
        point = (self._first_point + self._given * _GOLDEN_RATIO) % 2**64
        while self._live:
            self._last = self._live[bisect.bisect(self._edges, point)]
            try:
                row = next(self._last)
            except StopIteration:
                self._find_live_sources()
            else:
                self._given += 1
                return row
        raise StopIteration

    def cursor(self) -> Any:
        return [self._given, *(source.cursor() for source in self._sources)]

    def where(self) -> str:
        return self._last.rows.where() if self._last.rows else "the end of a source of the mix"

    def keep_origins(self) -> None:
        for source in self._sources:
            source.keeps_origins = True

    def origin(self) -> Origin:
        assert self._last.rows is not None
        return self._last.rows.origin()

    def close(self) -> None:
        for source in self._sources:
            source.close()
