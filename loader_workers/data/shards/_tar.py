"""WebDataset tars: members that follow each other and share a name up to its first dot make a row.

A tar has no index, but its headers lie at multiples of 512 bytes and have checksums, so a piece can find the
first one after its start. That member's name may be in a long-name header before the piece, and the next
member's row may have begun there too. So a row belongs to the piece that has the header *before* the last
member of the row before it: the pieces on both sides of a cut can tell where that is.
"""

import io
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import groupby, islice
from zlib import adler32

from loader_workers.data.shards._listing import File
from loader_workers.data.shards._reader import (
    Corrupt,
    FormatReader,
    Grain,
    Piece,
    Place,
    Row,
    check_format,
    refuse,
)
from loader_workers.errors import StokerError

_BLOCK = 512
_END = bytes(_BLOCK)
_REGULAR, _WITHOUT_DATA, _EXTENSIONS = b"0\x007", b"123456", b"xXgLK"
_MAX_EXTENSION_BYTES = 1 << 20
_LINKS = {ord("1"): ("a hard link", "--hard-dereference"), ord("2"): ("a symbolic link", "--dereference")}
# Any length of zeros is the padding of some record size, so only the sizes that people choose can count.
_BLOCKING_FACTORS = (*range(1, 129), 200, 250, 400, 500, 1000, 2000, 4000, *(1 << n for n in range(8, 14)))
_DEFAULT_RECORD_BYTES = 20 * _BLOCK
_MAX_PADDING_BYTES = (max(_BLOCKING_FACTORS) + 2) * _BLOCK
_MAX_KEYS = 1 << 12
_METADATA = re.compile(r"__[^/]*__($|/)")
_CUT_SHORT = "the file is cut short"
_NESTED = "compress such shards (.tar.gz), so that each is read from its start"
_ADJACENT = "a sample's members must follow each other, as `tar --sort=name` writes them"


class TarReader(FormatReader):
    def grain(self, file: File, head: bytes) -> Grain:
        _check_head(file, head)
        _check_adjacent(file, head)
        largest = free = 0
        for at in range(0, len(head), _BLOCK):
            if (size := _size(head[at : at + _BLOCK])) is not None:
                if at < free:  # a member is itself a tar, so only reading from the start finds the rows
                    return Grain(largest, sys.maxsize)
                largest, free = max(largest, size), at + _BLOCK + size
        return Grain(largest, min(largest, self.max_row_bytes) + _BLOCK, 16)

    def rows(self, piece: Piece, skip: int) -> Iterator[tuple[int, Row]]:
        return islice(self._rows(piece), skip, None)

    def place(self, piece: Piece, index: int, row: Row) -> Place:
        assert isinstance(row, dict)
        return "key", row["__key__"]

    def name(self, piece: Piece, index: int, row: Row) -> str:
        if not isinstance(row, dict) or row.get("__key__") is None:  # a stage has taken it out of the row
            return f"{piece.file.name}, row {index + 1} after byte {piece.start}"
        return super().name(piece, index, row)

    def _rows(self, piece: Piece) -> Iterator[tuple[int, Row]]:
        file, columns, limit = piece.file, self.columns, self.max_row_bytes
        start, stop = piece.start, piece.stop if piece.number + 1 < piece.of else sys.maxsize
        stream = self.stream(piece)
        last_header = anchor = -1 if start else 0
        row: dict | None = None  # None while passing a row that is refused, or is another piece's
        key, row_bytes, kept_bytes = None, 0, 0
        keys = _Keys(file)
        suffixes: list[str] | None = None  # also those not in `columns`; None in another piece's row
        try:
            for at, name, size, link in _members(stream, piece):
                data = None
                if at < stop < at + _BLOCK + size:
                    data = stream.read(size if size <= limit else min(size, _BLOCK))
                    if any(_size(data[i : i + _BLOCK]) is not None for i in range(0, len(data), _BLOCK)):
                        raise Corrupt(f"the member {name} is itself a tar; {_NESTED}")
                base = name.rfind("/") + 1
                dot = name.find(".", base)
                suffix = name[dot + 1 :].lower()
                wanted = columns is None or suffix in columns
                if dot > base and (wanted or not link) and not (name[0] == "_" and _METADATA.match(name)):
                    if name[:dot] != key:
                        if suffixes:
                            keys.add(key, suffixes)
                        if row:
                            yield row_bytes, self._whole(file, row) if columns else row
                        if anchor >= stop:
                            return
                        key, row_bytes, kept_bytes = name[:dot], 0, 0
                        row = {"__key__": key} if anchor >= start else None
                        suffixes = [] if row else None
                    if suffixes is not None:
                        suffixes.append(suffix)
                    anchor = last_header
                    row_bytes += size + _BLOCK
                    if row and wanted:
                        kept_bytes += size
                        if kept_bytes > limit or suffix in row or link:
                            problem = self.too_large() if kept_bytes > limit else _bad_member(name, link)
                            yield row_bytes, partial(refuse, f"{file.name}, key {key}", problem)
                            row = None
                        else:
                            row[suffix] = stream.read(size) if data is None else data
                last_header = at
        except Corrupt as error:
            place = "" if key is None else f", at key {key}"
            raise StokerError(f"{file.url}{place}: {error}") from None
        if suffixes:
            keys.add(key, suffixes)
        if row:
            yield row_bytes, self._whole(file, row) if columns else row

    def _whole(self, file: File, row: dict) -> Row:
        for column in self.columns or ():
            if column not in row:
                problem = f"there is no column {column!r}; {_ADJACENT}"
                return partial(refuse, f"{file.name}, key {row['__key__']}", problem)
        return row


class _Keys:
    """Finds a sample whose members lie apart. A key that comes back with a suffix it had is a new sample."""

    def __init__(self, file: File) -> None:
        self._file, self._suffixes = file, dict[str | None, list[str]]()

    def add(self, key: str | None, suffixes: list[str]) -> None:
        if before := self._suffixes.get(key):
            if set(before).isdisjoint(suffixes):
                raise StokerError(
                    f"{self._file.url}: {key}.{before[0]} and {key}.{suffixes[0]} lie apart, "
                    f"so each would be half a row; {_ADJACENT}"
                )
        elif len(self._suffixes) < _MAX_KEYS:  # a compressed file is one piece, however many rows it has
            self._suffixes[key] = suffixes


def _check_adjacent(file: File, head: bytes) -> None:
    """Refuse scattered members at start-up. Reading would find them later, or with small pieces never."""
    members, whole = [], False
    with suppress(Corrupt):  # the head ends anywhere, and reading reports any real damage later
        for _, name, _, link in _members(io.BytesIO(head), Piece(file, 0, 1)):
            base = name.rfind("/") + 1
            if (dot := name.find(".", base)) > base and not link and not _METADATA.match(name):
                members.append((name[:dot], name[dot + 1 :].lower()))
        whole = True
    rows = [(key, [suffix for _, suffix in row]) for key, row in groupby(members, lambda one: one[0])]
    keys = _Keys(file)
    for key, suffixes in rows if whole else rows[:-1]:
        keys.add(key, suffixes)


def _bad_member(name: str, link: tuple[str, str] | None) -> str:
    if link:
        return f"{name} is {link[0]}, which has no bytes of its own; write the tar with `tar {link[1]}`"
    return f"{name} is there twice"


def _members(
    stream: io.BufferedIOBase, piece: Piece
) -> Iterator[tuple[int, str, int, tuple[str, str] | None]]:
    """Each header's offset, with the member's name, size and entry in `_LINKS`, and the stream at its data.

    The name is empty for all but regular files and links.
    """
    read, seek = stream.read, stream.seek
    at = seek(piece.start + -piece.start % _BLOCK)
    header = read(_BLOCK)
    if not piece.start:
        _check_head(piece.file, header)
    while piece.start and at < piece.stop and _size(header) is None:
        at, header = at + _BLOCK, read(_BLOCK)
    if piece.start and at >= piece.stop:
        return
    extended: dict[bytes, bytes] = {}
    while (size := _size(header)) is not None:
        kind = header[156]
        if kind in _EXTENSIONS:
            if size > _MAX_EXTENSION_BYTES:
                raise Corrupt(f"the header at byte {at} is corrupt")
            if len(data := read(size)) < size:
                raise Corrupt(_CUT_SHORT)
            if kind == ord("L"):
                extended[b"path"] = data.partition(b"\0")[0]
            elif kind in b"xX" and (b"path=" in data or b"size=" in data):
                extended |= _pax_records(data, at)
        else:
            name = header[:100].partition(b"\0")[0]
            if header[345] and header[257:263] == b"ustar\0":
                name = header[345:500].partition(b"\0")[0] + b"/" + name
            if kind == ord("S") or (extended and any(one.startswith(b"GNU.sparse") for one in extended)):
                raise Corrupt(f"the member at byte {at} is sparse; write the tar without --sparse")
            if extended:
                name, size, extended = extended.get(b"path", name), int(extended.get(b"size", size)), {}
            if kind in _REGULAR:
                yield at, name.decode(errors="surrogateescape"), size, None
            elif kind in _LINKS:
                size = 0
                yield at, name.decode(errors="surrogateescape"), size, _LINKS[kind]
            else:
                size = 0 if kind in _WITHOUT_DATA else size
                yield at, "", size, None
        at += _BLOCK + size + -size % _BLOCK
        if at > sys.maxsize:
            raise Corrupt(_CUT_SHORT)
        seek(at)
        header = read(_BLOCK)
    _check_end(stream, header, at, piece)


def _size(header: bytes) -> int | None:
    """The size of the data after a header, or None if this is no header or its checksum is wrong."""
    field = header[148:156]
    try:
        checksum = int(field.strip(b"\0 "), 8)
        if header[124] == 0x80:
            size = int.from_bytes(header[125:136])
        else:
            size = int(header[124:136].strip(b"\0 ") or b"0", 8)
    except ValueError:
        return None
    # Adler-32's low half is the sum of the bytes modulo 65521, at a tenth of the cost of sum().
    # The checksum counts its own field as eight spaces.
    error = (adler32(header, 0) & 0xFFFF) - sum(field) + 256 - checksum
    return size if error % 65521 == 0 and size >= 0 and len(header) == _BLOCK else None


def _pax_records(data: bytes, at: int) -> dict[bytes, bytes]:
    records = {}
    while data:
        length = data[:20].partition(b" ")[0]
        if not length.isdigit() or not len(length) < int(length) <= len(data):
            raise Corrupt(f"the header at byte {at} is corrupt")
        name, _, value = data[len(length) + 1 : int(length) - 1].partition(b"=")
        if name == b"size" and not (value.isdigit() and len(value) < 20):
            raise Corrupt(f"the header at byte {at} is corrupt")
        records[name], data = value, data[int(length) :]
    return records


def _check_head(file: File, head: bytes) -> None:
    if _size(head[:_BLOCK]) is None and not head.startswith(_END):
        if head[257:262] == b"ustar":
            problem = _CUT_SHORT if len(head) < _BLOCK else "the first header is corrupt"
            raise StokerError(f"{file.url}: {problem}")
        check_format(file, head, "a tar archive")
        raise StokerError(f"{file.url} is not a tar archive, or is cut short")


def _check_end(stream: io.BufferedIOBase, block: bytes, at: int, piece: Piece) -> None:
    """Reads to the end of the file, which also checks the checksum of a compressed one."""
    if len(block) < _BLOCK:
        raise Corrupt(_CUT_SHORT)
    if block != _END:
        raise Corrupt(f"the header at byte {at} is corrupt")
    zeros = _BLOCK
    while zeros <= _MAX_PADDING_BYTES and (block := stream.read(1 << 16)):
        if block.strip(b"\0"):
            nested = f". If a member is itself a tar, {_NESTED}" if piece.start else ""
            raise Corrupt(
                f"the archive ends at byte {at} but the file goes on, so it is corrupt or joined{nested}"
            )
        zeros += len(block)
    if not _is_padding(zeros, at + zeros):
        raise Corrupt(
            f"from byte {at} there are more zeros than a tar's padding, as in an unfinished download; "
            "fetch the file again, or if it is whole, write it with tar's default blocking factor"
        )


def _is_padding(zeros: int, file_bytes: int) -> bool:
    """A tar ends with two blocks of zeros, and then as many as fill its last record."""
    fill = zeros - 2 * _BLOCK
    records = (factor * _BLOCK for factor in _BLOCKING_FACTORS)
    return fill <= _DEFAULT_RECORD_BYTES or any(fill < one and not file_bytes % one for one in records)
