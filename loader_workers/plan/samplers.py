"""The built-in samplers: each maps a position in an epoch to an example id."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from loader_workers.errors import StokerError
from loader_workers.plan.seeds import derive, permute, scramble


@dataclass(frozen=True)
class InOrder:
    """Each example once, first to last."""

    def epoch_size(self, parts: Sequence[int]) -> int:
        return sum(parts)

    def ids(self, positions: np.ndarray, parts: Sequence[int], epoch: int, seed: int) -> np.ndarray:
        return positions


@dataclass(frozen=True)
class Shuffle:
    """Each example once, in a new order each epoch."""

    def epoch_size(self, parts: Sequence[int]) -> int:
        return sum(parts)

    def ids(self, positions: np.ndarray, parts: Sequence[int], epoch: int, seed: int) -> np.ndarray:
        return permute(positions, sum(parts), derive(seed, epoch))


@dataclass(frozen=True)
class Replacement:
    """Independent uniform draws. An epoch is `draws` of them (default: the data set's length)."""

    draws: int | None = None

    def epoch_size(self, parts: Sequence[int]) -> int:
        return self.draws or sum(parts)

    def ids(self, positions: np.ndarray, parts: Sequence[int], epoch: int, seed: int) -> np.ndarray:
        return (scramble(positions, derive(seed, epoch)) % np.uint64(sum(parts))).astype(np.int64)


@dataclass(frozen=True)
class Bootstrap:
    """One sample drawn with replacement, fixed by `seed`, and shuffled anew each epoch."""

    seed: int

    def sample(self, size: int) -> np.ndarray:
        """The ids that every epoch of a data set of this size holds."""
        return Replacement().ids(np.arange(size), [size], 0, self.seed)

    def epoch_size(self, parts: Sequence[int]) -> int:
        return sum(parts)

    def ids(self, positions: np.ndarray, parts: Sequence[int], epoch: int, seed: int) -> np.ndarray:
        return Replacement().ids(Shuffle().ids(positions, parts, epoch, seed), parts, 0, self.seed)


@dataclass(frozen=True)
class Mix:
    """The parts of a `ConcatDataset` in proportion to `weights`, whatever their sizes.

    An epoch is `draws` examples (default: the total length). Each part is drawn without
    replacement and reshuffled when it runs out. Its position carries over from one epoch to the next.
    """

    weights: Sequence[float]
    draws: int | None = None

    def epoch_size(self, parts: Sequence[int]) -> int:
        if len(self.weights) != len(parts):
            raise StokerError(f"{len(self.weights)} weights cannot mix {len(parts)} sources; give one each")
        if not all(0 <= weight < float("inf") for weight in self.weights) or not any(self.weights):
            raise StokerError(f"weights must be finite, not negative and not all zero: {list(self.weights)}")
        for number, (size, weight) in enumerate(zip(parts, self.weights, strict=True), 1):
            if weight and not size:
                raise StokerError(f"source {number} of the mix is empty but has the weight {weight}")
        return self.draws or sum(parts)

    def ids(self, positions: np.ndarray, parts: Sequence[int], epoch: int, seed: int) -> np.ndarray:
        draws = self.epoch_size(parts)
        totals = list(itertools.accumulate(map(Fraction, self.weights), initial=Fraction(0)))
        edges = [round(total * draws / totals[-1]) for total in totals]
        shuffled = permute(positions, draws, derive(seed, epoch))
        ids = np.empty_like(shuffled)
        for part, (start, end) in enumerate(itertools.pairwise(edges)):
            chosen = np.flatnonzero((start <= shuffled) & (shuffled < end))
            passes, offsets = np.divmod(shuffled[chosen] - start + epoch * (end - start), parts[part] or 1)
            for pass_ in np.unique(passes).tolist():
                drawn = permute(offsets[passes == pass_], parts[part], derive(seed, "part", part, pass_))
                ids[chosen[passes == pass_]] = sum(parts[:part]) + drawn
        return ids
