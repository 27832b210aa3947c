"""How far a cache may grow."""

import math
import os
import time

from loader_workers import resources
from loader_workers.cache.shared_file import SharedFile
from loader_workers.compat.linux import is_in_memory

_SHARE, _SHARE_WITH_MAX_BYTES = 0.5, 0.8
_CHECK_SECONDS = 1.0
_UNCHECKED_SHARE = 1 / 64  # of the spare space, which other processes may be taking too


class Room:
    """A cache may take a share of the space that was free when it was opened. The rest must stay free.

    The free space is measured again as the cache grows, so other caches, ranks and programs count too.
    """

    def __init__(self, file: SharedFile, max_bytes: float | None) -> None:
        self._file = file
        space = self._free_bytes() + file.size()  # or each run on a folder would take half of what is left
        allowed = space * (_SHARE if max_bytes is None else _SHARE_WITH_MAX_BYTES)
        self.limit = int(min(allowed, math.inf if max_bytes is None else max_bytes))
        self._reserve = space - allowed
        self._spare, self._unchecked_bytes, self._checked_at = 0.0, 0, -math.inf

    def take(self, size: int) -> bool:
        """Whether the machine can spare this many more bytes."""
        now = time.monotonic()
        if (
            0 < self._spare * _UNCHECKED_SHARE < self._unchecked_bytes
            or now > self._checked_at + _CHECK_SECONDS
        ):
            self._spare, self._unchecked_bytes, self._checked_at = self._free_bytes() - self._reserve, 0, now
        if self._unchecked_bytes + size > self._spare:
            return False
        self._unchecked_bytes += size
        return True

    def _free_bytes(self) -> int:
        disk = os.fstatvfs(self._file.descriptor)
        free = [disk.f_bavail * disk.f_frsize] if disk.f_blocks else []  # a memfd has no size of its own
        if not free or is_in_memory(self._file.descriptor):
            free.append(resources.memory().available)
        return min(free)
