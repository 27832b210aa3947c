"""A rank's shared memory. Loaders on the same machine map it, and build batches straight into it."""

import ctypes
import errno
import mmap
import os
import secrets
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

_MFD_CLOEXEC = 1
_SLOTS_PER_MAPPING = 32  # each mapping costs a file descriptor


def memfd_create(name: str) -> int:
    """libc's, since conda's Python has no `os.memfd_create`. Raises `OSError` if the system has none."""
    libc = ctypes.CDLL(None, use_errno=True)
    if not hasattr(libc, "memfd_create"):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    if (descriptor := libc.memfd_create(name.encode(), _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


@dataclass(eq=False)
class Slot:
    """Room for one batch."""

    mapping: mmap.mmap
    start: int
    """The offset in the mapping."""
    offset: int
    """The offset in the arena."""
    size: int
    unpin: Callable[[], None] | None = None

    def view(self, size: int) -> np.ndarray:
        return np.ndarray(size, np.uint8, self.mapping, self.start)


class Arena:
    """One sparse, anonymous file (a memfd), so nothing outlives the process or fills /dev/shm."""

    def __init__(self) -> None:
        self.address: list[int | str] = []
        """Empty if the memory cannot be shared."""
        self.error = ""
        """Why the memory cannot be shared."""
        self._size = 0
        self._descriptor: int | None = None
        name = f"stoker-{secrets.token_hex(8)}"
        try:
            self._descriptor = memfd_create(name)
            self.address = [os.getpid(), self._descriptor, name]
        except OSError as error:
            self.error = f"memfd_create failed: {error.strerror}"

    def extend(self, slot_bytes: int) -> list[Slot]:
        base, length = self._size, slot_bytes * _SLOTS_PER_MAPPING
        self._size += length
        if self._descriptor is None:
            mapping = mmap.mmap(-1, length)
        else:
            os.ftruncate(self._descriptor, self._size)
            mapping = mmap.mmap(self._descriptor, length, offset=base)
        return [Slot(mapping, start, base + start, slot_bytes) for start in range(0, length, slot_bytes)]

    def close(self) -> None:
        """Batches that are still alive keep their own mappings."""
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


class MappedArenas:
    """A loader's view of the arenas of the ranks on its host."""

    def __init__(self) -> None:
        self._mappings: dict[str, mmap.mmap] = {}

    def view(self, address: list, offset: int, size: int) -> np.ndarray | None:
        """Bytes of an arena, or None if this process cannot reach them."""
        process, descriptor, name = address
        mapping = self._mappings.get(name)
        if mapping is None or offset + size > len(mapping):
            path = f"/proc/{process}/fd/{descriptor}"
            try:
                # Only whoever knows an arena's random name can have it written to, and no other file.
                if not name.startswith("stoker-") or os.readlink(path) != f"/memfd:{name} (deleted)":
                    return None
                with open(path, "r+b") as file:
                    mapping = self._mappings[name] = mmap.mmap(file.fileno(), 0)
            except (OSError, ValueError):
                return None
        return np.ndarray(size, np.uint8, mapping, offset) if offset + size <= len(mapping) else None
