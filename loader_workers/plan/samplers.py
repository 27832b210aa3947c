"""The built-in samplers: each maps a position in an epoch to an example id."""

import itertools
import operator
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from loader_workers.errors import StokerError
from loader_workers.plan.seeds import derive, permute, scramble

VERSION = 2
"""Of new plans. In version 1, `Mix` rounded each epoch's counts alike, and could leave a rare part out."""
plan_version: ContextVar[int] = ContextVar("plan_version", default=VERSION)
"""That of the plan which is calling. It also reaches a `Mix` inside a user's sampler."""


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
    replacement and reshuffled when it runs out. Its position carries over from one epoch to the next,
    and so does the fraction of a draw that it is owed.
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
        draws = int(self.epoch_size(parts))
        before, after = (self._drawn(epochs, draws, plan_version.get()) for epochs in (epoch, epoch + 1))
        edges = itertools.accumulate(map(operator.sub, after, before), initial=0)
        shuffled = permute(positions, draws, derive(seed, epoch))
        ids, passes = np.empty_like(shuffled), self._passes(parts, seed)
        for part, (start, end) in enumerate(itertools.pairwise(edges)):
            chosen = np.flatnonzero((start <= shuffled) & (shuffled < end))
            ids[chosen] = sum(parts[:part]) + passes[part].ids(shuffled[chosen] - start + before[part])
        return ids

    def lost_in_version_1(self, draws: int) -> list[int]:
        """The parts, numbered from 1, that have a weight but are never drawn by a plan of version 1."""
        counts = _counts_of_version_1(self._fractions(), draws)
        return [part + 1 for part, count in enumerate(counts) if self.weights[part] and not count]

    def _passes(self, parts: Sequence[int], seed: int) -> list["Passes"]:
        return [Passes(size, (seed, "part", part)) for part, size in enumerate(parts)]

    def _drawn(self, epochs: int, draws: int, version: int = VERSION) -> list[int]:
        """How many examples each part gives in the first `epochs`."""
        weights = self._fractions()
        if version == 1:
            return [epochs * count for count in _counts_of_version_1(weights, draws)]
        # Each part takes its share of what the earlier ones left, so no count falls as `epochs` rises.
        counts, left, weight_left = [], epochs * draws, sum(weights)
        for weight in weights:
            counts.append(round(left * weight / weight_left) if weight else 0)
            left, weight_left = left - counts[-1], weight_left - weight
        return counts

    def _exactly(self) -> list[Any]:
        """The weights as text, and the draws, from which an amendment makes this sampler again."""
        return [list(map(str, self._fractions())), self.draws and int(self.draws)]

    def _fractions(self) -> list[Fraction]:
        return [
            Fraction(one if isinstance(one, int | Fraction | Decimal) else float(one)) for one in self.weights
        ]


@dataclass(frozen=True)
class Passes:
    """The draws from one part of a `Mix`: one shuffle of its examples after another."""

    size: int
    key: tuple[int | str, ...]

    def ids(self, draws: np.ndarray) -> np.ndarray:
        passes, offsets = np.divmod(draws, self.size or 1)
        ids = np.empty_like(draws)
        for pass_ in np.unique(passes).tolist():
            ids[passes == pass_] = permute(offsets[passes == pass_], self.size, derive(*self.key, pass_))
        return ids

    def end_of_pass(self, drawn: int) -> int:
        """The first number of draws, from `drawn` on, after which all examples have come equally often."""
        return drawn + -drawn % (self.size or 1)


def _counts_of_version_1(weights: list[Fraction], draws: int) -> list[int]:
    totals = list(itertools.accumulate(weights, initial=Fraction(0)))
    edges = [round(total * draws / totals[-1]) for total in totals]
    return [end - start for start, end in itertools.pairwise(edges)]
