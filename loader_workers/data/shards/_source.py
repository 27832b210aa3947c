"""The stages that any source of rows offers."""

from __future__ import annotations

import copy
import hashlib
import math
import numbers
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self, get_args

from loader_workers.data.shards._base import Partition, Resumable, Rows
from loader_workers.data.shards._packing import PackedRows
from loader_workers.data.shards._stages import (
    Epoch,
    FilteredRows,
    MappedRows,
    MixedRows,
    StridedRows,
    TakenRows,
)
from loader_workers.data.shards._tokenizer import Tokenizer, add_tokens
from loader_workers.errors import StokerError
from loader_workers.plan.seeds import derive


class Source(Resumable):
    """`Shards`, or a stage after it. Each method returns a new source, and reads nothing."""

    _calls_user_code = False
    """Whether a stage runs the user's code, which may draw from the global random generators."""

    def map(self, function: Callable[[Any], Any]) -> Source:
        """`function(row)` in place of each row. It must keep nothing from one row to the next."""
        return _Each(self, "map", MappedRows, function)

    def filter(self, function: Callable[[Any], Any]) -> Source:
        """The rows for which `function(row)` is true."""
        return _Each(self, "filter", FilteredRows, function)

    def take(self, count: int) -> Source:
        """At most `count` rows an epoch: an equal number from the start of each partition."""
        return _Take(self, _whole_number(count, 1, "take's count"))

    def tokenize(self, tokenizer: Any = None, field: str = "text") -> Source:
        """Adds `tokens` to each row: the ids of its `field`, and then the token that ends a document.

        `tokenizer` is a `Tokenizer`, or what one is made from. A field that holds ids is used as it is.
        """
        tokenizer = tokenizer if isinstance(tokenizer, Tokenizer) else Tokenizer(tokenizer)
        name = f"tokenize {field} {tokenizer.fingerprint()}"
        stage = _Each(self, name, MappedRows, partial(add_tokens, tokenizer, field))
        stage._calls_user_code = self._calls_user_code or tokenizer.size is None
        return stage

    def pack(self, length: int, *, overlap: bool = False) -> Source:
        """Joins the rows' `tokens` end to end, and cuts them into dicts of three arrays of `length`.

        `tokens` has the ids. `documents` numbers the row's documents from 1, and is 0 at padding, which
        fills a partition's last row. `positions` counts from 0 in each document.

        With `overlap`, a row starts with the previous row's last token, and the first row with padding.
        Each token is then in `tokens[1:]`, the targets of a language model, exactly once.
        """
        return _Pack(self, _whole_number(length, 1 + bool(overlap), "pack's length"), bool(overlap))

    def _spread(self) -> Source:
        """The same rows, shared by all partitions even if there are fewer shards."""
        return _Strided(self, "strided")


def mix(
    sources: Sequence[Source], weights: Sequence[float] | None = None, *, epoch: Epoch = "at_least_once"
) -> Source:
    """Rows of several sources, in proportion to `weights` (default: equal), whatever their sizes.

    A source that runs out starts again, with a new shuffle. The epoch ends when every row has come
    `"at_least_once"`, or is `"endless"`. With `"exactly_once"` a source that runs out drops out.
    """
    if not isinstance(sources, Sequence) or not sources:
        raise StokerError("mix takes a list of one or more sources")
    for number, source in enumerate(sources, 1):
        if not isinstance(source, Source):
            raise StokerError(
                f"source {number} of the mix is a {type(source).__name__}, not Shards or a stage"
            )
    weights = [1] * len(sources) if weights is None else list(weights)
    if len(weights) != len(sources):
        raise StokerError(f"{len(weights)} weights cannot mix {len(sources)} sources; give one each")
    if not all(isinstance(one, numbers.Real) and 0 <= one < math.inf for one in weights) or not any(weights):
        raise StokerError(f"weights must be finite, not negative and not all zero: {weights}")
    if epoch not in get_args(Epoch):
        raise StokerError(f"a mix's epoch is one of {', '.join(get_args(Epoch))}, not {epoch!r}")
    return _Mix([source._spread() for source in sources], [float(one) for one in weights], epoch)


class _Stage(Source):
    def __init__(self, upstream: Source, settings: str) -> None:
        super().__init__()
        self._upstream, self._settings = upstream, settings
        self._seed, self._calls_user_code = upstream._seed, upstream._calls_user_code
        self._split_by_rank = upstream._split_by_rank

    def fingerprint(self) -> str:
        return _digest(self._upstream.fingerprint(), self._settings)

    @property
    def num_shards(self) -> int:
        return self._upstream.num_shards

    def _spread(self) -> Source:
        """The stride goes before the stages, so that they work on each row only once."""
        spread = copy.copy(self)
        spread._upstream = self._upstream._spread()
        return spread

    def _share(self, rank: int, ranks: int) -> Self:
        share = copy.copy(self)
        share._upstream = self._upstream._share(rank, ranks)
        return share


class _Each(_Stage):
    def __init__(
        self, upstream: Source, settings: str, rows: Callable[..., Rows], function: Callable[[Any], Any]
    ) -> None:
        if not callable(function):
            raise StokerError(f"{settings} takes a function of one row, not {function!r:.60}")
        super().__init__(upstream, settings)
        self._rows, self._function, self._calls_user_code = rows, function, True

    def open(self, partition: Partition, cursor: Any = None) -> Rows:
        return self._rows(self._upstream.open(partition, cursor), self._function)


class _Take(_Stage):
    def __init__(self, upstream: Source, count: int) -> None:
        super().__init__(upstream, f"take {count}")
        self._count = count

    def open(self, partition: Partition, cursor: Any = None) -> Rows:
        before, given = cursor or (None, 0)
        limit = len(range(partition.number, self._count, partition.of))
        return TakenRows(self._upstream.open(partition, before), limit, given)

    def _share(self, rank: int, ranks: int) -> Self:
        share = super()._share(rank, ranks)
        if self._split_by_rank:
            share._count = len(range(rank, self._count, ranks))
        return share


class _Pack(_Stage):
    def __init__(self, upstream: Source, length: int, overlap: bool) -> None:
        super().__init__(upstream, f"pack {length} {overlap}")
        self._length, self._overlap = length, overlap

    def open(self, partition: Partition, cursor: Any = None) -> Rows:
        seed = derive(partition.seed, "pack", partition.number) if self._calls_user_code else None
        documents = self._upstream.open(partition, cursor[0] if cursor else None)
        return PackedRows(documents, self._length, self._overlap, seed, cursor)


class _Strided(_Stage):
    """With more partitions than shards, several partitions read one shard, and keep its rows in turn."""

    def open(self, partition: Partition, cursor: Any = None) -> Rows:
        shares = max(min(self.num_shards, partition.of), 1)
        turn, share = divmod(partition.number, shares)
        before, ahead = cursor or (None, turn)
        rows = self._upstream.open(Partition(share, shares, partition.seed), before)
        return StridedRows(rows, len(range(share, partition.of, shares)), ahead)


class _Mix(Source):
    def __init__(self, sources: list[Source], weights: list[float], epoch: Epoch) -> None:
        super().__init__()
        self._sources, self._weights, self._ending = sources, weights, epoch
        self._calls_user_code = any(source._calls_user_code for source in sources)
        if all(source._seed is not None for source in sources):
            self._seed = 0  # each source adds its own seed
        splits = {source._split_by_rank for source in sources}
        self._split_by_rank = None if None in splits else True in splits

    def open(self, partition: Partition, cursor: Any = None) -> Rows:
        return MixedRows(self._sources, self._weights, self._ending, partition, cursor)

    def fingerprint(self) -> str:
        return _digest("mix", self._weights, self._ending, *(one.fingerprint() for one in self._sources))

    @property
    def num_shards(self) -> int:
        return max(one.num_shards for one, weight in zip(self._sources, self._weights, strict=True) if weight)

    def _spread(self) -> Source:
        return self

    def _share(self, rank: int, ranks: int) -> Self:
        share = copy.copy(self)
        share._sources = [source._share(rank, ranks) for source in self._sources]
        return share


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _whole_number(value: Any, least: int, name: str) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise StokerError(f"{name} must be a whole number from {least} up, not {value!r}")
    return int(value)
