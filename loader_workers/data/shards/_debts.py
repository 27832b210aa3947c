"""Works out, from the partitions' marks alone, which rows of each pass have not been given."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from loader_workers.data.shards._base import UNTOLD, Mark, Partition
from loader_workers.data.shards._layout import BEGUN, FILE, NOTHING_READ, Begun, Leftover, PieceLayout, Strand
from loader_workers.data.shards._mixing import Debt, debt_of, pass_of
from loader_workers.data.shards._outline import FilesOutline, MixOutline, Outline, leaves
from loader_workers.data.shards._windows import WindowMark, window_order
from loader_workers.errors import Inexact

_FIRST_ORDER = "an earlier release began this run, and had several partitions read the same rows of a source"


class Progress(NamedTuple):
    """How far one partition has come in one pass."""

    partition: Partition
    mark: Mark


def debts(outline: Outline, progress: Sequence[Progress]) -> list[Debt]:
    """For each of `leaves(outline)`, given the progress of every partition."""
    if any(mark == UNTOLD for _, mark in progress):
        raise Inexact(_FIRST_ORDER)
    if any(mark is None for _, mark in progress):
        raise Inexact(
            "a checkpoint from an earlier release did not tell where each source was. Train on with the "
            "data as it was, until every partition has had a row of every source"
        )
    if isinstance(outline, FilesOutline):
        return [Debt([_leftover(outline, progress)])]
    return [debt for index in range(len(outline.sources)) for debt in _of_source(outline, index, progress)]


def finished_passes(progress: Sequence[Progress], source: int) -> list[float]:
    """By each partition, over one source of a mix."""
    return [math.inf if mark is True else mark["finished"][source] if mark else 0 for _, mark in progress]


def _of_source(mix: MixOutline, index: int, progress: Sequence[Progress]) -> Iterator[Debt]:
    source, before = mix.sources[index], debt_of(progress[0].partition, index)
    finished = finished_passes(progress, index)
    under_way = [int(one) for one in finished if one < math.inf]
    first, end = min(under_way, default=before.owed), max(under_way, default=-1) + 1
    end = min(end, before.owed) if mix.epoch == "exactly_once" else end
    end = max(end, len(before.passes)) if under_way else 0

    def in_pass(number: int) -> Iterator[Progress]:
        for (partition, mark), at in zip(progress, finished, strict=True):
            inner = mark and mark["sources"][index] if at == number else at > number
            yield Progress(pass_of(partition, mix.weights, index, number), inner)

    by_pass = [debts(source, list(in_pass(number))) for number in range(first, end)]
    for leaf, _ in enumerate(leaves(source)):
        passes, owed = list[Leftover](), 0
        for number, of_pass in enumerate(by_pass, first):
            # An inner mix ends once its sources owe nothing, so what they owe counts in all its passes.
            if of_pass[leaf].owed and (number < before.owed or isinstance(source, MixOutline)):
                owed = len(passes) + of_pass[leaf].owed
            passes += of_pass[leaf].passes
        yield Debt(passes, owed)


def _leftover(outline: FilesOutline, progress: Sequence[Progress]) -> Leftover:
    common = outline.seeded(progress[0].partition)
    before, layout = common.leftover or NOTHING_READ, outline.layout().for_pass(common)
    if not any(mark for _, mark in progress):
        return before
    if common.order == 1 and common.share and layout.shards() < common.of:
        raise Inexact(_FIRST_ORDER)
    pieces, begun = layout.pieces(common)
    owners = layout.owners(pieces, common)
    checklist = _Checklist(layout, pieces, begun)
    for partition, mark in progress:
        if mark is True:
            checklist.is_done[owners == partition.number] = True
        elif mark:
            own = outline.seeded(partition)
            checklist.add(own, layout.strands(pieces, owners, own), WindowMark(*mark))
    touched = np.union1d(before.touched, pieces[checklist.is_done | (checklist.pieces[:, BEGUN] >= 0), FILE])
    return Leftover.of(touched, checklist.pieces[~checklist.is_done], checklist.begun)


class _Checklist:
    """Ticks off, in the table of a pass's pieces, the rows that partitions have given."""

    def __init__(self, layout: PieceLayout, pieces: np.ndarray, begun: Sequence[Begun]) -> None:
        self.pieces, self.begun, self.is_done = pieces.copy(), list(begun), np.zeros(len(pieces), bool)
        self._shuffles = layout.shuffle

    def add(self, partition: Partition, strands: Sequence[Strand], mark: WindowMark) -> None:
        rows = sum(map(sum, mark.runs))
        order = window_order(partition, mark.window, rows) if self._shuffles else np.arange(rows)
        is_given, cut = np.zeros(rows, bool), np.zeros(rows, np.int64)
        is_given[order[: mark.given - bool(mark.cut)]] = True
        cut[order[mark.given - 1 : mark.given]] = mark.cut
        start = 0
        for at, (strand, runs) in enumerate(zip(strands, mark.runs, strict=True)):
            piece, row = mark.places[2 * at : 2 * at + 2]
            self.is_done[strand.places[:piece]] = True
            for run, (place, count) in enumerate(zip(strand.places[piece:], runs, strict=False), 1):
                mine = slice(start, start + count)
                self.is_done[place] = run < len(runs) and is_given[mine].all()
                self._add_run(place, row, is_given[mine], cut[mine])
                row, start = 0, start + count

    def _add_run(self, place: int, first: int, is_given: np.ndarray, cuts: np.ndarray) -> None:
        """Rows of one piece that were in a window, from its `first` row on. Earlier rows have been given."""
        if not (first or is_given.any() or cuts.any()):
            return
        unread, cut = self.begun[at] if (at := self.pieces[place, BEGUN]) >= 0 else Begun()
        cut = {
            **cut,
            **{unread.position(first + row): int(cuts[row]) for row in np.flatnonzero(cuts).tolist()},
        }
        unread = unread.without(first, first + np.flatnonzero(is_given))
        self.pieces[place, BEGUN] = len(self.begun)
        self.begun.append(Begun(unread, {row: tokens for row, tokens in cut.items() if row >= unread.start}))
