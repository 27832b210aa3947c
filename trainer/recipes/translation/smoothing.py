"""The output layer and its label-smoothed cross-entropy, which are a third of a small model's work."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

_CHUNK_ROWS = 1024
_LN2 = math.log(2)


class LossSums(NamedTuple):
    smoothed: Tensor
    nll: Tensor
    """The cross-entropy without the smoothing term."""
    right: Tensor
    """The number of correct top-1 predictions."""


def cross_entropy(states: Tensor, weight: Tensor, labels: Tensor, smoothing: float) -> LossSums:
    """Summed cross-entropy of the logits `states @ weight.T`, with `F.cross_entropy`'s label smoothing."""
    if states.is_cpu and torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu"):
        return LossSums(*_ChunkedCrossEntropy.apply(states, weight, labels, smoothing))
    log_probs = F.linear(states, weight).log_softmax(1, dtype=torch.float32)
    nll = F.nll_loss(log_probs, labels, reduction="sum")
    smoothed = (1 - smoothing) * nll - smoothing * log_probs.mean(1).sum()
    return LossSums(smoothed, nll.detach(), (log_probs.argmax(1) == labels).sum())


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Fused linear layer and cross-entropy: overwrites each chunk of logits with its gradient.

    Autograd would allocate five tensors the size of the full logits.
    """

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, labels: Tensor, smoothing: float) -> Any:
        state_gradient, weight_gradient = torch.empty_like(states), torch.zeros_like(weight)
        nll, right, logsumexp = (states.new_zeros(()) for _ in range(3))
        chunks = (whole.split(_CHUNK_ROWS) for whole in (states, labels[:, None], state_gradient))
        for rows, targets, row_gradient in zip(*chunks, strict=True):
            logits = (rows / _LN2) @ weight.T  # in base 2, since exp2 takes half the time of exp
            max_logit = logits.amax(1, keepdim=True)
            target_logit = logits.sub_(max_logit).gather(1, targets)
            sum_exp = logits.exp2_().sum(1, keepdim=True)
            nll += (sum_exp.log() - _LN2 * target_logit).sum()
            logsumexp += (sum_exp.log() + _LN2 * max_logit).sum()
            right += (target_logit == 0).sum()
            # (softmax - (1 - smoothing) * one_hot) * sum_exp. Dividing the narrower tensors below is cheaper.
            gradient = logits.scatter_add_(1, targets, sum_exp * (smoothing - 1))
            torch.div(gradient @ weight, sum_exp, out=row_gradient)
            weight_gradient.addmm_(gradient.T, rows / sum_exp)
        # The uniform smoothing term needs only the mean logit, which the mean weight gives directly.
        state_sum, mean_weight = states.sum(0), weight.mean(0)
        smoothed = (1 - smoothing) * nll + smoothing * (logsumexp - state_sum @ mean_weight)
        state_gradient.sub_(mean_weight, alpha=smoothing)
        weight_gradient.sub_(state_sum, alpha=smoothing / len(weight))
        ctx.save_for_backward(state_gradient, weight_gradient)
        ctx.mark_non_differentiable(nll, right)
        return smoothed, nll, right

    @staticmethod
    def backward(ctx: Any, scale: Tensor, *_: Tensor) -> Any:
        state_gradient, weight_gradient = ctx.saved_tensors
        return state_gradient * scale, weight_gradient * scale, None, None
