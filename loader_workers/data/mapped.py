"""Files that all the loaders of a host read through one shared mapping."""

import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Self

from loader_workers.errors import StokerError

__all__ = ["Mapped"]


class Mapped:
    """The bytes of an open file. The pages belong to the kernel's cache, so loaders add no copies."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self.name = name
        self._stamp = _stamp(file.fileno())
        self.size = self._stamp[0]
        self._descriptor = os.dup(file.fileno())
        self._bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if self.size else b""
        weakref.finalize(self, os.close, self._descriptor)

    @classmethod
    def open(cls, path: Path) -> Self:
        try:
            with path.open("rb") as file:
                return cls(file, str(path))
        except OSError as error:
            raise StokerError(f"{path}: {error.strerror}") from None

    @classmethod
    def spool(cls, chunks: Iterable[bytes], name: str) -> Self:
        """Map what cannot be read in place, through a nameless file that no crash can leave behind."""
        try:
            with tempfile.TemporaryFile() as file:
                file.writelines(chunks)
                file.flush()
                return cls(file, name)
        except OSError as error:
            raise StokerError(
                f"cannot unpack {name} into {tempfile.gettempdir()}: {error.strerror}; "
                "set TMPDIR to a folder with room"
            ) from None

    def read(self, start: int, end: int) -> bytes:
        self._check()
        return self._bytes[start:end]

    def line_end(self, position: int, reach: int) -> int:
        """Just past the next LF, or `position + reach` if there is none before that."""
        self._check()
        return self._bytes.find(b"\n", position, position + reach) + 1 or position + reach

    def _check(self) -> None:
        # A rewritten file would give other examples, and a shortened one a SIGBUS.
        if _stamp(self._descriptor) != self._stamp:
            raise StokerError(f"{self.name} has changed since it was indexed; restore it, or start a new run")


def _stamp(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns
