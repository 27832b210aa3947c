"""Counts what the caches of this process do, so that a loader can report it with each batch."""

import os
import weakref

from loader_workers.cache.entries import Entries


class Tally:
    def __init__(self) -> None:
        self.caches = weakref.WeakSet[Entries]()
        """The caches that this process has read."""
        self.restart()

    def count(self, cache: Entries, found: bool) -> None:
        if found:
            self.hits += 1
        else:
            self.misses += 1
            self.overflowed |= cache.is_full
        if cache not in self.caches:
            self.caches.add(cache)

    def restart(self) -> None:
        self.hits: int = 0
        self.misses: int = 0
        self.overflowed: bool = False
        """An example that was built could not be stored."""


tally = Tally()
os.register_at_fork(after_in_child=tally.restart)
