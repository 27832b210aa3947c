"""What a micro-batch gives, and whether a replay's result agrees with an eager run's."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from loader_workers.protocol.nest import map_tensors
from trainer.job import Loss

_NOISE_FACTOR = 4


class Result(NamedTuple):
    layout: Loss
    """The loss, with an entry of `numbers` in place of each of its GPU tensors."""
    numbers: Tensor
    gradients: Sequence[Tensor | None]

    @classmethod
    def of(cls, loss: Loss, gradients: Sequence[Tensor | None]) -> "Result":
        found: list[Tensor] = []

        def note(tensor: Tensor) -> Tensor | float:
            if tensor.is_cpu:
                return tensor.item()
            found.append(tensor.detach().reshape(()).double())
            return found[-1]

        return cls(map_tensors(note, loss), torch.stack(found) if found else torch.empty(0), gradients)

    def loss(self) -> Loss:
        """A loss that outlasts the next replay. It costs one copy, however many metrics it has."""
        numbers = iter(self.numbers.clone().unbind())
        return map_tensors(lambda _: next(numbers), self.layout)

    def copy(self) -> "Result":
        gradients = [None if one is None else one.clone() for one in self.gradients]
        return Result(self.layout, self.numbers.clone(), gradients)


def disagreement(eager: Result, replay: Result, again: Result, tolerance: float) -> str | None:
    """What differs, if anything. With no `tolerance`, all bits must be equal. Waits for the device.

    Otherwise `again`, a second replay, shows how much kernels that are not deterministic differ anyway.
    """
    ours, theirs = (repr(map_tensors(lambda _: ..., one.layout)) for one in (eager, replay))
    if ours != theirs:
        return f"it returns {ours}, where the replay has {theirs}"
    if [one is None for one in eager.gradients] != [one is None for one in replay.gradients]:
        return "other parameters get gradients"
    for what, (first, second, third) in {
        "its total differs": [[one.numbers[:1]] for one in (eager, replay, again)],
        "its gradients differ": [
            [g for g in one.gradients if g is not None] for one in (eager, replay, again)
        ],
        # A count of right answers jumps with the rounding of one score.
        "its count or metrics differ": [[] if tolerance else [one.numbers] for one in (eager, replay, again)],
    }.items():
        distance = _distance(first, second)
        if distance > tolerance and (not tolerance or distance > _NOISE_FACTOR * _distance(second, third)):
            return f"{what} by a share of {distance:.2g}"
    return None


def _distance(first: Sequence[Tensor], second: Sequence[Tensor]) -> float:
    """The distance relative to the larger norm. It is 0 if neither is finite, since that step is skipped."""
    if not first:
        return 0.0
    differences = (ours - theirs for ours, theirs in zip(first, second, strict=True))
    sizes = _norm(first), _norm(second)
    if not all(map(math.isfinite, sizes)):
        return math.inf if any(map(math.isfinite, sizes)) else 0.0
    return _norm(differences) / (max(sizes) or 1.0)


def _norm(tensors: Iterable[Tensor]) -> float:
    norms = [torch.linalg.vector_norm(one, dtype=torch.float64) for one in tensors]
    return torch.linalg.vector_norm(torch.stack(norms)).item()
