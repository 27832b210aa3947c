"""Lines of UTF-8 text, from plain or gzipped files.

Only LF ends a line. A TAB, U+0085 or U+2028 inside a sentence stays there, so parallel files
stay aligned.
"""

import codecs
import gzip
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO, cast

from loader_workers.errors import StokerError

__all__ = ["MAX_LINE_BYTES", "decode_lines", "is_gzip", "read_lines"]

MAX_LINE_BYTES = 16 << 20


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
    """The lines of a stream, each yielded as soon as it is complete. `name` is for error messages."""
    for number, raw in enumerate(iter(partial(stream.readline, MAX_LINE_BYTES + len(b"\r\n")), b""), 1):
        if number == 1 and not raw.endswith(b"\n"):  # perhaps the whole file
            if raw == codecs.BOM_UTF8:
                return
            if b"\r" in raw[:-1]:
                raise StokerError(f"{name}, line 1: lines end in CR alone; save the text with LF or CRLF")
        line = raw.removesuffix(b"\n").removesuffix(b"\r")
        if len(line) > MAX_LINE_BYTES:
            raise StokerError(f"{name}, line {number}: longer than the limit of {MAX_LINE_BYTES >> 20} MiB")
        try:
            yield line.decode("utf-8-sig" if number == 1 else "utf-8")
        except UnicodeDecodeError as error:
            raise StokerError(
                f"{name}, line {number}: the byte 0x{error.object[error.start]:02x} is not UTF-8; "
                "save the text as UTF-8"
            ) from None
