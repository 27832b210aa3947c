"""`Reducer`: what an update needs of any way of summing gradients."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from loader_workers import StokerError


class StepTotals:
    """The scalars all-reduced with the gradients: the loss, the count, the stop vote, and `extra`."""

    SIZE = 3

    def __init__(self, numbers: Tensor) -> None:
        self.numbers, self.extra = numbers, numbers[self.SIZE :]
        self.total, self.count, self._votes = numbers[: self.SIZE]

    def add(self, total: Tensor, count: Tensor | float) -> None:
        self.total.add_(total)
        self.count.add_(count)

    def add_vote(self, vote: int) -> Callable[[], int]:
        """During an update, add a vote. After it, the result gives the sum of all the ranks' votes."""
        if vote:
            self._votes.add_(vote)
        return lambda: int(self._votes)


class Reducer:
    """Sums one optimizer's gradients over micro-batches and ranks.

    An update calls `begin`, then `backward` (if this rank has a micro-batch) and `end_round` for each
    round, then `finish` and `scale`.
    """

    totals: StepTotals

    def begin(self, batches: int) -> int:
        """Start an update in which this rank has this many micro-batches. Returns the number of rounds."""
        self.totals.numbers.zero_()
        return batches

    def backward(self, objective: Tensor, last: bool) -> None:
        raise NotImplementedError

    def end_round(self) -> None:
        """For a reducer that communicates after each micro-batch."""

    def finish(self) -> Tensor:
        """Leave the sums over all ranks in `.grad` and in `totals`. Returns the norm of the gradients."""
        raise NotImplementedError

    def scale(self, factor: Tensor) -> None:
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


def clear_gradients(parameters: Sequence[Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = None
