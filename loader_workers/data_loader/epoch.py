"""One pass over a sampler: the keys and the seed of each batch, and how far the user has come."""

import zlib
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import countOf
from typing import Any, NamedTuple

from loader_workers.data_loader.samplers import checksum
from loader_workers.plan.seeds import derive

_END = object()


@dataclass(slots=True)
class EpochPosition:
    """Plain data, and what a saved state holds of an epoch."""

    base_seed: int
    """What torch draws for the workers. Persistent workers keep their first."""
    repeats: int
    """The epochs that had this base seed before."""
    epoch: int
    seed: int = 0
    skipped: int = 0
    """Batches of this epoch that were left out before the sampler's first."""
    before_iter: str = ""
    before_first: str = ""
    """Snapshots from before `iter(sampler)`, if that runs any code, and from before its first keys."""
    drawn: int = 0
    exhausted: bool = False
    checksum: int = 0
    """Of all the keys that were drawn."""
    taken: int = 0
    taken_early: list[int] = field(default_factory=list)
    """Later batches that came first, with `in_order=False`."""
    finished: bool = False

    def take(self, numbers: list[int]) -> None:
        """Count a batch, and the batches that failed just before it, and empty the list.

        So a batch that failed counts only once the loop has gone on, and a restart tries it again.
        """
        self.taken_early += numbers
        numbers.clear()
        while self.taken in self.taken_early:
            self.taken_early.remove(self.taken)
            self.taken += 1


class DrawnKeys(NamedTuple):
    number: int
    keys: Any
    ids: bytes
    """The keys as int64, if they are a list of whole numbers and none is negative."""
    seed: int


class Epoch:
    def __init__(
        self, position: EpochPosition, keys: Iterator[Any], snapshot: Callable[[], str], seeded_rank: int
    ) -> None:
        """`seeded_rank` goes into each batch's seed, unless it is 0."""
        self._seed = derive(position.seed, "rank", seeded_rank) if seeded_rank else position.seed
        self.position = position
        self.waiting: deque[DrawnKeys] = deque()
        """Keys that were drawn again on resuming, and are not yet given out."""
        self._keys, self._snapshot = keys, snapshot

    def next(self) -> DrawnKeys | None:
        return self.waiting.popleft() if self.waiting else self.draw()

    def draw(self) -> DrawnKeys | None:
        position = self.position
        if position.exhausted:
            return None
        if not position.before_first:
            position.before_first = self._snapshot()
        keys = next(self._keys, _END)
        if keys is _END:
            position.exhausted = True
            return None
        ids = _as_ids(keys)
        digest = zlib.crc32(ids) if ids else checksum(keys)
        number = position.drawn
        position.drawn = number + 1
        position.checksum = zlib.crc32(digest.to_bytes(4, "little"), position.checksum)
        # The seed depends on the keys, so it differs between ranks exactly if their examples do.
        return DrawnKeys(number, keys, ids, derive(self._seed, position.skipped + number, digest))


def _as_ids(keys: Any) -> bytes:
    if type(keys) is not list or countOf(map(type, keys), int) != len(keys):
        return b""
    try:
        ids = array("q", keys).tobytes()
    except OverflowError:
        return b""
    return ids if ids[7::8].isascii() else b""  # no sign bit is set
