"""From an update's summed gradient norm and count: what to multiply the gradients by, and whether to skip.

The arithmetic is here twice. On a CPU, Python floats are many times quicker than tensors of one number. On a
GPU, reading a value would stall it, and each operation is a kernel launch.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.ranks.device import Device

Number = Tensor | float
_EPSILON = 1e-6  # that of `clip_grad_norm_`


class UpdateOutcome(NamedTuple):
    """The values of an update that are copied back from the device."""

    skipped: float = 0.0
    loss: float = math.nan
    gradient_norm: float = math.nan
    empty: bool = False
    """The update was skipped because its count was 0."""

    @classmethod
    def of(cls, skipped: float, norm: float, divisor: float, total: float, count: float) -> "UpdateOutcome":
        return cls(skipped, total / count, norm / divisor) if count else cls(skipped, empty=True)


class HostScaling:
    """In both methods, `divisor` is the count times the loss scale."""

    def __init__(self, clip: float | None) -> None:
        self._clip = clip

    def factor_and_skip(self, norm: Number, divisor: Number) -> tuple[Number, Number]:
        """The skip flag is 1.0 if the norm is not finite or nothing was counted, and otherwise 0.0."""
        norm, divisor = float(norm), float(divisor)
        if not divisor or not math.isfinite(norm / divisor):
            return 0.0, 1.0
        limit = self._clip / (norm + _EPSILON * divisor) if self._clip else math.inf
        return min(1 / divisor, limit), 0.0

    def outcome(self, *values: Number) -> Callable[[], UpdateOutcome]:
        """Takes the arguments of `UpdateOutcome.of`. Calling the result waits for the device."""
        return partial(UpdateOutcome.of, *map(float, values))


class DeviceScaling(HostScaling):
    """A count that is a Python number stays a Python number, which saves kernel launches."""

    def __init__(self, clip: float | None, device: Device) -> None:
        super().__init__(clip)
        self._device = device
        self._skip = torch.zeros((), dtype=torch.float32, device=device.torch)  # as fused optimizers take it

    def factor_and_skip(self, norm: Number, divisor: Number) -> tuple[Number, Number]:
        assert isinstance(norm, Tensor)
        if isinstance(divisor, Tensor):
            divisor = divisor.to(norm)
            factor: Number = divisor.reciprocal()
            probe = norm * factor * 0
        else:
            factor = 1 / divisor if divisor else math.nan
            probe = norm * (factor * 0)
        torch.ne(probe, 0, out=self._skip)  # 0 times a number that is not finite is NaN
        if self._clip:
            factor = torch.div(self._clip, norm.add(divisor, alpha=_EPSILON)).clamp(max=factor)
        return factor, self._skip

    def outcome(self, *values: Number) -> Callable[[], UpdateOutcome]:
        tensors = [one.to(self._skip) for one in values if isinstance(one, Tensor)]
        read = self._device.read_later(torch.stack(tensors))

        def outcome() -> UpdateOutcome:
            numbers = iter(read())
            return UpdateOutcome.of(*(next(numbers) if isinstance(one, Tensor) else one for one in values))

        return outcome


def scaling_for(device: Device, clip: float | None) -> HostScaling:
    return HostScaling(clip) if device.torch.type == "cpu" else DeviceScaling(clip, device)
