"""The output layer and its label-smoothed cross-entropy, which are a third of a small model's work."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

_CHUNK_ROWS = 1024
_LN2 = math.log(2)


class Sums(NamedTuple):
    smoothed: Tensor
    nll: Tensor
    """The cross-entropy without the smoothing term."""
    right: Tensor
    """Labels that were the likeliest piece."""


def cross_entropy(states: Tensor, weight: Tensor, labels: Tensor, smoothing: float) -> Sums:
    """Sums over the logits `states @ weight.T`, smoothed as `F.cross_entropy` smooths."""
    if states.is_cpu and torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu"):
        return Sums(*_InChunks.apply(states, weight, labels, smoothing))
    log_odds = F.linear(states, weight).log_softmax(1, dtype=torch.float32)
    nll = F.nll_loss(log_odds, labels, reduction="sum")
    smoothed = (1 - smoothing) * nll - smoothing * log_odds.mean(1).sum()
    return Sums(smoothed, nll.detach(), (log_odds.argmax(1) == labels).sum())


class _InChunks(torch.autograd.Function):
    """Turns the logits into their own gradient, in place, some rows at a time.

    Autograd would write five arrays of all the logits' size, each to fresh pages.
    """

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, labels: Tensor, smoothing: float) -> Any:
        state_gradient, weight_gradient = torch.empty_like(states), torch.zeros_like(weight)
        nll, right, log_totals = (states.new_zeros(()) for _ in range(3))
        chunks = (whole.split(_CHUNK_ROWS) for whole in (states, labels[:, None], state_gradient))
        for rows, wanted, row_gradient in zip(*chunks, strict=True):
            logits = (rows / _LN2) @ weight.T  # in bits, since exp2 takes half the time of exp
            top = logits.amax(1, keepdim=True)
            chosen = logits.sub_(top).gather(1, wanted)
            total = logits.exp2_().sum(1, keepdim=True)
            nll += (total.log() - _LN2 * chosen).sum()
            log_totals += (total.log() + _LN2 * top).sum()
            right += (chosen == 0).sum()
            # The prediction less the label's share, times `total`. Narrow rows are cheaper to divide.
            gradient = logits.scatter_add_(1, wanted, total * (smoothing - 1))
            torch.div(gradient @ weight, total, out=row_gradient)
            weight_gradient.addmm_(gradient.T, rows / total)
        # The share that is spread over all pieces needs only the mean logit, and so no pass over them.
        summed, mean_weight = states.sum(0), weight.mean(0)
        smoothed = (1 - smoothing) * nll + smoothing * (log_totals - summed @ mean_weight)
        state_gradient.sub_(mean_weight, alpha=smoothing)
        weight_gradient.sub_(summed, alpha=smoothing / len(weight))
        ctx.save_for_backward(state_gradient, weight_gradient)
        ctx.mark_non_differentiable(nll, right)
        return smoothed, nll, right

    @staticmethod
    def backward(ctx: Any, scale: Tensor, *_: Tensor) -> Any:
        state_gradient, weight_gradient = ctx.saved_tensors
        return state_gradient * scale, weight_gradient * scale, None, None
