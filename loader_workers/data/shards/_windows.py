"""The order of a partition's rows. Checkpoints depend on it, so a change here needs a new `ORDER`.

A window is the next rows of every strand, shuffled. So each window draws from all over the data, even if the
data is sorted.
"""

import _thread
import copy
import math
import os
import sys
import threading
from bisect import bisect
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import accumulate, compress, islice
from typing import Any, NamedTuple

import numpy as np

from loader_workers.data.shards._base import Mark, Partition
from loader_workers.data.shards._layout import Begun, PieceLayout, shuffled
from loader_workers.data.shards._listing import File
from loader_workers.data.shards._reader import FormatReader, Piece, Row
from loader_workers.errors import BadRow, StokerError
from loader_workers.plan.seeds import derive
from loader_workers.store.base import Closed
from loader_workers.streams.source import Origin

_MAX_PIECES_PER_TAKE = 8  # bounds the requests for a window of tiny files
_BYTES_PER_ROW = 1024  # a smaller row counts as this size in a window, since Python objects are large


class WindowMark(NamedTuple):
    """Says which rows a partition has given, to a reader that has neither the files nor the stages."""

    window: int
    given: int
    places: list[int]
    """Each strand's piece and row at the start of the window."""
    runs: list[list[int]]
    """For each strand, the window's rows from that piece and from the following pieces."""
    cut: int
    """The tokens that `pack` has taken of the last row, if it has not taken them all."""


def window_order(partition: Partition, window: int, rows: int) -> np.ndarray:
    """The order in which a window's rows are given, if they are shuffled."""
    return shuffled(rows, derive(derive(partition.seed, "window", partition.number), window))


class _Selection(NamedTuple):
    """The rows to read of one part of a file."""

    piece: Piece
    first: int
    stride: int
    begun: Begun | None

    def rows(self, reader: FormatReader, skip: int) -> Iterator[tuple[int, Row]]:
        rows = reader.rows(self.piece, self.index_in_piece(skip))
        if self.stride > 1:
            rows = islice(rows, 0, None, self.stride)
        return compress(rows, self.begun.unread.flags_from(skip)) if self.begun else rows

    def index_in_piece(self, index: int) -> int:
        return self.first + self.stride * (self.begun.unread.position(index) if self.begun else index)


class _RowRun(NamedTuple):
    """Rows that follow each other in one selection."""

    selection: _Selection
    first: int
    rows: list[Row]


class _Strand:
    """Pieces that are read one after another, by one thread at a time."""

    def __init__(
        self,
        reader: FormatReader,
        files: Sequence[File],
        begun: Sequence[Begun],
        pieces: np.ndarray,
        share_bytes: int,
        place: Sequence[int],
    ) -> None:
        self._reader, self._files, self._begun = reader, files, begun
        self._pieces, self._share_bytes = pieces, share_bytes
        self.piece, self.row = place
        self._rows: Iterator[tuple[int, Row]] | None = None

    @property
    def finished(self) -> bool:
        return self.piece >= len(self._pieces)

    def take(self) -> list[_RowRun]:
        """This strand's rows for the next window."""
        runs: list[_RowRun] = []
        room, last = self._share_bytes, min(self.piece + _MAX_PIECES_PER_TAKE, len(self._pieces))
        while self.piece < last:
            file, number, of, first, stride, begun = self._pieces[self.piece].tolist()
            piece, taken = Piece(self._files[file], number, of), list[Row]()
            selection = _Selection(piece, first, stride, self._begun[begun] if begun >= 0 else None)
            runs.append(_RowRun(selection, self.row, taken))
            if self._rows is None:
                self._rows = selection.rows(self._reader, self.row)
            for size, row in self._rows:
                taken.append(row)
                self.row += 1
                room -= size if size > _BYTES_PER_ROW else _BYTES_PER_ROW
                if room <= 0:
                    return runs
            self.piece, self.row, self._rows = self.piece + 1, 0, None
        return runs


class WindowedRows:
    """One partition's rows. Threads read the next window while this one is given out.

    The cursor is the window's number, the rows given from it, and each strand's piece and row at its start.
    """

    _pool: ThreadPoolExecutor | None = None

    def __init__(
        self,
        reader: FormatReader,
        files: Sequence[File],
        layout: PieceLayout,
        partition: Partition,
        cursor: Any,
    ) -> None:
        pieces, begun = layout.pieces(partition)
        strands = layout.strands(pieces, layout.owners(pieces, partition), partition)
        numbers: list[int] = cursor or [0] * (2 + 2 * len(strands))
        self._number, self._given, self._places = numbers[0], numbers[1], list(numbers[2:])
        if len(self._places) != 2 * len(strands):
            raise StokerError("the saved position is not one of these shards, or their options have changed")
        self._strands = [
            _Strand(reader, files, begun, pieces[places], share_bytes, self._places[2 * at : 2 * at + 2])
            for at, (places, share_bytes) in enumerate(strands)
        ]
        self._partition, self._shuffles = partition, layout.shuffle
        self._closed, self._pid = reader.closed, os.getpid()
        self._threads = math.ceil(
            files[0].store.threads * min(2 * layout.share, 1)
        )  # each keeps its own heap
        self._rows: list[Row] = []  # the rest of the window, last first
        # `where` names the last row from these. Keeping the rows would keep all that stages add to them.
        self._reader, self._order, self._runs = reader, list[int](), list[tuple[_Selection, int]]()
        self._run_starts: list[int] = []
        self._run_lengths: list[list[int]] = []
        self._cuts: dict[int, int] = {}  # as in `Begun`, by the index that a row has before shuffling
        self._last: Row = {}
        self._origins: list[Origin] | None = None  # after `keep_origins`: the window's, in file order
        self._ahead: list[Future[list[_RowRun]] | None] = []  # None for a strand that has ended
        self._ahead_places = self._places
        self._started = self._ended = self._is_closed = False

    def __iter__(self) -> "WindowedRows":
        return self

    def __next__(self) -> dict[str, Any]:
        while not self._rows:
            self._next_window()
        row = self._last = self._rows.pop()
        self._given += 1
        if isinstance(row, dict):
            return row
        try:
            return row()
        except BadRow:
            raise
        except BaseException:
            self._rows.append(row)
            self._given -= 1
            raise

    def cursor(self) -> list[int]:
        return [self._number, self._given, *self._places]

    def mark(self, cut: int) -> Mark:
        return (
            True
            if self._ended
            else WindowMark(self._number, self._given, self._places, self._run_lengths, cut)
        )

    def tokens_taken(self) -> int:
        return self._cuts.get(self._last_index(), 0) if self._cuts else 0

    def drawn(self) -> list[int]:
        return []

    @property
    def file(self) -> File:
        """Of the last row given."""
        return self._last_place()[0].piece.file

    def where(self) -> str:
        if not self._runs:
            return "the end of the shards"
        selection, index = self._last_place()
        return self._reader.name(selection.piece, selection.index_in_piece(index), self._last)

    def keep_origins(self) -> None:
        self._origins, self._reader = [], copy.copy(self._reader)
        self._reader.closed = threading.Event()  # an origin may have to read its file after the last row

    def origin(self) -> Origin:
        assert self._origins is not None
        return self._origins[self._last_index()]

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if sys.is_finalizing() or self._pid != os.getpid():  # the threads have ended, or are the parent's
            return
        self._is_closed = True
        if pool:
            # The garbage collector may call `close` in a thread that holds any lock, so it must take no lock.
            with suppress(RuntimeError):  # the interpreter is exiting
                _thread.start_new_thread(_end_threads, (pool, self._closed))
        self._rows, self._runs, self._order, self._ahead, self._strands = [], [], [], [], []

    def __del__(self) -> None:
        if self._pool:
            self.close()

    def _last_index(self) -> int:
        """The index that the last row given had in the window before shuffling."""
        return self._order[self._given - 1] if self._order else self._given - 1

    def _last_place(self) -> tuple[_Selection, int]:
        index = self._last_index()
        at = bisect(self._run_starts, index) - 1
        selection, first = self._runs[at]
        return selection, first + index - self._run_starts[at]

    def _next_window(self) -> None:
        if self._ended:
            raise StopIteration
        if self._is_closed or self._pid != os.getpid():
            raise Closed("this iterator over shards is closed, or belongs to another process")
        if not self._pool:
            self._pool = ThreadPoolExecutor(self._threads, "shards")
            self._read_ahead(self._pool)
        # A future that failed stays in the list, so its error comes again at each call.
        taken = [future.result() if future else [] for future in self._ahead]
        runs = [run for of_strand in taken for run in of_strand]
        rows = [row for run in runs for row in run.rows]
        self._describe(taken, runs)
        if self._started:
            self._number, self._given, self._places = self._number + 1, 0, self._ahead_places
        self._started = True
        if not runs:
            self._ended = True
            self.close()
            raise StopIteration
        if self._shuffles:
            self._order = window_order(self._partition, self._number, len(rows)).tolist()
            rows = [rows[index] for index in self._order]
        self._rows = rows[self._given :][::-1]
        self._read_ahead(self._pool)

    def _describe(self, by_strand: list[list[_RowRun]], runs: list[_RowRun]) -> None:
        """Note where a new window's rows are from."""
        self._run_lengths = [[len(run.rows) for run in of_strand] for of_strand in by_strand]
        self._runs = [(run.selection, run.first) for run in runs]
        self._run_starts = list(accumulate((len(run.rows) for run in runs), initial=0))
        self._cuts = {}
        for (selection, first, rows), start in zip(runs, self._run_starts, strict=False):
            if selection.begun and (cut := selection.begun.cut):
                positions = selection.begun.unread.at(np.arange(first, first + len(rows))).tolist()
                self._cuts |= {at: cut[one] for at, one in enumerate(positions, start) if one in cut}
        if self._origins is not None:
            self._origins = [  # with copies, since a stage may change a row's `__key__`
                partial(self._origin_of, selection, index, row.copy() if isinstance(row, dict) else row)
                for selection, first, rows in runs
                for index, row in enumerate(rows, first)
            ]

    def _origin_of(self, selection: _Selection, index: int, row: Row) -> dict[str, Any]:
        return self._reader.origin(selection.piece, selection.index_in_piece(index), row)

    def _read_ahead(self, pool: ThreadPoolExecutor) -> None:
        self._ahead_places = [number for strand in self._strands for number in (strand.piece, strand.row)]
        self._ahead = [None if strand.finished else pool.submit(strand.take) for strand in self._strands]


def _end_threads(pool: ThreadPoolExecutor, closed: threading.Event) -> None:
    closed.set()
    pool.shutdown(wait=False, cancel_futures=True)
