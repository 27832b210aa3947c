"""One partition's rows of a mix: which source gives the next row, and when each source starts again."""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from typing import Any, Literal, NamedTuple

from loader_workers.data.shards._base import UNTOLD, Mark, Partition, Resumable, Rows
from loader_workers.errors import BadRow, StokerError
from loader_workers.plan.seeds import derive
from loader_workers.streams.source import Origin

Epoch = Literal["at_least_once", "exactly_once", "endless"]

_GOLDEN_RATIO = 0x9E3779B97F4A7C15
"""Its multiples cover [0, 2**64) evenly, so the weights hold in every batch, and not only on average."""


class Debt(NamedTuple):
    """How a source of a mix goes on after an amendment."""

    passes: Sequence[Any] = ()
    """The leftovers of the passes that were under way, which come first. Partitions differ in their pass."""
    owed: int = 1
    """How many passes the source must finish until all its rows have come in this epoch."""


def debt_of(partition: Partition, source: int) -> Debt:
    return partition.leftover[source] if partition.leftover else Debt()


def pass_of(partition: Partition, weights: Sequence[float], source: int, number: int) -> Partition:
    """What a partition of a mix reads in one pass over a source. Each pass divides the rows anew."""
    leftovers = debt_of(partition, source).passes
    return partition._replace(
        # Shares differ in size. If they did not rotate, the rows of a small share would come more often.
        number=(partition.number + number) % partition.of,
        seed=derive(partition.seed, "mix", source, number),
        share=(partition.share or 1) * weights[source] / sum(weights),
        leftover=leftovers[number] if number < len(leftovers) else None,
    )


def title_of(name: str | int) -> str:
    """For messages. The sources of a list have their positions for names."""
    return f"source {name + 1}" if isinstance(name, int) else f"source {name}"


class _Passes:
    """One source's rows, pass after pass."""

    def __init__(
        self,
        name: str | int,
        source: Resumable,
        index: int,
        weights: Sequence[float],
        partition: Partition,
        cursor: Any,
    ) -> None:
        self.name, self._source, self._index, self._weights = name, source, index, weights
        self._partition, self._owed = partition, debt_of(partition, index).owed
        start: Any = cursor or (0, 0, False, None)
        self.finished, self._empty_shares, self._has_given, self._cursor = start
        self.rows: Rows | None = None
        self.keeps_origins = False
        self._given = 0  # since `drawn` was called

    @property
    def is_owed(self) -> bool:
        return self.finished < self._owed

    def __next__(self) -> Any:
        """Raises `StopIteration` at the end of each pass."""
        while True:
            self.rows = self.rows or self._open()
            try:
                row = next(self.rows)
            except StopIteration:
                self.close()
                self.rows = self._cursor = None
                if self._ends_pass():
                    self.finished, self._has_given = self.finished + 1, False
                    raise
            else:
                self._has_given = True
                self._given += 1
                return row

    def _ends_pass(self) -> bool:
        """Whether the end of this partition's share ends its pass.

        It does, except in the first order, where an empty share of a later pass leads on to the next share.
        """
        if self._has_given or self.is_owed:
            self._empty_shares = 0
            return True
        self._empty_shares += 1
        if self._empty_shares >= self._partition.of:
            if self._partition.order == 1 or not self._has_a_row():
                raise StokerError(
                    f"{title_of(self.name)} of the mix has no rows; remove it, or give it the weight 0"
                ) from None
            self._empty_shares = 0
        return self._partition.order > 1

    def _has_a_row(self) -> bool:
        with closing(self._source.open(self._pass()._replace(number=0, of=1, leftover=None))) as rows:
            while True:
                try:
                    with suppress(BadRow):
                        next(rows)
                        return True
                except StopIteration:
                    return False

    def _pass(self) -> Partition:
        return pass_of(self._partition, self._weights, self._index, self.finished)

    def _open(self) -> Rows:
        partition = self._pass()
        if partition.order == 1:
            partition = partition._replace(number=(partition.number + self._empty_shares) % partition.of)
        rows = self._source.open(partition, self._cursor)
        if self.keeps_origins:
            rows.keep_origins()
        return rows

    def cursor(self) -> Any:
        inner = self.rows.cursor() if self.rows else self._cursor
        return [self.finished, self._empty_shares, int(self._has_given), inner]

    def mark(self, cut: int) -> Mark:
        if self._partition.order == 1 and self._empty_shares:
            return UNTOLD
        if self.rows:
            return self.rows.mark(cut)
        return False if self._cursor is None else None

    def drawn(self) -> tuple[int, int]:
        given, self._given = self._given, 0
        return given, self.finished + self._has_given

    def close(self) -> None:
        if self.rows:
            self.rows.close()


class MixedRows:
    """Decides which source gives the next row, and when the epoch ends. An evaluation repeats no source."""

    def __init__(
        self,
        sources: Mapping[Any, Resumable],
        weights: Sequence[float],
        epoch: Epoch,
        partition: Partition,
        cursor: Any,
    ) -> None:
        self._weights, self._epoch = weights, "exactly_once" if partition.evaluates else epoch
        self._first_point = 2 * derive(partition.seed, "mix", partition.number)
        self._given, *cursors = cursor or [0, *[None] * len(sources)]
        self._sources = [
            _Passes(name, source, index, weights, partition, cursors[index])
            for index, (name, source) in enumerate(sources.items())
        ]
        self._last = self._sources[0]
        self._find_live_sources()

    def _find_live_sources(self) -> None:
        weighted = [pair for pair in zip(self._sources, self._weights, strict=True) if pair[1]]
        owed = [pair for pair in weighted if pair[0].is_owed]
        over = not owed and self._epoch != "endless"
        live = owed if over or self._epoch == "exactly_once" else weighted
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

    @property
    def source(self) -> str:
        """The name of the last row's source."""
        return str(self._last.name)

    def cursor(self) -> Any:
        return [self._given, *(source.cursor() for source in self._sources)]

    def mark(self, cut: int) -> Mark:
        marks = [source.mark(cut if source is self._last else 0) for source in self._sources]
        return {"finished": [source.finished for source in self._sources], "sources": marks}

    def tokens_taken(self) -> int:
        assert self._last.rows is not None
        return self._last.rows.tokens_taken()

    def drawn(self) -> list[int]:
        return [number for source in self._sources for number in source.drawn()]

    def where(self) -> str:
        return self._last.rows.where() if self._last.rows else "the end of a source of the mix"

    def keep_origins(self) -> None:
        for source in self._sources:
            source.keeps_origins = True

    def origin(self) -> Origin:
        assert self._last.rows is not None
        origin, name = self._last.rows.origin(), self._last.name
        return _from_source(name, origin) if isinstance(name, str) else origin

    def close(self) -> None:
        for source in self._sources:
            source.close()


def _from_source(name: str, origin: Origin) -> Origin:
    if isinstance(origin, list):
        return [_from_source(name, document) for document in origin]
    return lambda: {"source": name} | origin()
