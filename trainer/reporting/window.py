"""The sums since the last report, which a checkpoint holds so that a restart changes no mean and no total."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from trainer.ranks.group import Group
from trainer.stateful import Stateful
from trainer.step.metric_sums import MetricTotals, added
from trainer.step.scaling import OutcomeSums
from trainer.step.update import Updaters


class ReportWindow(Stateful):
    """Of the tallies it holds the run's totals. Their rates are over the time since the restart."""

    def __init__(self, updaters: Updaters, group: Group) -> None:
        self._updaters, self._group = updaters, group

    def state_dict(self) -> dict[str, Any]:
        own = {name: (one.sums.totals(), one.tallies.own.totals()) for name, one in self._updaters.items()}
        gathered, state = self._group.all_gather(own), {}
        for name, updater in self._updaters.items():
            sums, tallies = zip(*(one[name] for one in gathered), strict=True)
            state[name] = {"sums": _rows(added(sums)), "updates": asdict(updater.history.completed_window())}
            if (totals := updater.tallies.with_ranks(tallies)) is not None:
                state[name]["tallies"] = _rows(totals)
        return state

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for name, updater in self._updaters.items():
            own, tallies = saved[name], updater.tallies
            updater.history.window = OutcomeSums(**own["updates"])
            if self._group.rank == 0:
                updater.sums.add_totals(_from_rows(own["sums"]))
            if "tallies" in own:
                tallies.earlier, tallies.covered_count = _from_rows(own["tallies"]), own["updates"]["count"]


def _rows(totals: MetricTotals) -> list[list[Any]]:
    return [[*key, *pair] for key, pair in totals.items()]


def _from_rows(rows: list[list[Any]]) -> MetricTotals:
    return {(kind, key): pair for kind, key, *pair in rows}
