"""`Reducer`: what an update needs of any way of summing gradients."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from loader_workers import StokerError
from trainer.compat import foreach


class Totals:
    """An update's summed loss and count. A lone micro-batch's numbers are kept, which needs no kernel."""

    total: Tensor | float = 0.0
    count: Tensor | float = 0.0

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype, self._empty = dtype, True

    def clear(self) -> None:
        self.total, self.count, self._empty = 0.0, 0.0, True

    def add(self, total: Tensor | float, count: Tensor | float) -> None:
        if self._empty:
            self.total, self.count, self._empty = total, count, False
        else:
            self.total, self.count = self._wide(self.total) + total, self._wide(self.count) + count

    def add_vote(self, vote: int) -> Callable[[], int]:
        """Add a vote during an update. After the update, the result gives the sum of all the ranks' votes."""
        return lambda: vote

    def _wide(self, value: Tensor | float) -> Tensor | float:
        return value.to(self.dtype) if isinstance(value, Tensor) else value


class ReducedTotals(Totals):
    """Totals in one tensor that is all-reduced with the gradients, with the stop vote and `extra`."""

    total: Tensor
    count: Tensor

    SIZE = 3

    def __init__(self, numbers: Tensor) -> None:
        super().__init__(numbers.dtype)
        self.numbers, self.extra = numbers, numbers[self.SIZE :]
        self.total, self.count, self._votes = numbers[: self.SIZE]

    def clear(self) -> None:
        self.numbers.zero_()

    def add(self, total: Tensor | float, count: Tensor | float) -> None:
        self.total.add_(total)
        self.count.add_(count)

    def add_vote(self, vote: int) -> Callable[[], int]:
        if vote:
            self._votes.add_(vote)
        return lambda: int(self._votes)


class Reducer:
    """Sums an update's gradients over micro-batches and ranks.

    An update calls `begin`, then `backward` (if this rank has a micro-batch) and `end_round` for each
    round, then `finish`, `norm` and `scale`.
    """

    totals: Totals

    def begin(self, batches: int) -> int:
        """Start an update in which this rank has this many micro-batches. Returns the number of rounds."""
        self.totals.clear()
        return batches

    def backward(self, objective: Tensor, last: bool) -> None:
        raise NotImplementedError

    def end_round(self) -> None:
        """For a reducer that communicates after each micro-batch."""

    def finish(self) -> None:
        """Leave the sums over all ranks in `.grad` and in `totals`."""
        raise NotImplementedError

    def norm(self) -> Tensor | float:
        """The norm of the summed gradients. Computing it involves no other rank."""
        raise NotImplementedError

    def scale(self, factor: Tensor | float) -> None:
        """Multiply the gradients."""
        raise NotImplementedError

    def close(self) -> None:
        """Remove any hooks, before another reducer takes over the parameters."""


def totals_dtype(parameters: Sequence[Tensor]) -> torch.dtype:
    if any(one.is_complex() for one in parameters):
        raise StokerError(
            "complex parameters are not supported; keep them as real pairs with torch.view_as_real"
        )
    return torch.float64 if any(one.dtype == torch.float64 for one in parameters) else torch.float32


def norm_of(gradients: list[Tensor], dtype: torch.dtype) -> Tensor | float:
    """The norm is a float on a CPU. On a GPU it takes three operations, however many gradients there are."""
    if gradients[0].is_cpu:
        return math.sqrt(sum(_sum_of_squares(one, dtype) for one in gradients))
    norms = foreach.norm(gradients, 2, dtype)
    return norms[0] if len(norms) == 1 else torch.linalg.vector_norm(torch.stack(norms))


def _sum_of_squares(gradient: Tensor, dtype: torch.dtype) -> float:
    if gradient.dtype != dtype or not gradient.is_contiguous():
        norm = torch.linalg.vector_norm(gradient, dtype=dtype).item()
        return norm * norm
    flat = gradient if gradient.ndim == 1 else gradient.view(-1)
    return flat.dot(flat).item()  # BLAS takes half the time


def clear_gradients(parameters: Sequence[Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = None
