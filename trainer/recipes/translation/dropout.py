"""Faster dropout for CPUs, where torch's own draws a 64-bit random number for every element."""

import numpy as np
import torch
from torch import Tensor, nn


class Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        if not self._uses_cpu_mask(x):
            return super().forward(x)
        return x * self._keep_mask(x).div_(1 - self.p)

    def _uses_cpu_mask(self, x: Tensor) -> bool:
        return self.training and self.p > 0 and x.is_cpu and not torch.compiler.is_compiling()

    def _keep_mask(self, x: Tensor) -> Tensor:
        """A mask of ones and zeros, from 16 random bits for each element."""
        draws = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-x.numel() // 4))
        uniform = torch.from_numpy(draws.view(np.int16)[: x.numel()]).view(x.shape)
        return uniform.ge_(min(round(self.p * 2**16), 2**16 - 1) - 2**15).to(x.dtype)


class DroppingReLU(Dropout):
    """In-place ReLU and dropout. `FeedForward` divides by 1 - p after the next layer, where it is cheaper."""

    def forward(self, x: Tensor) -> Tensor:
        if self._uses_cpu_mask(x):
            # The mask can bypass autograd, because ReLU passes no gradient to a unit that is zero.
            x.detach().mul_(self._keep_mask(x))
        elif self.training and self.p:
            x = x * (torch.rand_like(x, dtype=torch.float32) >= self.p)
        return x.relu_()


class FeedForward(nn.Sequential):
    def __init__(self, width: int, hidden: int, dropout: float) -> None:
        up, down = nn.Linear(width, hidden, bias=False), nn.Linear(hidden, width, bias=False)
        super().__init__(nn.LayerNorm(width), up, DroppingReLU(dropout), down)
        self._dropout = dropout

    def forward(self, x: Tensor) -> Tensor:
        x = super().forward(x)
        return x / (1 - self._dropout) if self.training and self._dropout else x
