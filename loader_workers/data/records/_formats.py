"""Reads one file's rows, with the library of its format."""

import io
import json
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import IO, Any

from loader_workers.data.records._tables import table_rows
from loader_workers.data.shards._jsonl import JsonlReader
from loader_workers.data.shards._listing import File
from loader_workers.data.shards._reader import Corrupt, Piece
from loader_workers.data.text import MAX_LINE_BYTES, decode_lines
from loader_workers.errors import StokerError, require

Rows = Iterator[tuple[int, dict[str, Any] | str]]
"""Each row's number from 1, and the row or what is wrong with it."""

_BATCH_ROWS = 256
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
                yield "row", _columnar(file, stream)
            elif file.format == "table":
                yield "line", table_rows(decode_lines(stream, file.url), file.url, columns)
            elif _ARRAY.match(head):
                yield "row", _array(file, stream)
            else:
                reader.grain(file, head)  # refuses other formats and encodings
                yield "line", _lines(stream)
    except Corrupt as error:
        raise StokerError(f"{file.url}: {error}") from None


def _lines(stream: IO[bytes]) -> Rows:
    for number, raw in enumerate(stream, 1):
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


def _columnar(file: File, stream: io.BufferedReader) -> Rows:
    arrow = require("pyarrow", "shards")
    kind, is_arrow_file = (
        "Arrow" if file.format == "Arrow" else "Parquet",
        stream.peek().startswith(b"ARROW1"),
    )

    def batches() -> Iterator[Any]:
        # Without pyarrow's threads, which would not survive the fork of the loaders.
        options = arrow.ipc.IpcReadOptions(use_threads=False)
        if kind == "Arrow" and not is_arrow_file:
            yield from arrow.ipc.open_stream(stream, options=options)
            return
        with _seekable(file, stream) as source:
            if is_arrow_file:
                opened = arrow.ipc.open_file(source, options=options)
                yield from map(opened.get_batch, range(opened.num_record_batches))
            else:
                parquet = require("pyarrow.parquet", "shards")
                opened = parquet.ParquetFile(source, pre_buffer=False, buffer_size=1 << 20)
                yield from opened.iter_batches(_BATCH_ROWS, use_threads=False)

    try:
        slices = (one.slice(at, _BATCH_ROWS) for one in batches() for at in range(0, len(one), _BATCH_ROWS))
        yield from enumerate((_without_nulls(row) for part in slices for row in part.to_pylist()), 1)
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise StokerError(f"{file.url}: the {kind} data cannot be read ({str(error).strip()})") from None


@contextmanager
def _seekable(file: File, stream: IO[bytes]) -> Iterator[IO[bytes]]:
    is_local = not file.store.origin and not file.compression
    with open(file.path, "rb") if is_local else tempfile.TemporaryFile() as source:
        if not is_local:
            shutil.copyfileobj(stream, source)
        yield source


def _without_nulls(value: Any) -> Any:
    """A column gives each object every key that any row has, with null where the object lacked it."""
    if isinstance(value, dict):
        return {key: _without_nulls(one) for key, one in value.items() if one is not None}
    return [_without_nulls(one) for one in value] if isinstance(value, list) else value
