"""Metrics as sums and counts, which are added over all ranks and only then divided."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from loader_workers import StokerError
from trainer.job import Loss

_MAX_TERMS = 4096
MetricTotals = dict[tuple[str, str], list[float]]
"""By (`sum`, `count` or `tally`, name): two floats whose sum is the total, to twice their precision."""


def checked(loss: Any) -> Loss:
    """What a loss function returned, if it is a valid `Loss`."""
    if not isinstance(loss, Loss):
        raise StokerError(
            f"a loss function must return trainer.Loss(total, count), not a {type(loss).__name__}"
        )
    if not isinstance(loss.total, torch.Tensor) or loss.total.numel() != 1:
        raise StokerError("a Loss's total must be a tensor of one number: the sum of the losses")
    return loss


def scalar(value: torch.Tensor | float) -> torch.Tensor | float:
    """One number as a float. A number on a GPU stays a tensor, since reading it would stall the GPU."""
    if not isinstance(value, torch.Tensor):
        return float(value)
    if value.is_cpu:
        return float(value.item())
    value = value.detach() if value.requires_grad else value
    return value.reshape(()) if value.ndim else value


class ExactSums:
    def __init__(self) -> None:
        self._terms: defaultdict[tuple[str, str], list[Any]] = defaultdict(list)

    def put(self, kind: str, name: str, value: torch.Tensor | float) -> None:
        terms = self._terms[kind, name]
        terms.append(value)
        if len(terms) == _MAX_TERMS:
            terms[:] = _exact_sum(terms)

    def add_totals(self, totals: MetricTotals) -> None:
        for key, pair in totals.items():
            self._terms[key] += pair

    def totals(self) -> MetricTotals:
        """Waits for the device."""
        return {key: _exact_sum(terms) for key, terms in self._terms.items()}

    def take(self) -> MetricTotals:
        """The totals since the last call."""
        totals = self.totals()
        self._terms.clear()
        return totals


class MetricSums(ExactSums):
    reports_another_loss = False
    """The job has a metric named `loss`, which is reported in place of the loss that it trains on."""

    def add(self, loss: Loss) -> tuple[torch.Tensor | float, torch.Tensor | float]:
        """Returns the loss's total and count, as `scalar` gives them."""
        total, count = scalar(loss.total), scalar(loss.count)
        if "loss" in loss.metrics:
            self.reports_another_loss = True
        else:
            self.put("sum", "loss", total)
            self.put("count", "loss", count)
        for name, value in loss.metrics.items():
            self.put("sum", name, scalar(value[0] if isinstance(value, tuple) else value))
            self.put("count", name, scalar(value[1]) if isinstance(value, tuple) else count)
        return total, count


def added(parts: Iterable[MetricTotals]) -> MetricTotals:
    sums = ExactSums()
    for part in parts:
        sums.add_totals(part)
    return sums.totals()


def combine(
    parts: Iterable[MetricTotals], derived: Mapping[str, Callable[[Mapping[str, float]], float]]
) -> dict[str, float]:
    """The means, with what can be derived from them."""
    totals = {key: pair[0] for key, pair in added(parts).items()}
    means = {
        name: total / totals["count", name] if totals["count", name] else math.nan
        for (kind, name), total in totals.items()
        if kind == "sum"
    }
    for name, function in derived.items():
        try:
            means[name] = float(function(means))
        except KeyError:
            pass  # the derived metric belongs to another of the job's losses
        except ArithmeticError:
            means[name] = math.inf
        except ValueError:  # such as the logarithm of 0
            means[name] = math.nan
    return means


def _exact_sum(terms: list[Any]) -> list[float]:
    """Neither the order of the terms nor their split among ranks changes the result."""
    numbers, tensors = [], defaultdict(list)
    for term in terms:
        if isinstance(term, torch.Tensor):
            tensors[term.dtype].append(term)  # converting each would launch a kernel for each
        else:
            numbers.append(float(term))
    for alike in tensors.values():
        numbers += map(float, torch.stack(alike).tolist())
    if not math.isfinite(rough := sum(numbers)):
        return [rough, 0.0]
    total = math.fsum(numbers)
    return [total, math.fsum([*numbers, -total])]
