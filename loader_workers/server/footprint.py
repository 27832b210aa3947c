"""Measures what a loader reports of its memory with each batch."""

import os
import time

from loader_workers import resources
from loader_workers.cache.tally import tally
from loader_workers.protocol.messages import Footprint, encode_record

_LEAST_PAUSE_SECONDS = 0.25
_TIME_SHARE = 0.005  # the kernel walks every page of the process to count them


class FootprintMeter:
    def __init__(self, is_forked: bool) -> None:
        """A forked loader also watches how much of the memory that it inherited it has copied."""
        self._inherited = resources.inherited_bytes(os.getpid()) if is_forked else 0
        self._next_count = time.monotonic() + _LEAST_PAUSE_SECONDS

    def take(self) -> bytes:
        """The `Footprint` since the last call, or nothing if there is no news."""
        copied = self._copied_bytes() if self._inherited and time.monotonic() > self._next_count else 0
        if not (tally.hits or tally.misses or copied):
            return b""
        size = sum(cache.nbytes for cache in tally.caches)
        footprint = Footprint(tally.hits, tally.misses, size, tally.overflowed, copied)
        tally.restart()
        return encode_record(footprint)

    def _copied_bytes(self) -> int:
        start = time.thread_time()
        shared = resources.inherited_bytes(os.getpid())
        cost = time.thread_time() - start
        self._next_count = time.monotonic() + max(_LEAST_PAUSE_SECONDS, cost / _TIME_SHARE)
        return max(self._inherited - shared, 0)
