"""Plans for data sets with a length and random access.

A plan is the seeded sequence of one stream's micro-batches. It does not depend on the ranks or the loaders.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from loader_workers.errors import StokerError
from loader_workers.plan.checked_sampler import CheckedSampler
from loader_workers.plan.identity import hash_of
from loader_workers.plan.samplers import VERSION, InOrder
from loader_workers.plan.seeds import derive, permute
from loader_workers.spec import Sampler

KIND = "indexed/1"
"""Stored in permits, and in checkpoints unless a later version changes the sampler's order."""

POOL = 16_384
"""Examples that are sampled, and for token batches sorted by length, at one time."""
_CACHED_POOLS = 8  # lanes and prefetching read at different positions
_COUNTED_POOLS = 16


class PlannedBatch(NamedTuple):
    number: int
    """Its index in the plan, over all epochs."""
    epoch: int
    ids: np.ndarray
    """Its examples."""

    @property
    def rows(self) -> int:
        return len(self.ids)


class IndexedCursor(NamedTuple):
    """A position in a plan. An epoch is a sequence of pools, and a pool is a list of micro-batches."""

    epoch: int = 0
    pool: int = 0
    offset: int = 0
    taken: int = 0
    """Micro-batches before this position, over all epochs."""

    def dump(self) -> list[int]:
        return list(self)

    @classmethod
    def load(cls, data: Sequence[int]) -> "IndexedCursor":
        return cls(*data)


class IndexedPlan:
    """Cuts a sampler's epochs into micro-batches, one pool at a time. Subclasses say how."""

    def __init__(self, parts: Sequence[int], sampler: Sampler, seed: int, pool: int, version: int) -> None:
        self.seed = seed
        self._sampler = CheckedSampler(sampler, parts, version)
        self.kind = f"indexed/{self._sampler.version}"
        """The plan's name and version. Any change to the order of batches needs a new version."""
        self._in_order = isinstance(sampler, InOrder)
        self.examples = self._sampler.epoch_size
        self._pool_size = pool
        self._pools = max(1, self.examples // pool)  # the last one takes the remainder too
        self._cache: dict[tuple[int, int], list[np.ndarray]] = {}

    def take(self, cursor: IndexedCursor, count: int) -> tuple[list[PlannedBatch], IndexedCursor]:
        """The next `count` micro-batches, or fewer where the epoch ends, and the position after them."""
        epoch, pool, offset, taken = cursor
        planned: list[PlannedBatch] = []
        while len(planned) < count:
            batches = self._pool(epoch, pool)
            for ids in batches[offset : offset + count - len(planned)]:
                planned.append(PlannedBatch(taken, epoch, ids))
                offset, taken = offset + 1, taken + 1
            if offset >= len(batches):
                pool, offset = pool + 1, 0
                if pool == self._pools:
                    return planned, IndexedCursor(epoch + 1, 0, 0, taken)
        return planned, IndexedCursor(epoch, pool, offset, taken)

    def batches_in(self, epoch: int) -> int:
        """Micro-batches in an epoch. For token batches over many pools it is an estimate."""
        last = self._pools - 1
        if self._pools <= _COUNTED_POOLS:
            return sum(len(self._pool(epoch, pool)) for pool in range(self._pools))
        return last * len(self._pool(epoch, 0)) + len(self._pool(epoch, last))

    def order(self) -> str:
        """A hash of the ids at both ends of the first epoch, drawn afresh."""
        return hash_of(b"".join(self._ids(0, pool).tobytes() for pool in sorted({0, self._pools - 1})))

    def _ids(self, epoch: int, pool: int) -> np.ndarray:
        end = self.examples if pool == self._pools - 1 else (pool + 1) * self._pool_size
        return self._sampler.ids(np.arange(pool * self._pool_size, end), epoch, self.seed)

    def _pool(self, epoch: int, pool: int) -> list[np.ndarray]:
        batches = self._cache.get((epoch, pool))
        if batches is None:
            batches = self._cut(self._ids(epoch, pool), derive(self.seed, "pool", epoch, pool))
            if len(self._cache) == _CACHED_POOLS:
                del self._cache[next(iter(self._cache))]
            self._cache[epoch, pool] = batches
        return batches

    def _cut(self, ids: np.ndarray, seed: int) -> list[np.ndarray]:
        raise NotImplementedError


class SizePlan(IndexedPlan):
    """Micro-batches of `size` examples, and a multiple of `multiple` of them in each epoch."""

    def __init__(
        self,
        parts: Sequence[int],
        sampler: Sampler,
        seed: int,
        size: int,
        drop_last: bool,
        multiple: int = 1,
        version: int = VERSION,
    ) -> None:
        self._size, self._multiple, self._drop_last = size, multiple, drop_last
        self._group_size = size * multiple
        super().__init__(parts, sampler, seed, math.ceil(POOL / self._group_size) * self._group_size, version)
        if drop_last and self.examples < self._group_size:
            raise StokerError(
                f"drop_last leaves no batch: {self.examples} examples are fewer than {self._group_size}"
            )

    def cursor_at(self, taken: int) -> IndexedCursor:
        """The position before the micro-batch with this index."""
        epoch, within = divmod(taken, self.batches_in(0))
        per_pool = self._pool_size // self._size
        pool = min(within // per_pool, self._pools - 1)
        return IndexedCursor(epoch, pool, within - pool * per_pool, taken)

    def _cut(self, ids: np.ndarray, seed: int) -> list[np.ndarray]:
        whole = len(ids) - len(ids) % self._group_size
        if self._drop_last or whole == len(ids):
            return list(ids[:whole].reshape(-1, self._size))
        pieces = self._multiple
        if len(ids) - whole < pieces and whole and self._size > 1:
            # The last full group is split too, so that no example has to repeat.
            whole, pieces = whole - self._group_size, 2 * pieces
        rest = ids[whole:] if len(ids) - whole >= pieces else np.resize(np.roll(ids, -whole), pieces)
        return [*ids[:whole].reshape(-1, self._size), *np.array_split(rest, pieces)]


class TokenPlan(IndexedPlan):
    """Micro-batches of similar lengths, in which count x longest is at most `tokens`.

    `lengths` has a row for each example and a column for each of its sides. An example is as long
    as its longest side; the sides break ties, which saves padding.
    """

    def __init__(
        self,
        parts: Sequence[int],
        sampler: Sampler,
        seed: int,
        tokens: int,
        lengths: np.ndarray,
        pool: int,
        version: int = VERSION,
    ) -> None:
        super().__init__(parts, sampler, seed, pool, version)
        self._tokens, self._lengths = tokens, lengths

    def _cut(self, ids: np.ndarray, seed: int) -> list[np.ndarray]:
        sides = self._lengths[ids].astype(np.int64)
        longest = sides.max(axis=1).clip(min=1)
        order = np.lexsort((*sides.T, longest))
        ids, longest = ids[order], longest[order]
        batches, start = [], 0
        while start < len(ids):
            candidates = longest[start : start + self._tokens // longest[start]]
            count = int(np.count_nonzero(candidates * np.arange(1, len(candidates) + 1) <= self._tokens))
            assert count, "the caller refuses examples that are longer than the budget"
            batches.append(ids[start : start + count])
            start += count
        if self._in_order:
            return batches
        return [batches[i] for i in permute(np.arange(len(batches)), len(batches), seed)]
