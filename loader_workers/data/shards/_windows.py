"""The order of rows. Checkpoints depend on it, so a change here needs a new `ORDER_VERSION`.

Files are cut into pieces by their sizes alone, and the pieces are dealt to the partitions. A partition
divides its pieces, in file order, among a few strands, and shuffles each strand's pieces. A window is the
next rows of every strand, shuffled. So each window draws from all over the data, even if the data is sorted.
"""

import _thread
import copy
import heapq
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from loader_workers.data.shards._base import Partition
from loader_workers.data.shards._listing import File
from loader_workers.data.shards._reader import FormatReader, Grain, Piece, Row
from loader_workers.errors import BadRow, StokerError
from loader_workers.plan.seeds import derive, scramble
from loader_workers.store.base import Closed
from loader_workers.streams.source import Origin

ORDER_VERSION = 1
_MIN_STRANDS, _MAX_STRANDS = 4, 16
_MAX_PIECES = 1 << 17  # dealing this many takes a tenth of a second
_MAX_PIECES_PER_TAKE = 8  # bounds the requests for a window of tiny files
_BYTES_PER_ROW = 1024  # a smaller row counts as this size in a window, since Python objects are large


class PieceLayout:
    """How files are cut into pieces, and the pieces dealt to partitions. No file is opened for that."""

    def __init__(self, files: Sequence[File], grain: Grain, window_bytes: int, shuffle: bool) -> None:
        self.files, self.shuffle, self._grain = files, shuffle, grain
        self._sizes = np.array([file.stat.size for file in files], np.int64)
        self._whole = np.array([bool(file.compression) for file in files])
        # Resuming reads each strand's compressed file or row group again, so large units get fewer strands.
        unit = max(grain.unit_bytes, int(self._sizes[self._whole].sum()) // max(int(self._whole.sum()), 1), 1)
        self._strands = min(max(2 * window_bytes // unit, _MIN_STRANDS), _MAX_STRANDS) if shuffle else 1
        self.window_bytes = window_bytes if shuffle else window_bytes // _MIN_STRANDS
        # A piece lasts two windows: a request costs as much processor time as parsing a megabyte.
        self._full_piece_bytes = 2 * self.window_bytes // self._strands

    @property
    def request_bytes(self) -> int:
        return min(max(self._full_piece_bytes, 1 << 20), 4 << 20)

    def piece_bytes(self, partitions: int) -> int:
        total = int(self._sizes.sum())
        enough = total // (partitions * max(self._strands, _MIN_STRANDS))
        wanted = min(enough, self._full_piece_bytes)
        # A single partition gets all the data however it is cut, so its pieces can be larger.
        grain = self._grain.piece_bytes * (self._grain.shard_pieces if partitions == 1 else 1)
        return max((max(wanted, total // _MAX_PIECES) + grain // 2) // grain, 1) * grain

    def counts(self, partitions: int) -> np.ndarray:
        """The number of pieces in each file."""
        piece_bytes = self.piece_bytes(partitions)
        nearest = np.maximum((self._sizes + piece_bytes // 2) // piece_bytes, self._sizes > 0)
        return np.where(self._whole, 1, nearest)

    def shards(self) -> int:
        """The most partitions that are worth having."""
        counts = self.counts(partitions=1 << 40)
        return max(int(np.maximum(counts // self._grain.shard_pieces, counts > 0).sum()), 1)

    def strands(self, partition: Partition) -> list[tuple[np.ndarray, int]]:
        """Each strand's pieces, as rows of (file, number, of), and its bytes in a window."""
        seed = partition.seed if self.shuffle else 0
        counts = self.counts(partition.of)
        files = np.repeat(np.arange(len(counts)), counts)
        numbers = np.arange(len(files)) - (np.cumsum(counts) - counts)[files]
        sizes = self._sizes[files] // counts[files]
        mine = _deal(sizes, partition.of, seed) == partition.number
        pieces, sizes = np.stack([files, numbers, counts[files]], 1)[mine], sizes[mine]
        total = int(sizes.sum())
        strand_of = (np.cumsum(sizes) - (sizes + 1) // 2) * self._strands // max(total, 1)
        strands = []
        for strand in np.unique(strand_of).tolist():
            chosen = np.flatnonzero(strand_of == strand)
            if self.shuffle:
                chosen = chosen[_shuffled(len(chosen), derive(seed, "strand", partition.number, strand))]
            # In proportion to its size, so that the strands end together.
            strands.append((pieces[chosen], self.window_bytes * int(sizes[chosen].sum()) // total))
        return strands


def _deal(sizes: np.ndarray, partitions: int, seed: int) -> np.ndarray:
    """The partition of each piece: largest first, each goes to the partition with the fewest bytes."""
    # Sizes within a few percent count as equal, so that each epoch deals differently. Among equal pieces,
    # neighbours are dealt one after another, which gives every partition some of each part of the data.
    fraction, exponent = np.frexp(sizes)
    rough = exponent * 32 + (fraction * 32).astype(np.int64)
    pieces = np.arange(len(sizes))
    neighbours = scramble(pieces // partitions, derive(seed, "neighbours"))
    order = np.lexsort((scramble(pieces, derive(seed, "pieces")), neighbours, -rough))
    loads, dealt = [(0, number) for number in range(partitions)], []
    for size in sizes[order].tolist():
        load, number = loads[0]
        heapq.heapreplace(loads, (load + size, number))
        dealt.append(number)
    owners = np.empty_like(order)
    owners[order] = dealt
    return owners


def _shuffled(count: int, seed: int) -> np.ndarray:
    return np.argsort(scramble(np.arange(count), seed), kind="stable")


class _RowRun(NamedTuple):
    """Rows that follow each other in one piece."""

    piece: Piece
    first: int
    rows: list[Row]


class _Strand:
    """Pieces that are read one after another, by one thread at a time."""

    def __init__(
        self,
        reader: FormatReader,
        files: Sequence[File],
        pieces: np.ndarray,
        share_bytes: int,
        place: Sequence[int],
    ) -> None:
        self._reader, self._files, self._pieces, self._share_bytes = reader, files, pieces, share_bytes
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
            file, number, of = self._pieces[self.piece].tolist()
            piece, taken = Piece(self._files[file], number, of), list[Row]()
            runs.append(_RowRun(piece, self.row, taken))
            if self._rows is None:
                self._rows = self._reader.rows(piece, self.row)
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

    def __init__(self, reader: FormatReader, layout: PieceLayout, partition: Partition, cursor: Any) -> None:
        strands = layout.strands(partition)
        numbers: list[int] = cursor or [0] * (2 + 2 * len(strands))
        self._number, self._given, self._places = numbers[0], numbers[1], list(numbers[2:])
        if len(self._places) != 2 * len(strands):
            raise StokerError("the saved position is not one of these shards, or their options have changed")
        self._strands = [
            _Strand(reader, layout.files, *strand, self._places[2 * index : 2 * index + 2])
            for index, strand in enumerate(strands)
        ]
        self._seed = derive(partition.seed, "window", partition.number) if layout.shuffle else None
        self._closed, self._threads, self._pid = reader.closed, layout.files[0].store.threads, os.getpid()
        self._rows: list[Row] = []  # the rest of the window, last first
        # `where` names the last row from these. Keeping the rows would keep all that stages add to them.
        self._reader, self._order, self._runs = reader, list[int](), list[tuple[Piece, int, int]]()
        self._last: Row = {}
        self._origins: list[Origin] | None = None  # after `keep_origins`: the window's, in file order
        self._ahead: list[Future[list[_RowRun]]] = []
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

    def where(self) -> str:
        index = self._last_index()
        for piece, first, count in self._runs:
            if 0 <= index < count:
                return self._reader.name(piece, first + index, self._last)
            index -= count
        return "the end of the shards"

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

    def _next_window(self) -> None:
        if self._ended:
            raise StopIteration
        if self._is_closed or self._pid != os.getpid():
            raise Closed("this iterator over shards is closed, or belongs to another process")
        if not self._pool:
            self._pool = ThreadPoolExecutor(self._threads, "shards")
            self._read_ahead(self._pool)
        # A future that failed stays in the list, so its error comes again at each call.
        runs = [run for future in self._ahead for run in future.result()]
        rows = [row for run in runs for row in run.rows]
        self._runs = [(piece, first, len(taken)) for piece, first, taken in runs]
        if self._origins is not None:
            self._origins = [  # with copies, since a stage may change a row's `__key__`
                partial(self._reader.origin, piece, index, row.copy() if isinstance(row, dict) else row)
                for piece, first, taken in runs
                for index, row in enumerate(taken, first)
            ]
        if self._started:
            self._number, self._given, self._places = self._number + 1, 0, self._ahead_places
        self._started = True
        if not self._ahead:
            self._ended = True
            self.close()
            raise StopIteration
        if self._seed is not None:
            self._order = _shuffled(len(rows), derive(self._seed, self._number)).tolist()
            rows = [rows[index] for index in self._order]
        self._rows = rows[self._given :][::-1]
        self._read_ahead(self._pool)

    def _read_ahead(self, pool: ThreadPoolExecutor) -> None:
        self._ahead_places = [number for strand in self._strands for number in (strand.piece, strand.row)]
        self._ahead = [pool.submit(strand.take) for strand in self._strands if not strand.finished]


def _end_threads(pool: ThreadPoolExecutor, closed: threading.Event) -> None:
    closed.set()
    pool.shutdown(wait=False, cancel_futures=True)
