"""The `Records` data set."""

import os
from array import array
from bisect import bisect_right
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import IO, Any, NamedTuple

from loader_workers.data.mapped import Mapped, spooling
from loader_workers.data.records._files import list_record_files
from loader_workers.data.records._formats import open_rows
from loader_workers.data.shards._listing import File, at_start
from loader_workers.errors import BadRow, StokerError

Convert = Callable[[dict[str, Any]], bytes]
_GOOD, _BAD = b"+", b"-"


class _Index(NamedTuple):
    offsets: array
    numbers: array
    """Each row's line or row in its file."""
    ends: list[int]
    """For each file, the rows up to its end."""
    units: list[str]


class Records:
    """The rows of some files, each converted once and kept in a temporary file that all loaders share.

    `records[i]` gives the bytes that `convert` made of a row, or raises `BadRow`.

    Args:
        files: Files, folders, globs or URLs. docs/reference/recipes/finetune.md lists the formats.
        convert: Turns a row's dict into the bytes to keep. It raises `StokerError` for a bad row.
        columns: The header of a CSV or TSV file is the first line that has one of these lower-case names.
        splits: Of a folder with a `DatasetDict`, the first of these splits that it has is read.
    """

    def __init__(
        self,
        files: Sequence[str | os.PathLike[str]],
        convert: Convert,
        columns: Collection[str],
        splits: Sequence[str] = ("train",),
    ) -> None:
        listed = list_record_files([os.fspath(one) for one in files], splits)
        self.urls = [file.url for file in listed]
        self.name = self.urls[0] + f" and {len(listed) - 1:,} more" * (len(listed) > 1)
        """Of the files, for messages."""
        with spooling(self.name) as spool:
            fill = partial(_fill, spool, listed, convert, columns)
            self._index = at_start({file.store for file in listed}, fill)
            self._spool = Mapped(spool, self.name)
        if not len(self):
            raise StokerError(f"{self.name} has no rows")

    def __len__(self) -> int:
        return len(self._index.numbers)

    def __getitem__(self, index: int) -> bytes:
        stored = self._spool.read_unmapped(self._index.offsets[index], self._index.offsets[index + 1])
        if stored.startswith(_BAD):
            raise BadRow(self.where(index), stored[1:].decode())
        return stored[1:]

    def where(self, index: int) -> str:
        """The row's file and its place there."""
        file = bisect_right(self._index.ends, index)
        return f"{self.urls[file]}, {self._index.units[file]} {self._index.numbers[index]}"


def _fill(spool: IO[bytes], files: list[File], convert: Convert, columns: Collection[str]) -> _Index:
    index = _Index(array("q", [0]), array("q"), [], [])
    for file in files:
        with open_rows(file, columns) as (unit, rows):
            for number, row in rows:
                try:
                    stored = _BAD + row.encode() if isinstance(row, str) else _GOOD + convert(row)
                except StokerError as error:
                    stored = _BAD + str(error).encode(errors="backslashreplace")
                index.offsets.append(index.offsets[-1] + spool.write(stored))
                index.numbers.append(number)
        index.ends.append(len(index.numbers))
        index.units.append(unit)
    spool.flush()
    return index
