"""Ends a run whose gradients are no longer finite, since skipping its updates would train nothing."""

import logging
import math
from typing import NoReturn

from loader_workers import StokerError
from trainer.periodic.checkpointer import Checkpointer
from trainer.periodic.spikes import LONG_STREAK, Advice
from trainer.step.update import Streak, Updaters

log = logging.getLogger("stoker")

MAX_STREAK = 100
"""Skipped updates in a row that end a run. fp16's loss scale goes from its largest to its smallest in 48."""


class DivergenceCheck:
    def __init__(
        self, updaters: Updaters, checkpointer: Checkpointer, advice: Advice, scales_loss: bool
    ) -> None:
        self._advice = advice
        self._updaters, self._checkpointer, self._scales_loss = updaters, checkpointer, scales_loss

    @property
    def suspected(self) -> bool:
        """The latest update was not finite. Waits for the device."""
        return any(updater.latest_streak().length for updater in self._updaters.values())

    def after_step(self) -> None:
        for updater in self._updaters.values():
            if updater.streak.length >= MAX_STREAK and (streak := updater.latest_streak()).length:
                self._fail(streak)

    def at_end(self) -> None:
        """A run may diverge so late that its streak never reaches `MAX_STREAK`."""
        for updater in self._updaters.values():
            streak, outcome = updater.latest_streak(), updater.outcome()
            finding_scale = self._scales_loss and math.isfinite(outcome.loss)
            if outcome.skipped and updater.schedule.position == 1 and not finding_scale:
                if streak.length:
                    self._fail(streak)
                if len(self._updaters) == 1:
                    raise StokerError("the run has trained nothing: the count of every Loss was 0")
            if streak.length >= LONG_STREAK and not finding_scale:
                self._fail(streak)
            if streak.length > 1:
                log.warning(f"warning: the last {streak.length} updates were not finite, and were skipped")

    def _fail(self, streak: Streak) -> NoReturn:
        good = self._checkpointer.keep_newest_before(streak.first_step)
        advice = (
            f"the last good checkpoint is {good}; go back with --resume"
            if good
            else "no checkpoint is older; start again"
        )
        raise StokerError(
            f"no gradient has been finite since step {streak.first_step}, and {streak.length} updates were "
            f"skipped; {advice}, with a lower learning rate or a corrected loss. "
            + self._advice((streak.first_step, max(one.latest_step for one in self._updaters.values())), good)
        )
