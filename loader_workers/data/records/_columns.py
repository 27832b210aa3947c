"""Parquet and Arrow, with their values as JSON would have them."""

import io
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from loader_workers.data.shards._listing import File
from loader_workers.errors import StokerError, require

_BATCH_ROWS = 256
_JSON = "arrow.json"
"""The type in which `datasets` stores values whose structure varies, such as the parameters of tools."""


class Parsed(dict[str, Any]):
    """A row of a file that has values of Arrow's JSON type."""

    unparsed: dict[str, Any]
    """The row with those values as strings."""


def columnar_rows(file: File, stream: io.BufferedReader) -> Iterator[dict[str, Any]]:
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
        for part in slices:
            rows, struct = map(_without_nulls, part.to_pylist()), arrow.struct(part.schema)
            yield from (_parsed_row(row, struct) for row in rows) if _JSON in str(struct) else rows
    except (arrow.ArrowException, OSError, ValueError) as error:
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


def _parsed_row(row: dict[str, Any], struct: Any) -> Parsed:
    parsed = Parsed(_parsed(row, struct))
    parsed.unparsed = row
    return parsed


def _parsed(value: Any, kind: Any) -> Any:
    if isinstance(value, dict):
        return {key: _parsed(one, kind.field(key).type) for key, one in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_parsed(one, kind.value_type) for one in value]
    return (
        json.loads(value)
        if isinstance(value, str) and getattr(kind, "extension_name", "") == _JSON
        else value
    )
