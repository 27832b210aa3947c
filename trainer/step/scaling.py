"""Scaling an update: its loss under fp16, and its summed gradients. Also whether to skip the update."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from trainer.ranks.device import Device
from trainer.stateful import Stateful

Number = Tensor | float
_EPSILON = 1e-6  # that of `clip_grad_norm_`
_GROWTH_STEPS = 2000
_Value = TypeVar("_Value", bound=Number)


class UpdateOutcome(NamedTuple):
    """The values of an update that are copied back from the device."""

    skipped: float = 0.0
    loss: float = math.nan
    gradient_norm: float = math.nan
    empty: bool = False
    """The update was skipped because its count was 0."""
    examples: float = 0.0
    """The update's count, over all ranks."""

    @classmethod
    def of(cls, skipped: float, norm: float, divisor: float, total: float, count: float) -> "UpdateOutcome":
        return (
            cls(skipped, total / count, norm / divisor, examples=count) if count else cls(skipped, empty=True)
        )


@dataclass
class OutcomeSums:
    """The updates since the last report. Every rank has the same sums, so they outlive any one rank."""

    total: float = 0.0
    count: float = 0.0
    largest_norm: float = 0.0
    """Of the finite gradients."""

    def add(self, outcome: UpdateOutcome) -> None:
        if outcome.examples:
            self.total += outcome.loss * outcome.examples
            self.count += outcome.examples
            if not outcome.skipped and outcome.gradient_norm > self.largest_norm:
                self.largest_norm = outcome.gradient_norm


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


class LossScale(Stateful):
    """Dynamic loss scaling for fp16. Unlike torch's `GradScaler`, it never reads a value from the device."""

    def __init__(self, enabled: bool, examples: int, device: torch.device) -> None:
        """`examples` is roughly a step's count. A summed loss needs a smaller scale than a mean."""
        self.enabled = enabled
        self._scale = torch.tensor(2.0 ** (16 - examples.bit_length()), device=device)
        self._good_steps = torch.zeros((), device=device)

    def apply(self, value: _Value) -> _Value | Tensor:
        return value * self._scale if self.enabled else value

    def update(self, good: Tensor | bool) -> None:
        """Halve the scale after an overflow, and double it after many steps without one."""
        good = torch.as_tensor(good, device=self._scale.device)
        # In place, since CUDA graphs read both tensors by their addresses.
        grow = self._good_steps.add_(1).mul_(good) >= _GROWTH_STEPS
        self._scale.mul_(torch.where(good, 1.0 + grow, 0.5)).clamp_(2.0**-24, 2.0**24)
        self._good_steps.mul_(~grow)

    def state_dict(self) -> list[Tensor]:
        return [self._scale, self._good_steps]

    def load_state_dict(self, saved: list[Tensor]) -> None:
        self._scale, self._good_steps = (one.to(self._scale.device, copy=True) for one in saved)
