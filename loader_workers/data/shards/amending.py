"""For the trainer: how an amendment changes `Shards` and its stages, and how the epoch goes on after it.

The rows that the partitions have not given are gathered, and are then dealt anew together with the new files.
That needs neither the old files nor the old stages.
"""

from collections.abc import Container, Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from loader_workers.data.shards._base import Marked, Partition
from loader_workers.data.shards._carried import Carried, dump_carried, load_carried
from loader_workers.data.shards._changes import describe_changes
from loader_workers.data.shards._debts import Progress, debts, finished_passes
from loader_workers.data.shards._layout import NOTHING_READ
from loader_workers.data.shards._matching import (
    follow_moves,
    likely_pairs,
    matching_files,
    matching_leaves,
    rewritten_files,
    unproven_moves,
)
from loader_workers.data.shards._mixing import Debt
from loader_workers.data.shards._outline import FilesOutline, Leaf, MixOutline, leaves, load_outline
from loader_workers.data.shards._source import Source
from loader_workers.errors import Inexact


class Reached(NamedTuple):
    """How far a stream has come within an epoch."""

    outline: bytes
    carried: bytes
    """From an earlier amendment in the same epoch, or empty."""
    order: int
    marks: Sequence[bytes | bool]
    """Each partition's, or True if it has ended and False if it has not begun."""


def source_names(outline: bytes) -> list[str]:
    """The names of the sources of the stream's mix. Empty if it has no mix."""
    top = load_outline(outline)
    return list(map(str, top.names)) if isinstance(top, MixOutline) else []


def changes(old: bytes, new: bytes) -> list[str]:
    """A phrase for each difference between two outlines, apart from where the files are."""
    return list(describe_changes(load_outline(old), load_outline(new)))


def as_it_was(source: Any, outline: bytes, fingerprint: str) -> Any:
    """The source with the files, sources, weights and lengths of an outline, if it still has them all."""
    if not isinstance(source, Source) or source.fingerprint() == fingerprint:
        return source
    earlier = source._as_in(load_outline(outline))
    return earlier if earlier.fingerprint() == fingerprint else source


def carry_over(reached: Reached, outline: bytes) -> bytes:
    """What is left of the epoch for a source with this new outline. Raises `Inexact`."""
    old, new = load_outline(reached.outline), load_outline(outline)
    before = load_carried(reached.carried) if reached.carried else None
    live, gone = list(leaves(old)), before.gone if before else []
    heirs = [_Heir(leaf) for leaf in leaves(new)]
    olds, news = [*live, *(leaf for leaf, _ in gone)], [heir.leaf for heir in heirs]
    earlier = follow_moves(olds, news)
    sources = list(
        map(_Debtor, earlier, [*debts(old, _progress(reached, before)), *(debt for _, debt in gone)])
    )
    read = {source.leaf.files.urls[file] for source in sources for file in source.touched}
    if doubtful := read & unproven_moves(olds, news):
        raise Inexact(
            f"{min(doubtful)} has the name and size of a removed file that has given rows, and nothing tells "
            "whether it is that file; under another name, it would count as a new file"
        )
    pairs = [(sources[was], heirs[at]) for was, at in likely_pairs(earlier, news)]
    for source, heir in pairs:
        heir.inherit(source, source.claimed)
    for source, heir in pairs:
        if not source.has_same_filters:  # it has been split, and any of its heirs may get a row that it gave
            heir.inherit(source, ())
    for source, heir in pairs:
        if source in sources[: len(live)]:
            heir.refuse_merging(source)
    owed = (heir.debt() for heir in heirs)
    leftover = next(owed).passes[0] if isinstance(new, FilesOutline) else _by_source(new, owed)
    return dump_carried(Carried(leftover, [left for source in sources if (left := source.unclaimed())]))


def state_before(mark: bytes, number: int, partitions: int, order: int) -> dict[str, Any]:
    """The state of a partition's source before the batch that this mark came with."""
    return Marked.load(mark).state_before(number, partitions, order)


def passes_before(reached: Reached) -> list[int]:
    """For each source of the stream's mix, the passes that `carry_over` leaves behind as finished."""
    progress = _progress(reached, None)
    sources = range(len(source_names(reached.outline)))
    return [int(min(finished_passes(progress, source))) for source in sources]


def earlier_sources(old: bytes, new: bytes) -> list[int | None]:
    """For each source of the stream's mix, the position that it had, or None if it is new."""
    before, now = load_outline(old), load_outline(new)
    if not (isinstance(before, MixOutline) and isinstance(now, MixOutline)):
        return []
    olds = follow_moves(list(leaves(before)), news := list(leaves(now)))
    pairs = matching_leaves(olds, news).items()
    found = {news[at].path[0]: before.names.index(olds[was].path[0]) for at, was in pairs}
    return [found.get(name) for name in now.names]


def _progress(reached: Reached, before: Carried | None) -> list[Progress]:
    told = {at: Marked.load(mark) for at, mark in enumerate(reached.marks) if isinstance(mark, bytes)}
    if not told and any(reached.marks):
        raise Inexact("the checkpoint does not tell which rows have been given")
    seed = next((marked.seed for marked in told.values()), 0)
    common = Partition(0, len(reached.marks), seed, reached.order, leftover=before and before.leftover)
    return [
        Progress(common._replace(number=at), told[at].mark if at in told else mark)
        for at, mark in enumerate(reached.marks)
    ]


class _Debtor:
    """One `Shards` before the amendment. What it owes belongs to its files, wherever those go."""

    def __init__(self, leaf: Leaf, debt: Debt) -> None:
        self.leaf, self.owed, self.claimed = leaf, debt.owed, set[int]()
        self.passes = debt.passes or [NOTHING_READ._replace(touched=np.arange(len(leaf.files.urls)))]
        self.touched = {file for leftover in self.passes for file in leftover.touched.tolist()}
        self.has_same_filters = False
        """An heir goes on with its filters, so any further source on its files makes its own passes."""

    def unclaimed(self) -> tuple[Leaf, Debt] | None:
        """The files that have left after giving some rows."""
        if not (files := sorted(self.touched - self.claimed)):
            return None
        passes = [leftover.of_files({file: at for at, file in enumerate(files)}) for leftover in self.passes]
        return self.leaf._replace(files=self.leaf.files.only(files)), Debt(passes, self.owed)


class _Heir:
    """One `Shards` after the amendment."""

    def __init__(self, leaf: Leaf) -> None:
        self.leaf, self._passes, self._owed = leaf, [NOTHING_READ], 0
        self._inherited: dict[int, _Debtor] = {}  # by file

    def inherit(self, source: _Debtor, but_for: Container[int]) -> None:
        """Take over what the source owes of the files that both list."""
        old, new = source.leaf.files, self.leaf.files
        found = matching_files(old, new).items()
        if not (places := {was: at for was, at in found if was not in but_for and at not in self._inherited}):
            return
        for file in sorted(source.touched.intersection(rewritten_files(old, new, places))):
            raise Inexact(
                f"{old.urls[file]} has been rewritten after some of its rows were given; under another name, "
                "it would count as a new file"
            )
        passes = [leftover.of_files(places) for leftover in source.passes]
        if source.touched:
            _check_stages(source.leaf, self.leaf, any(begun.cut for one in passes for begun in one.begun))
        both = zip_longest(self._passes, passes, fillvalue=NOTHING_READ)
        self._passes, self._owed = [one.joined(other) for one, other in both], max(self._owed, source.owed)
        self._inherited |= dict.fromkeys(places.values(), source)
        source.claimed.update(places)
        source.has_same_filters |= self.leaf.filters_like(source.leaf)

    def refuse_merging(self, source: _Debtor) -> None:
        """Nothing tells which rows each of two filters has kept of one file."""
        for was, at in matching_files(source.leaf.files, self.leaf.files).items():
            other = self._inherited.get(at)
            if (
                other
                and was in source.touched
                and was not in source.claimed
                and not self.leaf.filters_like(other.leaf)
            ):
                raise Inexact(
                    f"{source.leaf.title} and {other.leaf.title} have each given some rows of "
                    f"{self.leaf.files.urls[at]}, which one source with another filter reads now"
                )

    def debt(self) -> Debt:
        """New files must come in this epoch, even if the others all have."""
        return Debt(self._passes, max(self._owed, int(len(self._inherited) < len(self.leaf.files.urls))))


def _check_stages(before: Leaf, now: Leaf, has_cuts: bool) -> None:
    title, in_part = now.title or "it", "and some of its documents have been given in part"
    if before.stages_of("take"):
        raise Inexact(f"{title} has a `take`, which counts the rows of each partition")
    if len(before.stages_of("pack")) > 1:
        raise Inexact(f"{title} is packed twice")
    if has_cuts and not now.stages_of("pack"):
        raise Inexact(f"{title} is no longer packed, {in_part}")
    if has_cuts and now.stages_of("tokenize") != before.stages_of("tokenize"):
        raise Inexact(f"{title} is tokenized otherwise, {in_part}")


def _by_source(mix: MixOutline, of_leaves: Iterator[Debt]) -> list[Debt]:
    """A mix within the mix gives all that its sources carry in its first pass."""
    found = []
    for source in mix.sources:
        if isinstance(source, FilesOutline):
            found.append(next(of_leaves))
        else:
            inner = _by_source(source, of_leaves)
            found.append(Debt([inner], int(source.epoch == "endless" or any(debt.owed for debt in inner))))
    return found
