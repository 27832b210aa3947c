"""Dynamic loss scaling for fp16. Unlike torch's `GradScaler`, it never reads a value from the device."""

from typing import TypeVar

import torch
from torch import Tensor

from trainer.stateful import Stateful

_GROWTH_STEPS = 2000
Number = TypeVar("Number", bound=Tensor | float)


class LossScale(Stateful):
    def __init__(self, enabled: bool, examples: int, device: torch.device) -> None:
        """`examples` is roughly a step's count. A summed loss needs a smaller scale than a mean."""
        self.enabled = enabled
        self._scale = torch.tensor(2.0 ** (16 - examples.bit_length()), device=device)
        self._good_steps = torch.zeros((), device=device)

    def apply(self, value: Number) -> Number | Tensor:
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
