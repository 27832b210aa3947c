"""Tracks validation scores: the best score, and how long it has been since the score improved."""

import math
from collections.abc import Mapping
from typing import Any

from loader_workers import StokerError
from trainer.cadence import Cadence
from trainer.options import ValidOptions
from trainer.progress import RunProgress
from trainer.stateful import Stateful


class EarlyStopping(Stateful):
    def __init__(self, options: ValidOptions) -> None:
        self.best: tuple[float, int] | None = None
        """The best score, and its step."""
        self._options = options
        self._sign = 1 if options.mode == "min" else -1
        self._grace = Cadence.of(options.patience_after, "valid.patience_after")
        # Only periodic validations change these two values. The extra validation at the end of a run must
        # not, or a run that is ended and continued would differ from a run that never stopped.
        self._to_beat = math.inf
        self._without_improvement = 0

    @property
    def best_step(self) -> int | None:
        return self.best[1] if self.best else None

    @property
    def should_stop(self) -> bool:
        return self._options.patience is not None and self._without_improvement >= self._options.patience

    def score(self, results: Mapping[str, float]) -> float:
        if self._options.metric not in results:
            raise StokerError(
                f"--valid.metric is {self._options.metric}, but validation gives {', '.join(results)}; "
                "name one of those"
            )
        return results[self._options.metric]

    def update_best(self, score: float, step: int) -> None:
        if self._sign * score < (self._sign * self.best[0] if self.best else math.inf):
            self.best = score, step

    def update_patience(self, score: float, progress: RunProgress) -> bool:
        """Called for a periodic validation. Returns whether its score beats the earlier scores."""
        improved = self._sign * score < self._to_beat
        if improved:
            self._to_beat, self._without_improvement = self._sign * score, 0
        elif not self._grace.count or self._grace.periods(
            progress.step - 1, progress.epoch - progress.epoch_ended
        ):
            self._without_improvement += 1
        return improved

    def state_dict(self) -> dict[str, Any]:
        return {
            "goal": self._goal(),
            "best": self.best,
            "to_beat": self._to_beat,
            "without_improvement": self._without_improvement,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if saved["goal"] == self._goal():  # scores of another metric cannot be compared with these
            self.best, self._to_beat = saved["best"], saved["to_beat"]
            self._without_improvement = saved["without_improvement"]

    def _goal(self) -> list[str]:
        return [self._options.metric, self._options.mode]
