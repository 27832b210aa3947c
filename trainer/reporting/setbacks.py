"""What faults have cost a run. Each start takes the counts over from the run's last `status.json`."""

from collections.abc import Mapping
from time import time
from typing import Any

from trainer.ranks.parent_link import ParentLink


class Setbacks:
    def __init__(self, parent: ParentLink, before: Mapping[str, Any]) -> None:
        """`before` is the run's last status, if there is one. An earlier release's has none of the counts."""
        self.recoveries: int = before.get("recoveries", 0)
        """How often the ranks' parents have started them again."""
        self.lost_steps: int = before.get("lost_steps", 0)
        self.differences: dict[str, int] = dict(before.get("replica_differences", {}))
        """By rank, how often its replica has differed from the others."""
        self._cells = parent.cells
        self._lost_seconds: float = before.get("lost_seconds", 0.0)
        self._began: float = before.get("began", time())
        self._behind: tuple[int, float] | None = None  # the step to reach again, and since when

    def add(self, since: float, reached: int, resumed: int) -> None:
        """A fault at the time `since` has put the run back from the step `reached` to the step `resumed`."""
        self.lost_steps += max(0, reached - resumed)
        self._behind = reached, since
        self.after_step(resumed)

    def leave_out(self, seconds: float) -> None:
        """Time in which no command was training the run counts neither for it nor against it."""
        self._began += seconds

    def after_step(self, step: int) -> None:
        self._cells.step = step
        if self._behind and step >= self._behind[0]:
            self._behind, self._lost_seconds = None, self.lost_seconds

    @property
    def lost_seconds(self) -> float:
        """The time from each fault until the run was again where it had been."""
        behind = self._behind
        return self._lost_seconds + (max(0.0, time() - behind[1]) if behind else 0.0)

    @property
    def goodput(self) -> float:
        """The share of the run's time that no fault has taken."""
        return max(0.0, 1 - self.lost_seconds / max(time() - self._began, 1e-3))

    def for_status(self) -> dict[str, Any]:
        return {
            "recoveries": self.recoveries,
            "lost_steps": self.lost_steps,
            "lost_seconds": self.lost_seconds,
            "goodput": self.goodput,
            "began": self._began,
            "replica_differences": self.differences,
        }
