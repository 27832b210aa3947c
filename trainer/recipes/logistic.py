"""Logistic regression, the baseline that recipes fit beside their own model."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

__all__ = ["fit_logistic"]


def fit_logistic(inputs: Tensor, targets: Tensor, classes: int) -> Callable[[Tensor], Tensor]:
    """Fit with L-BFGS and an L2 penalty of half the squared weights. Returns a function from rows to logits.

    `targets` holds a class number for each row, or a 0 or 1 for each row and class.
    """
    mean = inputs.mean(0)
    inputs = inputs - mean  # the same optimum, reached in far fewer iterations
    weight = inputs.new_zeros(classes, inputs.shape[1], requires_grad=True)
    bias = inputs.new_zeros(classes, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=200, history_size=10, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        scores = functional.linear(inputs, weight, bias)
        if targets.ndim == 1:
            total = functional.cross_entropy(scores, targets, reduction="sum")
        else:
            total = functional.binary_cross_entropy_with_logits(scores, targets.float(), reduction="sum")
        value = (total + weight.square().sum() / 2) / len(inputs)
        value.backward()
        return value

    with torch.autocast(inputs.device.type, enabled=False):
        optimizer.step(objective)
    return lambda rows: functional.linear(rows - mean, weight.detach(), bias.detach())
