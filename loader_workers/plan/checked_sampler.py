"""Holds a sampler, which may be a user's own, to the `Sampler` protocol."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from loader_workers.errors import StokerError
from loader_workers.plan.samplers import Bootstrap, InOrder, Replacement, Shuffle, plan_version
from loader_workers.spec import Sampler

_IN_PLACE_OF = {
    "SequentialSampler": "InOrder()",
    "RandomSampler": "Shuffle(), or Replacement(draws)",
    "DistributedSampler": "Shuffle() or InOrder(), which Stoker shares among the ranks",
    "SubsetRandomSampler": "Shuffle() over a torch Subset",
    "WeightedRandomSampler": "Mix(weights, draws) over a ConcatDataset with a part for each weight",
    "BatchSampler": "Shuffle() or InOrder(), with a batch size and `drop_last`",
}
_SAME_IN_EVERY_VERSION = (InOrder, Shuffle, Replacement, Bootstrap)


def require_sampler(sampler: Any, owner: str = "Stream", other_cure: str = "") -> None:
    if isinstance(sampler, type):
        raise StokerError(f"a {owner}'s sampler must be an instance: write {sampler.__name__}(...)")
    if not all(callable(getattr(sampler, method, None)) for method in ("epoch_size", "ids")):
        names = [kind.__name__ for kind in type(sampler).__mro__]
        known = [f"use loader_workers' {_IN_PLACE_OF[name]}, or " for name in names if name in _IN_PLACE_OF]
        raise StokerError(
            f"a {names[0]} cannot be a {owner}'s sampler, which must give any position's example without "
            f"iterating; {''.join(known[:1])}write a loader_workers.Sampler, with `epoch_size` and `ids`"
            + other_cure
        )


class CheckedSampler:
    def __init__(self, sampler: Sampler, parts: Sequence[int], version: int) -> None:
        require_sampler(sampler)
        self.version = 1 if type(sampler) in _SAME_IN_EVERY_VERSION else version
        self._sampler, self._parts, self._name = sampler, parts, f"the sampler {type(sampler).__name__}"
        size: Any = sampler.epoch_size(parts)
        size = size.item() if getattr(size, "ndim", None) == 0 else size
        if not isinstance(size, Real) or not (size >= 1 and size % 1 == 0):  # type: ignore[operator]
            raise StokerError(
                f"{self._name} has an epoch of {size!r} examples; give a whole number from 1 up"
            )
        self.epoch_size = int(size)  # type: ignore[call-overload]

    def ids(self, positions: np.ndarray, epoch: int, seed: int) -> np.ndarray:
        token = plan_version.set(self.version)
        try:
            given = self._sampler.ids(positions, self._parts, epoch, seed)
        finally:
            plan_version.reset(token)
        try:
            ids = np.asarray(given)
        except ValueError:  # lists of different lengths
            ids = np.asarray(given, object)
        if ids.shape != positions.shape:
            raise StokerError(
                f"{self._name} gave ids of shape {ids.shape} for {len(positions)} positions; "
                "`ids` must return one id for each position that it is given"
            )
        if ids.dtype.kind not in "iu" and not (ids.dtype.kind == "f" and (ids == ids.round()).all()):
            raise StokerError(f"{self._name} gave ids of type {ids.dtype}; they must be whole numbers")
        length = sum(self._parts)
        if ids.min() < 0 or ids.max() >= length:
            raise StokerError(
                f"{self._name} gave the id {ids[(ids < 0) | (ids >= length)][0]} in epoch {epoch}; "
                f"this data set's ids are from 0 to {length - 1}"
            )
        return ids.astype("<i8")  # a copy, since a sampler may use its array again
