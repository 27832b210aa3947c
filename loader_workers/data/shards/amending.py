"""For the trainer: how an amendment changes `Shards` and its stages, and how the epoch goes on after it.

The rows that the partitions have not given are gathered, and are then dealt anew together with the new files.
That needs neither the old files nor the old stages.
"""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import msgpack
import numpy as np

from loader_workers.data.shards._base import Partition
from loader_workers.data.shards._carried import Carried, pack_carried, unpack_carried
from loader_workers.data.shards._changes import describe_changes
from loader_workers.data.shards._debts import Progress, debts, finished_passes
from loader_workers.data.shards._layout import NOTHING_READ
from loader_workers.data.shards._mixing import Debt
from loader_workers.data.shards._outline import (
    FileList,
    FilesOutline,
    Leaf,
    MixOutline,
    Step,
    leaves,
    likely_pairs,
    matching_files,
    matching_leaves,
    rewritten_files,
    unpack_outline,
)
from loader_workers.data.shards._source import Source
from loader_workers.errors import Inexact


class Place(NamedTuple):
    """Where a stream is within an epoch."""

    outline: bytes
    carried: bytes
    """From an earlier amendment in the same epoch, or empty."""
    order: int
    marks: Sequence[bytes | bool]
    """Each partition's, or True if it has ended and False if it has not begun."""


def source_names(outline: bytes) -> list[str]:
    """Those of the stream's mix, or none."""
    top = unpack_outline(outline)
    return list(map(str, top.names)) if isinstance(top, MixOutline) else []


def changes(old: bytes, new: bytes) -> list[str]:
    """A phrase for each difference between two outlines, apart from where the files are."""
    return list(describe_changes(unpack_outline(old), unpack_outline(new)))


def as_it_was(source: Any, outline: bytes) -> Any:
    """The source with the files, sources, weights and lengths of an outline, as far as it still has them."""
    return source._as_in(unpack_outline(outline)) if isinstance(source, Source) else source


def carry_over(place: Place, outline: bytes) -> bytes:
    """What is left of the epoch for a source with this new outline. Raises `Inexact`."""
    old, new = unpack_outline(place.outline), unpack_outline(outline)
    before = unpack_carried(place.carried) if place.carried else None
    live = zip(leaves(old), debts(old, _progress(place, before)), strict=True)
    sources = [_Source(leaf, debt, is_live=True) for leaf, debt in live]
    sources += [_Source(leaf, debt, is_live=False) for leaf, debt in (before.gone if before else ())]
    heirs = [_Heir(leaf) for leaf in leaves(new)]
    for was, at in likely_pairs([source.leaf for source in sources], [heir.leaf for heir in heirs]):
        heirs[at].inherit(sources[was])
    owed = (heir.debt() for heir in heirs)
    leftover = next(owed).passes[0] if isinstance(new, FilesOutline) else _by_source(new, owed)
    return pack_carried(Carried(leftover, [gone for source in sources if (gone := source.unclaimed())]))


def passes_before(place: Place) -> list[int]:
    """For each source of the stream's mix, the passes that `carry_over` leaves behind as finished."""
    progress = _progress(place, None)
    sources = range(len(source_names(place.outline)))
    return [int(min(finished_passes(progress, source))) for source in sources]


def earlier_sources(old: bytes, new: bytes) -> list[int | None]:
    """For each source of the stream's mix, the position that it had, or None if it is new."""
    before, now = unpack_outline(old), unpack_outline(new)
    if not (isinstance(before, MixOutline) and isinstance(now, MixOutline)):
        return []
    olds, news = list(leaves(before)), list(leaves(now))
    pairs = matching_leaves(olds, news).items()
    found = {news[at].path[0]: before.names.index(olds[was].path[0]) for at, was in pairs}
    return [found.get(name) for name in now.names]


def _progress(place: Place, before: Carried | None) -> list[Progress]:
    told = {at: msgpack.unpackb(mark) for at, mark in enumerate(place.marks) if isinstance(mark, bytes)}
    if not told and any(place.marks):
        raise Inexact("the checkpoint does not tell which rows have been given")
    seed = next((seed for seed, _ in told.values()), 0)
    common = Partition(0, len(place.marks), seed, place.order, leftover=before and before.leftover)
    return [
        Progress(common._replace(number=at), told[at][1] if at in told else mark)
        for at, mark in enumerate(place.marks)
    ]


class _Source:
    """One `Shards` before the amendment. What it owes belongs to its files, wherever those go."""

    def __init__(self, leaf: Leaf, debt: Debt, is_live: bool) -> None:
        self.leaf, self.owed, self.is_live, self.claimed = leaf, debt.owed, is_live, set[int]()
        self.passes = debt.passes or [NOTHING_READ._replace(touched=np.arange(len(leaf.files.urls)))]
        self.touched = {file for leftover in self.passes for file in leftover.touched.tolist()}

    def unclaimed(self) -> tuple[Leaf, Debt] | None:
        """The files that have left after giving some rows."""
        if not (files := sorted(self.touched - self.claimed)):
            return None
        numbers, (urls, sizes, _) = {file: at for at, file in enumerate(files)}, self.leaf.files
        listed = FileList([urls[file] for file in files], [sizes[file] for file in files], "")
        return self.leaf._replace(files=listed), Debt(
            [one.of_files(numbers) for one in self.passes], self.owed
        )


class _Heir:
    """One `Shards` after the amendment."""

    def __init__(self, leaf: Leaf) -> None:
        self.leaf, self._known, self._passes, self._owed = leaf, set[int](), [NOTHING_READ], 0

    def inherit(self, source: _Source) -> None:
        old, new = source.leaf.files, self.leaf.files
        found = matching_files(old, new, same_source=source.is_live and source.leaf.path == self.leaf.path)
        places = {was: at for was, at in found.items() if was not in source.claimed and at not in self._known}
        if not places:
            return
        for file in sorted(source.touched.intersection(rewritten_files(old, new, places))):
            raise Inexact(
                f"{old.urls[file]} has been rewritten after some of its rows were given; under another name, "
                "it would count as a new file"
            )
        passes = [leftover.of_files(places) for leftover in source.passes]
        if source.touched:
            has_cuts = any(begun.cut for leftover in passes for begun in leftover.begun)
            _check_stages(source.leaf.steps, self.leaf.steps, has_cuts, self.leaf.title or "it")
        self._passes = [
            one.joined(other) for one, other in zip_longest(self._passes, passes, fillvalue=NOTHING_READ)
        ]
        self._owed = max(self._owed, source.owed)
        self._known.update(places.values())
        source.claimed.update(places)

    def debt(self) -> Debt:
        """New files must come in this epoch, even if the others all have."""
        return Debt(self._passes, max(self._owed, int(len(self._known) < len(self.leaf.files.urls))))


def _check_stages(before: list[Step], now: list[Step], has_cuts: bool, title: str) -> None:
    def settings(steps: list[Step], kind: str) -> list[str]:
        return [step.settings for step in steps if step.kind == kind]

    if settings(before, "take"):
        raise Inexact(f"{title} has a `take`, which counts the rows of each partition")
    if len(settings(before, "pack")) > 1:
        raise Inexact(f"{title} is packed twice")
    if has_cuts:
        if not settings(now, "pack"):
            raise Inexact(f"{title} is no longer packed, and some of its documents have been given in part")
        if settings(now, "tokenize") != settings(before, "tokenize"):
            raise Inexact(
                f"{title} is tokenized otherwise, and some of its documents have been given in part"
            )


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
