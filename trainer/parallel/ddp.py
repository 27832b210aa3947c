"""`--parallel ddp`: every rank holds the whole model, and gradients are all-reduced."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trainer.parallel.base import Parallelism
from trainer.parallel.buckets import BucketReducer
from trainer.parallel.reducer import Reducer, Totals, norm_of, totals_dtype
from trainer.ranks.group import Group


class DataParallel(Parallelism):
    def reducer(self, parameters: Sequence[Tensor], group: Group, subset: bool) -> Reducer:
        if group.size == 1:
            return SingleRankReducer(parameters, subset)
        return BucketReducer(parameters, group, subset)


class SingleRankReducer(Reducer):
    """One rank has nothing to send, so its gradients stay where autograd leaves them."""

    def __init__(self, parameters: Sequence[Tensor], subset: bool) -> None:
        """With `subset`, the model has other parameters, whose gradients must not be computed."""
        self.totals = Totals(totals_dtype(parameters))
        self._parameters = parameters
        self._inputs = parameters if subset else None

    def backward(self, objective: Tensor, last: bool) -> None:
        if not objective.requires_grad:
            return
        fresh = [one for one in self._parameters if one.grad is None]
        objective.backward(inputs=self._inputs)
        # From `a.view(n) + b.view(n)`, autograd gives both one gradient, which would be scaled twice.
        storages = set()
        for parameter in fresh:
            if (gradient := parameter.grad) is None:
                continue
            if gradient.is_sparse:
                parameter.grad = gradient.to_dense()
            elif (storage := gradient.untyped_storage()) in storages:
                parameter.grad = gradient.clone()
            else:
                storages.add(storage)

    def finish(self) -> Tensor:
        return norm_of(self._gradients(), self.totals.dtype)

    def scale(self, factor: Tensor | float) -> None:
        torch._foreach_mul_(self._gradients(), factor)

    def _gradients(self) -> list[Tensor]:
        gradients = [gradient for one in self._parameters if (gradient := one.grad) is not None]
        return gradients or [self._parameters[0].new_zeros(1)]  # torch refuses an empty list
