"""JSON Lines. A piece has the lines that begin in it. A line is parsed only when its turn comes."""

import bisect
import codecs
import json
import re
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import islice
from operator import itemgetter
from typing import Any

from loader_workers.data.shards._listing import File
from loader_workers.data.shards._reader import (
    Corrupt,
    FormatReader,
    Grain,
    Piece,
    Place,
    Row,
    check_format,
    missing_column,
    row_name,
)
from loader_workers.errors import BadRow, StokerError

MAX_COUNTED_BYTES = 128 << 20
"""Further into a plain file, a bad line is named by its byte, since counting lines would take too long."""
_COUNT_BYTES = 4 << 20
_SKIP_BYTES = 1 << 16
_BLANK = b" \t\r\n" + codecs.BOM_UTF8
_PANDAS_COLUMNS = re.compile(rb'\{"[^"]*":\{"\d+":')


class JsonlReader(FormatReader):
    def grain(self, file: File, head: bytes) -> Grain:
        _check_head(file, head)
        line_bytes = len(head) // max(head.count(b"\n"), 1)
        return Grain(line_bytes, max(line_bytes, 64), 16)

    def rows(self, piece: Piece, skip: int) -> Iterator[tuple[int, Row]]:
        for place, line in islice(self._lines(piece), skip, None):
            yield len(line) or self.max_row_bytes, partial(self._parse, piece.file, place, line)

    def place(self, piece: Piece, index: int, row: Row) -> Place:
        assert isinstance(row, partial)
        file, place, _ = row.args
        return self._line_at(file, place)

    def _lines(self, piece: Piece) -> Iterator[tuple[int, bytes]]:
        """Each line's offset (in a compressed file, its number) and its bytes; no bytes if it is too long."""
        file, limit, number = piece.file, self.max_row_bytes, 0
        at, stop = max(piece.start - 1, 0), float("inf") if file.compression else piece.stop
        stream = self.stream(piece)

        def pass_line(at: int) -> int:
            while at < stop and (part := stream.readline(_SKIP_BYTES)):
                at += len(part)
                if part.endswith(b"\n"):
                    break
            return at

        try:
            if piece.start:
                stream.seek(at)
                at = pass_line(at)
            else:
                _check_head(file, stream.peek())
            while at < stop and (line := stream.readline(limit + len(b"\r\n"))):
                number += 1
                place = number if file.compression else at
                at += len(line)
                if len(line) > limit and len(line) - line.endswith(b"\n") - line.endswith(b"\r\n") > limit:
                    ended, line = line.endswith(b"\n"), b""
                    yield place, line
                    at = at if ended else pass_line(at)
                elif line[0] not in _BLANK or line.strip(_BLANK):
                    if number == 1 and not piece.start and not line.endswith(b"\n"):
                        check_only_line(file, line)
                    yield place, line
        except Corrupt as error:
            raise StokerError(f"{file.url}, after line {number}: {error}") from None

    def _parse(self, file: File, place: int, line: bytes) -> dict[str, Any]:
        try:
            row = json.loads(line.decode().removeprefix("\ufeff"))
            if type(row) is dict:
                return row if self.columns is None else {name: row[name] for name in self.columns}
            problem = "the line is JSON, but not an object in braces"
        except KeyError as error:
            problem = missing_column(error.args[0], row)
        except UnicodeDecodeError as error:
            problem = f"the byte 0x{line[error.start]:02x} is not UTF-8"
        except json.JSONDecodeError as error:
            problem = f"not JSON: {error.msg} (character {error.pos + 1})" if line else self.too_large()
        except (ValueError, RecursionError):
            problem = "the JSON has a number that is too long, or is nested too deeply"
        raise BadRow(row_name(file, self._line_at(file, place)), problem)

    def _line_at(self, file: File, place: int) -> Place:
        if file.compression:
            return "line", place
        if place > MAX_COUNTED_BYTES:
            return "byte", place
        known = self._newlines.setdefault(file, [(0, 0)])
        at, count = known[bisect.bisect(known, place, key=itemgetter(0)) - 1]
        while at < place:
            stop = min(at + _COUNT_BYTES, place)
            at, count = stop, count + self._count(file, at, stop)
            bisect.insort(known, (at, count))
        return "line", 1 + count

    def _count(self, file: File, start: int, stop: int) -> int:
        return file.store.fetch(file.path, file.stat, start, stop, self.closed).count(b"\n")

    @cached_property
    def _newlines(self) -> dict[File, list[tuple[int, int]]]:
        """By file, sorted offsets with the count of newlines before each, so that none is counted twice."""
        return {}


def check_only_line(file: File, line: bytes) -> None:
    """By default pandas writes {column: {index: value}} with no newline, which would pass for one row."""
    if not _PANDAS_COLUMNS.match(line):
        return
    try:
        first, *others = json.loads(line).values()
    except (ValueError, RecursionError):
        return  # a bad row, which is reported in its turn
    if type(first) is not dict or len(first) < 2:
        return
    if all(type(other) is dict and other.keys() == first.keys() for other in others):
        raise StokerError(
            f"{file.url} is a whole table in one JSON object, as pandas writes by default; "
            'write it with to_json(path, orient="records", lines=True)'
        )


def _check_head(file: File, head: bytes) -> None:
    check_format(file, head, "JSONL")
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in head[:4]:
        raise StokerError(f"{file.url} is UTF-16, UTF-32 or binary; save it as UTF-8")
    text = head.lstrip(_BLANK)
    if re.match(rb"\[\s*\{", text):
        raise StokerError(
            f"{file.url} is one JSON array; write an object on each line, as `jq -c '.[]'` does"
        )
    if b"}\r{" in text.partition(b"\n")[0]:
        raise StokerError(f"{file.url}: lines end in CR alone; save it with LF or CRLF")
