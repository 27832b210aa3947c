"""Parquet. A piece has the row groups whose middle row lies in it. Only the wanted columns are fetched."""

import io
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, pairwise, repeat
from typing import Any, NamedTuple

import numpy as np

from loader_workers.data.shards._listing import File
from loader_workers.data.shards._reader import (
    FormatReader,
    Grain,
    Piece,
    Place,
    Row,
    check_format,
    missing_column,
    refuse,
)
from loader_workers.errors import StokerError, require

_TAIL_BYTES = 1 << 16  # what pyarrow reads first, to find the footer
_HELD_BYTES = 4 << 20
"""Row groups up to this size are fetched whole. Larger ones are read page by page."""
_GAP_BYTES = 1 << 14
_BATCH_BYTES = 1 << 18
_MAX_BATCH_ROWS = 1024
_MAX_FOOTERS = 32
_WIDTHS = {"INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8}


class _Footer(NamedTuple):
    metadata: Any
    tail: bytes
    leaves: list[int]
    """The indices of the file's physical columns that hold the wanted columns."""
    first_rows: list[int]
    """The index of each row group's first row, followed by the file's count of rows."""


class _Group(NamedTuple):
    number: int
    row_bytes: int
    spans: list[tuple[int, int]]


class ParquetReader(FormatReader):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._arrow, self._parquet = require("pyarrow", "shards"), require("pyarrow.parquet", "shards")
        self._footers: dict[File, _Footer] = {}
        self._lock = threading.Lock()

    def grain(self, file: File, head: bytes) -> Grain:
        group_bytes = -(-file.stat.size // max(self._footer(file).metadata.num_row_groups, 1))
        return Grain(group_bytes, group_bytes)

    def rows(self, piece: Piece, skip: int) -> Iterator[tuple[int, Row]]:
        file, footer = piece.file, self._footer(piece.file)
        groups: list[_Group] = []
        for number in _groups_in(piece, footer.first_rows):
            count = footer.first_rows[number + 1] - footer.first_rows[number]
            if not groups and skip >= count:
                skip -= count
            elif count:
                groups.append(_group(footer, number))
        source = _Source(self, file, footer.tail)
        for index, group in enumerate(groups):
            first, last = footer.first_rows[group.number : group.number + 2]
            if group.row_bytes > self.max_row_bytes:
                for row in range(first + skip, last):
                    yield group.row_bytes, self._refusal(file, row)
            else:
                source.hold(groups[index:])
                with self._errors(f"{file.url}, rows {first + 1} to {last}"):
                    yield from self._read(file, footer, source, group, skip)
            skip = 0

    def place(self, piece: Piece, index: int, row: Row) -> Place:
        first_rows = self._footer(piece.file).first_rows
        return "row", first_rows[_groups_in(piece, first_rows).start] + index + 1

    def _read(
        self, file: File, footer: _Footer, source: "_Source", group: _Group, skip: int
    ) -> Iterator[tuple[int, Row]]:
        at, last = footer.first_rows[group.number : group.number + 2]
        wanted = at + skip
        request_bytes = min(max(_HELD_BYTES // max(len(group.spans), 1), 1 << 16), 1 << 20)
        # pyarrow's own threads would call back into Python, which can hang at exit and after a fork.
        batches = self._parquet.ParquetFile(
            source,
            metadata=footer.metadata,
            pre_buffer=False,
            buffer_size=1 << 14 if source.holds(group) else request_bytes,
            page_checksum_verification=True,
        ).iter_batches(
            min(max(_BATCH_BYTES // group.row_bytes, 1), _MAX_BATCH_ROWS),
            row_groups=[group.number],
            columns=self.columns,
            use_threads=False,
        )
        for batch in batches:
            if at + len(batch) > wanted:
                yield from zip(repeat(group.row_bytes), self._rows_of(batch, file, at)[max(wanted - at, 0) :])
            at += len(batch)
        if at != last:
            raise ValueError("the row group has fewer rows than the footer says")

    def _rows_of(self, batch: Any, file: File, first: int) -> list[Row]:
        rows: list[Any] = [{} for _ in range(len(batch))]
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            for row, value in zip(rows, self._values(column), strict=True):
                row[name] = value
        if batch.get_total_buffer_size() > self.max_row_bytes:
            for index in range(len(batch)):
                if batch.slice(index, 1).nbytes > self.max_row_bytes:
                    rows[index] = self._refusal(file, first + index)
        return rows

    def _values(self, column: Any) -> list:
        """Python values, but a numpy array for each list of numbers that has no null in it."""
        types, kind = self._arrow.types, column.type
        if not (types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)):
            return column.to_pylist()
        if not any(test(kind.value_type) for test in (types.is_integer, types.is_floating, types.is_boolean)):
            return column.to_pylist()
        if column.null_count or column.values.null_count:
            return [self._numbers(one.values) if one.is_valid else None for one in column]
        numbers = self._numbers(column.values)
        if types.is_fixed_size_list(kind):
            return list(numbers.reshape(len(column), kind.list_size))
        return [numbers[start:stop] for start, stop in pairwise(column.offsets.to_pylist())]

    def _numbers(self, values: Any) -> Any:
        """A copy, since torch warns of read-only arrays. `to_numpy` would import pandas."""
        if values.null_count:
            return values.to_pylist()
        types, kind, data = self._arrow.types, values.type, values.buffers()[1] or b""
        if types.is_boolean(kind):
            return np.array(values.to_pylist(), bool)
        code = "f" if types.is_floating(kind) else "i" if types.is_signed_integer(kind) else "u"
        width = kind.bit_width // 8
        return np.frombuffer(data, f"{code}{width}", len(values), values.offset * width).copy()

    def _refusal(self, file: File, row: int) -> Row:
        return partial(refuse, f"{file.name}, row {row + 1}", self.too_large())

    def _footer(self, file: File) -> _Footer:
        footer = self._footers.get(file) or self._read_footer(file)
        with self._lock:
            self._footers.pop(file, None)
            self._footers[file] = footer
            if len(self._footers) > _MAX_FOOTERS:
                del self._footers[next(iter(self._footers))]
        return footer

    def _read_footer(self, file: File) -> _Footer:
        tail = self.fetch(file, max(file.stat.size - _TAIL_BYTES, 0), file.stat.size)
        if not tail.endswith(b"PAR1"):
            head = self.fetch(file, 0, min(file.stat.size, 512))
            if head.startswith(b"PAR1"):
                raise StokerError(f"{file.url}: the file is cut short, since it has no Parquet footer")
            check_format(file, head, "a Parquet file")
            raise StokerError(f"{file.url} is not a Parquet file")
        with self._errors(f"{file.url}, in the footer"):
            opened = self._parquet.ParquetFile(_Source(self, file, tail), pre_buffer=False)
            metadata, names = opened.metadata, opened.schema_arrow.names
            paths = [f"{metadata.schema.column(leaf).path}." for leaf in range(metadata.num_columns)]
            counts = [metadata.row_group(number).num_rows for number in range(metadata.num_row_groups)]
        for column in self.columns or ():
            if column not in names and any(counts):
                raise StokerError(f"{file.url}: {missing_column(column, names)}{_hive_hint(file, column)}")
        wanted = tuple(f"{name}." for name in self.columns or names)
        leaves = [leaf for leaf, path in enumerate(paths) if path.startswith(wanted)]
        return _Footer(metadata, tail, leaves, [0, *accumulate(counts)])

    @contextmanager
    def _errors(self, where: str) -> Iterator[None]:
        # Looked up now: a suspended reader may be closed at exit, after pyarrow is gone.
        damage = self._arrow.ArrowException, OSError, ValueError, OverflowError
        try:
            yield
        except damage as error:
            raise StokerError(f"{where}: the Parquet data cannot be read ({str(error).strip()})") from None


def _hive_hint(file: File, column: str) -> str:
    if f"/{column}=" not in file.url.rpartition("/")[0]:
        return ""
    return (
        f"; it is a Hive partition column, which is only in the folder's name ({column}=...) "
        "and is not read. Write it into the files, or add it with map() to a Shards of each folder"
    )


def _groups_in(piece: Piece, first_rows: list[int]) -> range:
    def piece_of(group: int) -> int:
        return (first_rows[group] + first_rows[group + 1]) * piece.of // max(2 * first_rows[-1], 1)

    groups = range(len(first_rows) - 1)
    return groups[
        bisect_left(groups, piece.number, key=piece_of) : bisect_right(groups, piece.number, key=piece_of)
    ]


def _group(footer: _Footer, number: int) -> _Group:
    group = footer.metadata.row_group(number)
    spans, size = [], 0
    for column in map(group.column, footer.leaves):
        start = min(filter(None, (column.dictionary_page_offset, column.data_page_offset)), default=0)
        spans.append((start, start + column.total_compressed_size))
        size += max(column.total_uncompressed_size, column.num_values * _WIDTHS.get(column.physical_type, 1))
    return _Group(number, max(size // group.num_rows, 1), spans)


class _Source(io.RawIOBase):
    """A file for pyarrow, which serves pyarrow's many small reads from a few large requests."""

    def __init__(self, reader: FormatReader, file: File, tail: bytes) -> None:
        self._reader, self._file, self._at = reader, file, 0
        self._tail = file.stat.size - len(tail), tail
        self._held, self._held_groups = [self._tail], set[int]()

    def holds(self, group: _Group) -> bool:
        return group.number in self._held_groups

    def hold(self, groups: list[_Group]) -> None:
        """Unless the first of these row groups is held already, fetch as many of them as fit."""
        if self.holds(groups[0]):
            return
        self._held, size, spans = [self._tail], 0, []
        for group in groups:
            size += _GAP_BYTES + sum(stop - start for start, stop in group.spans)
            if size > _HELD_BYTES:
                break
            spans += group.spans
            self._held_groups.add(group.number)
        merged: list[list[int]] = []
        for start, stop in sorted(spans):
            if merged and start <= merged[-1][1] + _GAP_BYTES:
                merged[-1][1] = max(merged[-1][1], stop)
            else:
                merged.append([start, stop])
        self._held += [(start, self._get(start, stop)) for start, stop in merged]

    def _get(self, start: int, stop: int) -> bytes:
        stop = min(stop, self._file.stat.size)
        if not 0 <= start < stop:
            return b""
        for offset, data in self._held:
            if offset <= start and stop <= offset + len(data):
                return data[start - offset : stop - offset]
        return self._reader.fetch(self._file, start, stop)

    def read(self, size: int = -1) -> bytes:
        data = self._get(self._at, self._file.stat.size if size < 0 else self._at + size)
        self._at += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._file.stat.size)[whence]
        return self._at

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at
