"""What `update` needs of any way of summing gradients, and the way for a run of one rank."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from loader_workers import StokerError


class Header:
    """The numbers that ranks sum beside their gradients: the loss, the count, a vote, and a reducer's own."""

    SIZE = 3

    def __init__(self, numbers: Tensor) -> None:
        self.numbers, self.own = numbers, numbers[self.SIZE :]
        self.total, self.count, self._votes = numbers[: self.SIZE]

    def add(self, total: Tensor, count: Tensor | float) -> None:
        self.total.add_(total)
        self.count.add_(count)

    def carry(self, vote: int) -> Callable[[], int]:
        """During an update, add a vote. After it, the result gives the sum of all the ranks' votes."""
        if vote:
            self._votes.add_(vote)
        return lambda: int(self._votes)


class Reducer(Protocol):
    header: Header

    def begin(self, batches: int) -> int:
        """Start an update with this many micro-batches here. Returns the rounds to go through."""

    def backward(self, objective: Tensor, last: bool) -> None: ...

    def end_round(self) -> None: ...

    def finish(self) -> Tensor:
        """Leave the sums in `.grad` and in the header. Returns the norm of the gradients."""

    def scale(self, factor: Tensor) -> None: ...


def header_dtype(parameters: Sequence[Tensor]) -> torch.dtype:
    if any(one.is_complex() for one in parameters):
        raise StokerError(
            "complex parameters are not supported; keep them as real pairs with torch.view_as_real"
        )
    return torch.float64 if any(one.dtype == torch.float64 for one in parameters) else torch.float32


def clear(parameters: Sequence[Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = None


class Alone:
    """One rank has nothing to send, so its gradients stay where autograd leaves them."""

    def __init__(self, parameters: Sequence[Tensor], subset: bool) -> None:
        """With `subset`, the model has other parameters, whose gradients must not be computed."""
        self.header = Header(parameters[0].new_zeros(Header.SIZE, dtype=header_dtype(parameters)))
        self._parameters = parameters
        self._inputs = parameters if subset else None

    def begin(self, batches: int) -> int:
        self.header.numbers.zero_()
        return batches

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

    def end_round(self) -> None:
        pass

    def finish(self) -> Tensor:
        norms = torch._foreach_norm(self._gradients(), 2, self.header.numbers.dtype)
        return torch.linalg.vector_norm(torch.stack(norms))

    def scale(self, factor: Tensor) -> None:
        torch._foreach_mul_(self._gradients(), factor)

    def _gradients(self) -> list[Tensor]:
        gradients = [gradient for one in self._parameters if (gradient := one.grad) is not None]
        return gradients or [torch.zeros_like(self.header.total)]  # torch refuses an empty list
