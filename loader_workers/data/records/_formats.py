"""Reads one file's rows, with the library of its format."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

from loader_workers.data.records._columns import columnar_rows
from loader_workers.data.records._tables import table_rows
from loader_workers.data.shards._jsonl import JsonlReader, check_only_line
from loader_workers.data.shards._listing import File
from loader_workers.data.shards._reader import Corrupt, Piece
from loader_workers.data.text import MAX_LINE_BYTES, check_length, decode_lines
from loader_workers.errors import StokerError

Rows = Iterator[tuple[int, dict[str, Any] | str]]
"""Each row's number from 1, and the row or what is wrong with it."""

_ARRAY = re.compile(rb"(\xef\xbb\xbf)?\s*\[\s*[{\]]")
_NOT_AN_OBJECT = "a row must be a JSON object"


@contextmanager
def open_rows(file: File, columns: Collection[str]) -> Iterator[tuple[str, Rows]]:
    """What the rows' numbers count, which is "line" or "row", and the rows."""
    reader = JsonlReader(None, MAX_LINE_BYTES)
    try:
        with reader.stream(Piece(file, 0, 1)) as stream:
            head = stream.peek()
            if file.format in ("Parquet", "Arrow") or head.startswith(b"PAR1"):
                yield "row", enumerate(columnar_rows(file, stream), 1)
            elif file.format == "table":
                yield "line", table_rows(decode_lines(stream, file.url), file.url, columns)
            elif _ARRAY.match(head):
                yield "row", _array(file, stream)
            else:
                reader.grain(file, head)  # refuses other formats and encodings
                yield "line", _lines(file, stream)
    except Corrupt as error:
        raise StokerError(f"{file.url}: {error}") from None


def _lines(file: File, stream: IO[bytes]) -> Rows:
    for number, raw in enumerate(iter(partial(stream.readline, MAX_LINE_BYTES + len(b"\r\n")), b""), 1):
        if len(raw) > MAX_LINE_BYTES:
            check_length(raw, file.url, number)
        if number == 1 and not raw.endswith(b"\n"):
            check_only_line(file, raw)
        try:
            # Files that were joined with `cat` keep their byte-order marks.
            if not (line := raw.decode().lstrip("\ufeff").strip()):
                continue
            row = json.loads(line)
        except UnicodeDecodeError as error:
            yield number, f"the byte 0x{raw[error.start]:02x} is not UTF-8; save the file as UTF-8"
        except json.JSONDecodeError as error:
            yield number, f"not one whole JSON object: {error.msg} (character {error.pos + 1})"
        except (ValueError, RecursionError):
            yield number, "a number is too long, or nesting too deep"
        else:
            yield number, row if isinstance(row, dict) else f"{_NOT_AN_OBJECT}, with one on each line"


def _array(file: File, stream: IO[bytes]) -> Rows:
    try:
        rows = json.loads(stream.read())
    except json.JSONDecodeError as error:
        raise StokerError(f"{file.url}, line {error.lineno}: not one whole JSON array: {error.msg}") from None
    except UnicodeDecodeError:
        raise StokerError(f"{file.url} is not UTF-8; save it as UTF-8") from None
    except (ValueError, RecursionError):
        raise StokerError(f"{file.url}: a number is too long, or nesting too deep") from None
    for number, row in enumerate(rows, 1):
        yield number, row if isinstance(row, dict) else _NOT_AN_OBJECT
