"""What the readers of all formats share: the bytes of a piece, fetched in large ranges and unpacked."""

import gzip
import io
import threading
import zlib
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, NoReturn

from loader_workers.data._signatures import refuse_other_formats
from loader_workers.data.shards._cache import Cache
from loader_workers.data.shards._listing import File
from loader_workers.errors import BadRow, StokerError, require
from loader_workers.store.base import Closed

Row = dict[str, Any] | Callable[[], dict[str, Any]]
"""A row, or a function that makes it or raises `BadRow` when its turn comes."""
Place = tuple[Literal["line", "byte", "row", "key"], int | str]
"""Where a row lies in its file. Lines and rows count from 1, and bytes from 0."""

_BUFFER_BYTES = 1 << 16
_MAGIC = {
    "gz": (b"\x1f\x8b",),
    "zst": (b"\x28\xb5\x2f\xfd", *(bytes([n, 42, 77, 24]) for n in range(80, 96))),
}
# zstandard takes no limit on its output, and each 4 bytes of input can give 128 KiB.
_ZSTD_INPUT_BYTES = 256


class Piece(NamedTuple):
    """One of the equal parts of a file."""

    file: File
    number: int
    of: int

    @property
    def start(self) -> int:
        return self.file.stat.size * self.number // self.of

    @property
    def stop(self) -> int:
        return self.file.stat.size * (self.number + 1) // self.of


class Grain(NamedTuple):
    """How finely the files can be cut into pieces, as estimated from the first file."""

    unit_bytes: int
    """The size of a row, or of a Parquet row group."""
    piece_bytes: int
    """The smallest piece. Only small data is cut so finely, to give each partition some of all its parts."""
    shard_pieces: int = 1
    """How many such pieces are worth a partition."""


class Corrupt(StokerError):
    """A file cannot be read further. The reader that catches this adds the file and the row."""


class FormatReader:
    """Reads pieces of one format for one iterator, from several threads."""

    def __init__(
        self,
        columns: tuple[str, ...] | None,
        max_row_bytes: int,
        request_bytes: int = 1 << 20,
        cache: Cache | None = None,
    ) -> None:
        self.columns, self.max_row_bytes = columns, max_row_bytes
        self.closed = threading.Event()
        self._request_bytes, self._cache = request_bytes, cache

    def grain(self, file: File, head: bytes) -> Grain:
        """Also refuses a file of another format. `head` is the start of the file, which is not compressed."""
        raise NotImplementedError

    def rows(self, piece: Piece, skip: int) -> Iterator[tuple[int, Row]]:
        """The piece's rows after the first `skip`, each with a size that depends on the file alone."""
        raise NotImplementedError

    def place(self, piece: Piece, index: int, row: Row) -> Place:
        """Where the piece's row number `index`, which `rows` gave, lies in its file. This may be slow."""
        raise NotImplementedError

    def name(self, piece: Piece, index: int, row: Row) -> str:
        """The row's file and place, for a `BadRow`."""
        return row_name(piece.file, self.place(piece, index, row))

    def origin(self, piece: Piece, index: int, row: Row) -> dict[str, Any]:
        """The row's place and its file's full URL, as fields."""
        unit, value = self.place(piece, index, row)
        return {"file": piece.file.url, unit: value}

    def fetch(self, file: File, start: int, stop: int) -> bytes:
        if self.closed.is_set():
            raise Closed
        cache = self._cache if file.stat.version else None
        key = f"{file.url} {file.stat} {start} {stop}" + f" {file.twin}" * bool(file.twin)
        if cache and (data := cache.get(key)):
            return data
        data = file.store.fetch(file.path, file.stat, start, stop, self.closed)
        if cache:
            cache.put(key, data)
        return data

    def stream(self, piece: Piece) -> io.BufferedReader:
        """The whole file, unpacked. Reading is quick within the piece, and seeking goes only forward."""
        raw: io.RawIOBase = _Ranges(self, piece, self._request_bytes)
        if piece.file.compression:
            raw = _Unpacked(_unpack(io.BufferedReader(raw, _BUFFER_BYTES), piece.file), self.closed)
        return io.BufferedReader(raw, _BUFFER_BYTES)

    def too_large(self) -> str:
        return f"the row is larger than max_row_bytes, which is {self.max_row_bytes:,}"


def row_name(file: File, place: Place) -> str:
    unit, value = place
    return f"{file.name}, {'the line at byte' if unit == 'byte' else unit} {value}"


def refuse(where: str, problem: str) -> NoReturn:
    raise BadRow(where, problem)


def missing_column(column: str, present: Any) -> str:
    return f"there is no column {column!r}, only {', '.join(map(repr, present))[:300] or 'none'}"


def check_format(file: File, head: bytes, expected: str) -> None:
    """Refuse a file whose first bytes show another format than its suffix does."""
    refuse_other_formats(head, file.url, expected, "give it the suffix of its format, or convert it")


def check_compression(file: File, head: bytes) -> None:
    if not head.startswith(_MAGIC[file.compression]):
        expected = "a gzip file" if file.compression == "gz" else "a Zstandard file"
        check_format(file, head, expected)
        raise StokerError(f"{file.url} is not {expected}; if it is unpacked already, take that off its name")


class _Chunked(io.RawIOBase):
    def __init__(self) -> None:
        self._at, self._chunk = 0, memoryview(b"")

    def _more(self) -> bytes:
        raise NotImplementedError

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def readinto(self, buffer: Any) -> int:
        self._chunk = self._chunk or memoryview(self._more())
        size = min(len(buffer), len(self._chunk))
        buffer[:size] = self._chunk[:size]
        self._advance(size)
        return size

    def _advance(self, size: int) -> None:
        self._at += size
        self._chunk = self._chunk[size:] or memoryview(b"")  # even an empty slice would keep the bytes


class _Ranges(_Chunked):
    def __init__(self, reader: FormatReader, piece: Piece, request_bytes: int) -> None:
        super().__init__()
        self._reader, self._piece, self._request_bytes = reader, piece, request_bytes

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._advance(offset if whence == io.SEEK_CUR else offset - self._at)
        return self._at

    def _more(self) -> bytes:
        file, left = self._piece.file, self._piece.stop - self._at
        # The last row ends past the piece, so ask for a little more, and for twice as much each time after.
        extra = max(min(self._piece.stop - self._piece.start, self._request_bytes) // 16, 1 << 14)
        wanted = abs(left) + extra if abs(left) <= self._request_bytes else self._request_bytes
        stop = min(self._at + wanted, file.stat.size)
        return self._reader.fetch(file, self._at, stop) if self._at < stop else b""


class _Unpacked(_Chunked):
    def __init__(self, chunks: Iterator[bytes], closed: threading.Event) -> None:
        super().__init__()
        self._chunks, self._closed = chunks, closed

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        goal = self._at + offset if whence == io.SEEK_CUR else offset
        while self._at < goal and (chunk := self._chunk or memoryview(self._more())):
            self._chunk = chunk
            self._advance(min(goal - self._at, len(chunk)))
        return self._at

    def _more(self) -> bytes:
        if self._closed.is_set():
            raise Closed
        return next(self._chunks, b"")


def _unpack(packed: io.BufferedReader, file: File) -> Iterator[bytes]:
    check_compression(file, packed.peek())
    return _gunzip(packed) if file.compression == "gz" else _unzstd(packed)


def _gunzip(packed: io.BufferedReader) -> Iterator[bytes]:
    try:
        with gzip.GzipFile(fileobj=packed) as unpacked:
            while chunk := unpacked.read1(1 << 18):
                yield chunk
    except EOFError:
        raise Corrupt("the file is cut short") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise Corrupt(f"the gzip data is corrupt ({error})") from None


def _unzstd(packed: io.BufferedReader) -> Iterator[bytes]:
    """Frame by frame, because zstandard's own stream reader does not notice a truncated file."""
    zstandard = require("zstandard", "shards")
    context, frame, data = zstandard.ZstdDecompressor(), None, b""
    while data := data or packed.read(_ZSTD_INPUT_BYTES):
        frame = frame or context.decompressobj()
        try:
            chunk = frame.decompress(data)
        except zstandard.ZstdError as error:
            raise Corrupt(f"the Zstandard data cannot be unpacked ({error})") from None
        data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
        if chunk:
            yield chunk
    if frame:
        raise Corrupt("the file is cut short")
