"""The amounts of work in `Loss.tallies`, since the last report and over the whole run."""

from collections.abc import Iterable

from trainer.job import Loss
from trainer.step.metric_sums import ExactSums, MetricTotals, added, scalar
from trainer.step.scaling import Number

_COUNT = "count", ""


class Tallies:
    """Of one optimizer's updates. An update that is abandoned or discarded adds nothing."""

    def __init__(self, is_new_run: bool) -> None:
        self.earlier: MetricTotals | None = {} if is_new_run else None
        """All ranks' tallies up to the last report or restart. None if the run began without totals."""
        self.covered_count = 0.0
        """How much of the count since the last report is from updates that `earlier` includes."""
        self.pending: list[tuple[str, str, Number]] = []
        """The terms of the update under way."""
        self.own = ExactSums()
        """This rank's tallies since `earlier`, and the count of the losses that gave them."""
        self._taken: MetricTotals = {}

    def add(self, loss: Loss, count: Number) -> None:
        self.pending += [("tally", name, scalar(amount)) for name, amount in loss.tallies.items()]
        self.pending.append((*_COUNT, count))

    def commit(self) -> None:
        for term in self.pending:
            self.own.put(*term)

    def take(self) -> MetricTotals:
        """This rank's tallies, which a report gathers and hands to `settle`."""
        self._taken = self.own.take()
        return self._taken

    def with_ranks(self, gathered: Iterable[MetricTotals]) -> MetricTotals | None:
        """The run's totals, given every rank's own tallies."""
        if self.earlier is None:
            return None
        return {key: pair for key, pair in added([self.earlier, *gathered]).items() if key != _COUNT}

    def settle(self, gathered: Iterable[MetricTotals], covered_count: float = 0.0) -> None:
        self.earlier, self.covered_count = self.with_ranks(gathered), covered_count

    def settle_alone(self, count: float) -> None:
        """For a survivor. `count` is that of all ranks' updates since the last report.

        The other ranks' tallies are gone, so they are taken to be in this rank's proportion to the count.
        """
        own = self.own.take() or self._taken  # the fault may have come within a report
        own_count, missing = own.get(_COUNT, [0.0])[0], count - self.covered_count
        scaled = {key: [pair[0] / own_count * missing] for key, pair in own.items() if own_count}
        self.settle([scaled], covered_count=count)


def amounts(parts: Iterable[MetricTotals | None]) -> dict[str, float]:
    """Each tally's sum over the parts, by name."""
    return {name: pair[0] for (kind, name), pair in added(filter(None, parts)).items() if kind == "tally"}
