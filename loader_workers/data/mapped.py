"""Read-only memory-mapped files, shared by all the loaders of a host."""

import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Self

from loader_workers.errors import StokerError, reading

__all__ = ["Mapped", "spooling"]


class Mapped:
    """A memory-mapped file. Its bytes are in the kernel's page cache, so loaders share one copy."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self.name = name
        self._indexed_stat = _size_and_mtime(file.fileno())
        self.size = self._indexed_stat[0]
        self._descriptor = os.dup(file.fileno())
        self._bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if self.size else b""
        weakref.finalize(self, os.close, self._descriptor)

    @classmethod
    def open(cls, path: Path) -> Self:
        with reading(path):
            if path.is_fifo():  # its size is 0, so it would pass for an empty file
                raise StokerError(f"{path} is a pipe, which cannot be memory-mapped; save it to a file")
            with path.open("rb") as file:
                return cls(file, str(path))

    @classmethod
    def spool(cls, chunks: Iterable[bytes], name: str) -> Self:
        """Write `chunks` to a temporary file and map it."""
        with spooling(name) as file:
            file.writelines(chunks)
            file.flush()
            return cls(file, name)

    def read(self, start: int, end: int) -> bytes:
        self._check_unchanged()
        return self._bytes[start:end]

    def read_unmapped(self, start: int, end: int) -> bytes:
        """As `read`, but the pages do not come to count as this process's memory."""
        self._check_unchanged()
        return os.pread(self._descriptor, end - start, start)

    def line_end(self, position: int, reach: int) -> int:
        """The offset just past the next LF, or `position + reach` if there is none before that."""
        self._check_unchanged()
        return self._bytes.find(b"\n", position, position + reach) + 1 or position + reach

    def _check_unchanged(self) -> None:
        # A rewritten file would give other examples, and a shortened one a SIGBUS.
        if _size_and_mtime(self._descriptor) != self._indexed_stat:
            raise StokerError(f"{self.name} has changed since it was indexed; restore it, or start a new run")


@contextmanager
def spooling(name: str) -> Iterator[IO[bytes]]:
    """A temporary file to unpack `name` into. The file has no name itself, so a crash leaves nothing."""
    try:
        with tempfile.TemporaryFile() as file:
            yield file
    except OSError as error:
        raise StokerError(
            f"cannot unpack {name} into {tempfile.gettempdir()}: {error.strerror}; "
            "set TMPDIR to a folder with room"
        ) from None


def _size_and_mtime(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns
