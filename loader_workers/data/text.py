"""Lines of UTF-8 text, from plain or gzipped files.

Only LF ends a line. A TAB, a stray CR, U+0085 or U+2028 inside a sentence stays there, so parallel files
stay aligned.
"""

import codecs
import gzip
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO, cast

from loader_workers.data._signatures import refuse_other_formats
from loader_workers.errors import StokerError

__all__ = ["MAX_LINE_BYTES", "check_length", "decode_lines", "is_gzip", "read_lines"]

MAX_LINE_BYTES = 16 << 20
_MAX_STRAY_CRS = 100


def is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a file, without their endings. A name that ends in `.gz` means gzip."""
    try:
        with (gzip.open if is_gzip(path) else open)(path, "rb") as stream:
            yield from decode_lines(cast(BinaryIO, stream), str(path))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise StokerError(f"{path} is not a whole gzip file: {error}") from None
    except OSError as error:
        raise StokerError(f"{path}: {error.strerror}") from None


def decode_lines(stream: BinaryIO, name: str) -> Iterator[str]:
    """The lines of a stream, each yielded as soon as it is complete. `name` is for error messages.

    A few CRs inside lines are kept as text. With as many such CRs as lines, the file ends its lines in CR
    alone, and is refused. Lines are held back for as long as that is undecided.
    """
    held: list[str] = []
    inner_crs = 0
    for number, raw in enumerate(iter(partial(stream.readline, MAX_LINE_BYTES + len(b"\r\n")), b""), 1):
        if number == 1:
            if raw == codecs.BOM_UTF8:
                return
            refuse_other_formats(raw, name, "plain text", "unpack or export it as UTF-8 text")
            raw = raw.removeprefix(codecs.BOM_UTF8)
        if len(raw) > MAX_LINE_BYTES:
            check_length(raw, name, number)
        try:
            line = raw.rstrip(b"\r\n").decode()  # CRLF that was written in text mode on Windows is CR CR LF
        except UnicodeDecodeError as error:
            raise StokerError(
                f"{name}, line {number}: the byte 0x{error.object[error.start]:02x} is not UTF-8; "
                "save the text as UTF-8"
            ) from None
        # Crawled text has the odd NUL inside a line. UTF-16 and UTF-32 have one beside every line end.
        if "\0" in line and (line.count("\0") > 1 or "\0" in (line[0], line[-1])):
            raise StokerError(
                f"{name}, line {number}: NUL bytes, as in UTF-16, UTF-32 or a binary or damaged file; "
                "save the text as UTF-8, without them"
            )
        if "\r" in line:
            inner_crs += line.count("\r")
            if line.count("\r") > _MAX_STRAY_CRS or raw.endswith(b"\r") or len(held) > _MAX_STRAY_CRS:
                raise _cr_error(name, number)
        if inner_crs:
            held.append(line)
            if inner_crs < number:
                yield from held
                held.clear()
        else:
            yield line
    if held:
        raise _cr_error(name, number + 1 - len(held))


def check_length(raw: bytes, name: str, number: int) -> None:
    line = raw.removesuffix(b"\n").removesuffix(b"\r")
    if len(line) > MAX_LINE_BYTES:
        if line.count(b"\r") > _MAX_STRAY_CRS:
            raise _cr_error(name, number)
        raise StokerError(f"{name}, line {number}: longer than the limit of {MAX_LINE_BYTES >> 20} MiB")


def _cr_error(name: str, number: int) -> StokerError:
    return StokerError(f"{name}, line {number}: lines end in CR alone; save the text with LF or CRLF")
