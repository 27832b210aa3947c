"""The sums since the last report, which a checkpoint holds so that a restart changes no report's means."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from trainer.ranks.group import Group
from trainer.stateful import Stateful
from trainer.step.metric_sums import MetricSums
from trainer.step.scaling import OutcomeSums
from trainer.step.update import Updaters


class ReportWindow(Stateful):
    """Tallies are left out, since they become rates over the time since the restart."""

    def __init__(self, updaters: Updaters, group: Group) -> None:
        self._updaters, self._group = updaters, group

    def state_dict(self) -> dict[str, Any]:
        gathered = self._group.all_gather({name: one.sums.totals() for name, one in self._updaters.items()})
        state = {}
        for name, updater in self._updaters.items():
            sums = MetricSums()
            for totals in gathered:
                sums.add_totals({key: pair for key, pair in totals[name].items() if key[0] != "tally"})
            rows = [[*key, *pair] for key, pair in sums.totals().items()]
            state[name] = {"sums": rows, "updates": asdict(updater.history.completed_window())}
        return state

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for name, updater in self._updaters.items():
            updater.history.window = OutcomeSums(**saved[name]["updates"])
            if self._group.rank == 0:
                updater.sums.add_totals({(kind, key): pair for kind, key, *pair in saved[name]["sums"]})
