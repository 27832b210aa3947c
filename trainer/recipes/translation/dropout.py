"""Dropout that is cheap on CPUs, where torch's own spends a slow 64-bit draw on every element."""

import numpy as np
import torch
from torch import Tensor, nn


class Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        if not self._by_hand(x):
            return super().forward(x)
        return x * self._kept(x).div_(1 - self.p)

    def _by_hand(self, x: Tensor) -> bool:
        return self.training and self.p > 0 and x.is_cpu and not torch.compiler.is_compiling()

    def _kept(self, x: Tensor) -> Tensor:
        """Ones and zeros, from 16 bits each."""
        draws = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-x.numel() // 4))
        uniform = torch.from_numpy(draws.view(np.int16)[: x.numel()]).view(x.shape)
        return uniform.ge_(min(round(self.p * 2**16), 2**16 - 1) - 2**15).to(x.dtype)


class DroppingReLU(Dropout):
    """ReLU and dropout, in place, but for the division by 1 - p. That is cheaper after the next layer."""

    def forward(self, x: Tensor) -> Tensor:
        if self._by_hand(x):
            # Autograd need not know: ReLU gives no gradient to a unit that is zero.
            x.detach().mul_(self._kept(x))
        elif self.training and self.p:
            x = x * (torch.rand_like(x, dtype=torch.float32) >= self.p)
        return x.relu_()


class FeedForward(nn.Sequential):
    def __init__(self, width: int, hidden: int, dropout: float) -> None:
        widen, narrow = nn.Linear(width, hidden, bias=False), nn.Linear(hidden, width, bias=False)
        super().__init__(nn.LayerNorm(width), widen, DroppingReLU(dropout), narrow)
        self._dropout = dropout

    def forward(self, x: Tensor) -> Tensor:
        x = super().forward(x)
        return x / (1 - self._dropout) if self.training and self._dropout else x
