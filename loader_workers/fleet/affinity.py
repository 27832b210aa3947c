"""Which loader a partition's permits go to.

Any loader would give the same batch, but a new loader must first open the partition and read up to the batch.
"""

import bisect
import itertools
from collections.abc import Container, Hashable, Sequence

from loader_workers.protocol.messages import Permit

_EARLY_BATCHES = 32
"""Before this batch, reading a partition again costs less than leaving a loader idle for the whole epoch."""
_MAX_REMEMBERED = 1 << 16


class Affinity:
    def __init__(self) -> None:
        self._loaders: dict[Hashable, tuple[str, int]] = {}  # each loader's name and number of workers
        self.has_costly_partitions = False
        """Whether some partition would have to be read again from its start if its loader were removed."""
        self._subset: Sequence[Hashable] = ()
        self._ranks = 1
        self._local: set[Hashable] = set()
        self._sorted: list[Hashable] = []
        self._worker_totals: list[int] = []
        self._homes: dict[tuple[int, int, int], Hashable] = {}  # the loader that has each partition open

    def join(self, key: Hashable, workers: int, name: str, local: bool) -> None:
        """`name` must be the same on every rank. A local loader's replacement must have its name too."""
        self._loaders[key] = name, workers
        if local:
            self._local.add(key)
        self._sort()

    def leave(self, key: Hashable) -> None:
        """A local loader keeps its partitions, since it is replaced at once."""
        if key in self._loaders and key not in self._local:
            del self._loaders[key]
            self._sort()

    def retire(self, key: Hashable) -> None:
        """Remove a loader that will not be replaced, so that its partitions move to other loaders."""
        self._local.discard(key)
        self.leave(key)

    def use_subset(self, hosts: Sequence[Hashable], ranks: int) -> None:
        """Note that this rank connects only to `hosts`, which are in the order of `subset.ring_of`.

        Each rank then puts its n-th partition on its n-th host, which spreads all ranks' partitions evenly.
        """
        self._subset, self._ranks = hosts, ranks

    def is_local(self, key: Hashable) -> bool:
        return key in self._local

    def loader_for(self, permit: Permit, avoided: Container[Hashable]) -> Hashable:
        """Partitions are spread evenly over the workers, but stay where they are if moving is slow."""
        reading, home = permit.reading, self._homes.get(_partition_of(permit))
        self.has_costly_partitions |= not (reading.repeats and reading.jumps)
        is_cheap = reading.repeats and (reading.jumps or permit.number < _EARLY_BATCHES)
        if self._sorted and (is_cheap or not permit.number or home not in self._loaders):
            worker = (reading.reader + reading.partition) % self._worker_totals[-1]
            home = self._sorted[bisect.bisect(self._worker_totals, worker)]
            if self._subset and not self._local:
                own = self._subset[reading.partition // self._ranks % len(self._subset)]
                home = own if own in self._loaders else home
            if home in avoided and (others := [one for one in self._sorted if one not in avoided]):
                home = others[worker % len(others)]
            self.move(permit, home)
        return home

    def move(self, permit: Permit, key: Hashable) -> None:
        self._homes[_partition_of(permit)] = key
        if len(self._homes) > _MAX_REMEMBERED:
            del self._homes[next(iter(self._homes))]

    def _sort(self) -> None:
        self._sorted = sorted(self._loaders, key=self._loaders.__getitem__)
        self._worker_totals = list(itertools.accumulate(self._loaders[key][1] for key in self._sorted))


def _partition_of(permit: Permit) -> tuple[int, int, int]:
    return permit.reading.reader, permit.reading.partition, permit.epoch % 2
