"""The stages that any source of rows offers."""

from __future__ import annotations

import copy
import hashlib
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self, get_args

from loader_workers.data.shards._base import Partition, Resumable, Rows
from loader_workers.data.shards._carried import load_carried
from loader_workers.data.shards._mixing import Epoch, MixedRows, title_of
from loader_workers.data.shards._outline import MixOutline, Outline, StageOutline, dump_outline, leaves
from loader_workers.data.shards._packing import PackedRows
from loader_workers.data.shards._stages import FilteredRows, LabelledRows, MappedRows, StridedRows, TakenRows
from loader_workers.data.shards._tokenizer import Tokenizer, add_tokens
from loader_workers.errors import StokerError
from loader_workers.plan.seeds import derive


class Source(Resumable):
    """`Shards`, or a stage after it. Each method returns a new source, and reads nothing."""

    _calls_user_code = False
    """Whether a stage runs the user's code, which may draw from the global random generators."""

    def map(self, function: Callable[[Any], Any]) -> Source:
        """`function(row)` in place of each row. It must keep nothing from one row to the next."""
        return _Each(self, "map", [], MappedRows, function)

    def filter(self, function: Callable[[Any], Any]) -> Source:
        """The rows for which `function(row)` is true."""
        return _Each(self, "filter", [], FilteredRows, function)

    def take(self, count: int) -> Source:
        """At most `count` rows an epoch: an equal number from the start of each partition."""
        return _Take(self, _whole_number(count, 1, "take's count"))

    def tokenize(self, tokenizer: Any = None, field: str = "text") -> Source:
        """Adds `tokens` to each row: the ids of its `field`, and then the token that ends a document.

        `tokenizer` is a `Tokenizer`, or what one is made from. A field that holds ids is used as it is.
        """
        tokenizer = tokenizer if isinstance(tokenizer, Tokenizer) else Tokenizer(tokenizer)
        arguments = [field, tokenizer.fingerprint()]
        stage = _Each(self, "tokenize", arguments, MappedRows, partial(add_tokens, tokenizer, field))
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

    @property
    def _most_shards(self) -> int:
        """`num_shards` for a stage, whose work is worth sharing even if some files are then read twice."""
        return self.num_shards

    def _outline(self, with_heads: bool = False) -> Outline:
        """Only `with_heads` reads any file."""
        raise NotImplementedError

    def _dump_outline(self) -> bytes:
        return dump_outline(self._outline(with_heads=True))

    def _functions(self) -> str:
        """A hash of the stages' functions, which the fingerprint leaves out."""
        return _digest(
            *((stage.code, stage.values) for leaf in leaves(self._outline()) for stage in leaf.stages)
        )

    def _read_leftover(self, data: bytes) -> Any:
        return load_carried(data).leftover

    def _as_in(self, outline: Outline) -> Source:
        """This source with the files, sources, weights and lengths that it once had, if it still has them."""
        return self


def mix(
    sources: Sequence[Source] | Mapping[str, Source],
    weights: Sequence[float] | Mapping[str, float] | None = None,
    *,
    epoch: Epoch = "at_least_once",
    source_field: str | None = None,
) -> Source:
    """Rows of several sources, in proportion to `weights` (default: equal), whatever their sizes.

    Give the sources and the weights as dicts by name, or as lists. With `source_field`, each row gets a field
    of that name, which holds its source's name or position.

    A source that runs out starts again, with a new shuffle. The epoch ends when every row has come
    `"at_least_once"`, or is `"endless"`. With `"exactly_once"` a source that runs out drops out.
    """
    if not isinstance(sources, Sequence | Mapping) or not sources:
        raise StokerError("mix takes a list of one or more sources, or a dict of them by name")
    named: dict[Any, Source] = dict(sources) if isinstance(sources, Mapping) else dict(enumerate(sources))
    for name, source in named.items():
        if isinstance(sources, Mapping) and not (isinstance(name, str) and name.isprintable() and name):
            raise StokerError(f"the sources of a mix need words for names, not {name!r}")
        if not isinstance(source, Source):
            raise StokerError(
                f"{title_of(name)} of the mix is a {type(source).__name__}, not Shards or a stage"
            )
    if epoch not in get_args(Epoch):
        raise StokerError(f"a mix's epoch is one of {', '.join(get_args(Epoch))}, not {epoch!r}")
    spread = {name: source._spread() for name, source in named.items()}
    return _Mix(spread, _weights_of(list(named), weights), epoch, source_field)


def _weights_of(names: list[Any], weights: Any) -> list[float]:
    if isinstance(weights, Mapping):
        if set(weights) != set(names):
            raise StokerError(f"the mix has the sources {names}, but weights for {list(weights)}")
        weights = [weights[name] for name in names]
    weights = [1] * len(names) if weights is None else list(weights)
    if len(weights) != len(names):
        raise StokerError(f"{len(weights)} weights cannot mix {len(names)} sources; give one each")
    are_finite = all(isinstance(one, numbers.Real) and 0 <= float(one) < math.inf for one in weights)
    if not are_finite or not any(weights):
        raise StokerError(f"weights must be finite, not negative and not all zero: {weights}")
    return [float(one) for one in weights]


class _Stage(Source):
    def __init__(self, upstream: Source, kind: str, *arguments: Any) -> None:
        super().__init__()
        self._upstream, self._kind, self._arguments = upstream, kind, arguments
        self._seed, self._calls_user_code = upstream._seed, upstream._calls_user_code
        self._split_by_rank = upstream._split_by_rank

    def fingerprint(self) -> str:
        return _digest(self._upstream.fingerprint(), " ".join(map(str, [self._kind, *self._arguments])))

    @property
    def num_shards(self) -> int:
        return self._upstream._most_shards

    def _outline(self, with_heads: bool = False) -> Outline:
        outline = self._upstream._outline(with_heads)
        return outline._replace(stages=[*outline.stages, self._own_outline()])

    def _own_outline(self) -> StageOutline:
        return StageOutline(self._kind, list(self._arguments))

    def _as_in(self, outline: Outline) -> Source:
        """A stage that has been added since is left out."""
        stages = outline.stages
        is_surplus = len(self._upstream._outline().stages) >= len(stages)
        if not stages or (is_surplus and not self._own_outline().is_like(stages[-1])):
            return self._upstream._as_in(outline)
        return self._after(self._upstream._as_in(outline._replace(stages=stages[:-1])))

    def _after(self, upstream: Source) -> Self:
        """This stage on other rows."""
        stage = copy.copy(self)
        stage._upstream = upstream
        return stage

    def _spread(self) -> Source:
        """The stride goes before the stages, so that they work on each row only once."""
        return self._after(self._upstream._spread())

    def _share(self, rank: int, ranks: int) -> Self:
        return self._after(self._upstream._share(rank, ranks))


class _Each(_Stage):
    def __init__(
        self,
        upstream: Source,
        kind: str,
        arguments: list[str],
        rows: Callable[..., Rows],
        function: Callable[[Any], Any],
    ) -> None:
        if not callable(function):
            raise StokerError(f"{kind} takes a function of one row, not {function!r:.60}")
        super().__init__(upstream, kind, *arguments)
        self._rows, self._function, self._calls_user_code = rows, function, True

    def open(self, partition: Partition, cursor: Any = None) -> Rows:
        return self._rows(self._upstream.open(partition, cursor), self._function)

    def _own_outline(self) -> StageOutline:
        """A tokenizer's fingerprint is among the arguments, and the function that calls it is Stoker's."""
        outline = super()._own_outline()
        return outline if self._kind == "tokenize" else outline.calling(self._function)


class _Take(_Stage):
    def __init__(self, upstream: Source, count: int) -> None:
        super().__init__(upstream, "take", count)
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
        super().__init__(upstream, "pack", length, overlap)
        self._length, self._overlap = length, overlap

    def open(self, partition: Partition, cursor: Any = None) -> Rows:
        seed = derive(partition.seed, "pack", partition.number) if self._calls_user_code else None
        documents = self._upstream.open(partition, cursor[0] if cursor else None)
        return PackedRows(documents, self._length, self._overlap, seed, cursor, bool(partition.leftover))

    def _as_in(self, outline: Outline) -> Source:
        if not outline.stages or outline.stages[-1].kind != "pack":
            return super()._as_in(outline)
        upstream = self._upstream._as_in(outline._replace(stages=outline.stages[:-1]))
        return _Pack(upstream, *outline.stages[-1].arguments)


class _Strided(_Stage):
    """A source of a mix. In the first order, several partitions may read a shard, and keep its rows in turn.

    Later orders leave that to `PieceLayout`.
    """

    def open(self, partition: Partition, cursor: Any = None) -> Rows:
        if partition.order > 1:
            return self._upstream.open(partition, cursor)
        shares = max(min(self.num_shards, partition.of), 1)
        turn, share = divmod(partition.number, shares)
        before, ahead = cursor or (None, turn)
        rows = self._upstream.open(partition._replace(number=share, of=shares), before)
        return StridedRows(rows, len(range(share, partition.of, shares)), ahead)

    def _outline(self, with_heads: bool = False) -> Outline:
        return self._upstream._outline(with_heads)

    def _as_in(self, outline: Outline) -> Source:
        return self._upstream._as_in(outline)


class _Mix(Source):
    def __init__(
        self, sources: dict[Any, Source], weights: list[float], epoch: Epoch, field: str | None
    ) -> None:
        super().__init__()
        self._sources, self._weights, self._ending, self._field = sources, weights, epoch, field
        self._calls_user_code = any(source._calls_user_code for source in sources.values())
        if all(source._seed is not None for source in sources.values()):
            self._seed = 0  # each source adds its own seed
        splits = {source._split_by_rank for source in sources.values()}
        self._split_by_rank = None if None in splits else True in splits

    def open(self, partition: Partition, cursor: Any = None) -> Rows:
        rows = MixedRows(self._sources, self._weights, self._ending, partition, cursor)
        return LabelledRows(rows, self._field, lambda: rows.source) if self._field else rows

    def fingerprint(self) -> str:
        sources = self._sources.values()
        return _digest("mix", self._weights, self._ending, *(one.fingerprint() for one in sources))

    def _outline(self, with_heads: bool = False) -> Outline:
        sources = [source._outline(with_heads) for source in self._sources.values()]
        return MixOutline([], list(self._sources), sources, self._weights, self._ending)

    def _as_in(self, outline: Outline) -> Source:
        if not isinstance(outline, MixOutline):
            return self._source_like(outline, None)._as_in(outline)
        earlier = {
            name: self._source_like(one, name)._as_in(one)._spread()
            for name, one in zip(outline.names, outline.sources, strict=True)
        }
        return _Mix(earlier, outline.weights, outline.epoch, self._field)

    def _source_like(self, outline: Outline, name: str | int | None) -> Source:
        """By its files, since the source may have had another name or position."""

        def urls(one: Outline) -> set[str]:
            return {url for leaf in leaves(one) for url in leaf.files.urls}

        wanted = urls(outline)
        likeness = {
            key: (len(urls(one._outline()) & wanted), key == name) for key, one in self._sources.items()
        }
        return self._sources[max(likeness, key=likeness.__getitem__)]

    @property
    def num_shards(self) -> int:
        weighted = zip(self._sources.values(), self._weights, strict=True)
        return max(one.num_shards for one, weight in weighted if weight)

    def _spread(self) -> Source:
        return self

    def _share(self, rank: int, ranks: int) -> Self:
        share = copy.copy(self)
        share._sources = {name: source._share(rank, ranks) for name, source in self._sources.items()}
        return share


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _whole_number(value: Any, least: int, name: str) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise StokerError(f"{name} must be a whole number from {least} up, not {value!r}")
    return int(value)
