"""How `Shuffle`, `InOrder` and `Mix` go on after an amendment has added examples or changed the weights.

A *backlog* says how often each example has still to come, until the passes that were under way are finished.
"""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from loader_workers.plan.samplers import InOrder, Mix, Passes, Shuffle
from loader_workers.plan.seeds import derive, permute

SAMPLERS = (Shuffle, InOrder, Mix)
MAX_EXAMPLES = 100_000_000
"""Every rank holds the backlog, in up to 9 bytes for each example."""
_CHUNK = 1 << 16
_BLOCK = 4096  # the weights of a `Mix` hold in each block of so many positions


class Backlog(NamedTuple):
    epoch: int
    size: int
    """The draws that are left of that epoch."""
    seed: int
    counts: bytes
    """For each example, compressed."""

    @classmethod
    def of(cls, epoch: int, size: int, seed: int, counts: np.ndarray) -> "Backlog":
        small = counts.astype(np.min_scalar_type(counts.max()).newbyteorder("<"))
        return cls(epoch, size, seed, zlib.compress(small.tobytes(), 1))

    def by_part(self, parts: Sequence[int]) -> list[np.ndarray]:
        data = zlib.decompress(self.counts)
        return np.split(np.frombuffer(data, f"<u{len(data) // sum(parts)}"), np.cumsum(parts)[:-1])


@dataclass(frozen=True, eq=False)
class _BacklogFirst(Passes):
    """The backlog comes in rounds, each with the examples that are owed most, and then whole passes."""

    counts: np.ndarray
    shuffles: bool

    @cached_property
    def _rounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The ids, most owed first, so that each round is a prefix; and the draws before each round."""
        ids = np.flatnonzero(self.counts)
        counts = self.counts[ids]
        if counts.max(initial=0) > 1:
            ids = ids[np.argsort(counts.max() - counts, kind="stable")]
        return ids, np.concatenate([[0], np.bincount(counts)[:0:-1].cumsum().cumsum()]).astype(np.int64)

    def ids(self, draws: np.ndarray) -> np.ndarray:
        owed, edges = self._rounds
        rounds, ids = np.searchsorted(edges, draws, "right") - 1, np.empty_like(draws)
        for round_ in np.unique(rounds).tolist():
            places = draws[rounds == round_] - edges[round_]
            if round_ + 1 == len(edges):
                ids[rounds == round_] = super().ids(places)
                continue
            size, seed = int(edges[round_ + 1] - edges[round_]), derive(*self.key, "round", round_)
            ids[rounds == round_] = owed[permute(places, size, seed) if self.shuffles else places]
        return ids

    def end_of_pass(self, drawn: int) -> int:
        owed = int(self._rounds[1][-1])
        return owed + super().end_of_pass(max(drawn - owed, 0))


class BacklogOrder:
    """Stands in for the sampler in the backlog's epoch, and for a `Mix` in all later epochs too."""

    def __init__(self, backlog: Backlog, sampler: Any, parts: Sequence[int]) -> None:
        self._backlog, self._draws = backlog, int(sampler.epoch_size(parts))
        self._mix = sampler if isinstance(sampler, Mix) else None
        self.parts = [
            _BacklogFirst(len(counts), (backlog.seed, part), counts, type(sampler) is not InOrder)
            for part, counts in enumerate(backlog.by_part(parts if self._mix else [sum(parts)]))
        ]

    def covers(self, epoch: int) -> bool:
        return epoch >= self._backlog.epoch if self._mix else epoch == self._backlog.epoch

    def size(self, epoch: int) -> int:
        return self._backlog.size if epoch == self._backlog.epoch else self._draws

    def ids(self, positions: np.ndarray, epoch: int) -> np.ndarray:
        if not self._mix:
            return self.parts[0].ids(positions)
        ids, first_ids = np.empty_like(positions), np.cumsum([0, *(part.size for part in self.parts)])
        blocks, places = np.divmod(positions, _BLOCK)
        parts, draws = np.empty_like(positions), np.empty_like(positions)
        for block in np.unique(blocks).tolist():
            chosen = blocks == block
            parts[chosen], draws[chosen] = self._block(epoch, block)[:, places[chosen]]
        for number in np.unique(parts).tolist():
            ids[parts == number] = first_ids[number] + self.parts[number].ids(draws[parts == number])
        return ids

    def drawn(self, epoch: int, position: int = 0) -> list[int]:
        """From each part of a `Mix`, between the amendment and the start of this epoch or of a block."""
        assert self._mix
        later = epoch - self._backlog.epoch
        return self._mix._drawn(
            1, position + (self._backlog.size + (later - 1) * self._draws if later else 0)
        )

    def _block(self, epoch: int, block: int) -> np.ndarray:
        """The part of each position, and its draw from that part. A part's draws come in their order."""
        edges = (min(edge * _BLOCK, self.size(epoch)) for edge in (block, block + 1))
        before, after = (np.array(self.drawn(epoch, edge)) for edge in edges)
        parts = np.arange(len(before)).repeat(after - before)
        parts = parts[permute(np.arange(len(parts)), len(parts), derive(self._backlog.seed, epoch, block))]
        draws = np.empty_like(parts)
        draws[np.argsort(parts, kind="stable")] = np.concatenate(list(map(np.arange, before, after)))
        return np.stack([parts, draws])


def chunks(start: int, stop: int) -> Iterable[np.ndarray]:
    return (np.arange(first, min(first + _CHUNK, stop)) for first in range(start, stop, _CHUNK))
