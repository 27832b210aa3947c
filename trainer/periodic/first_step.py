"""Fails a start that reaches `--time_limit` before its first step, since the next start would too."""

import os
from time import monotonic

from loader_workers import StokerError
from trainer.progress import RunProgress
from trainer.ranks.time_limit import TimeLimit, process_start
from trainer.ranks.timer import PHASES, PhaseTimer
from trainer.ranks.watchdog import Watchdog

_BUILDING = "opening the data and building the model"
_CURES = {
    PHASES["data"]: (
        ". A stream with no state_dict is read again up to its place at each start; "
        "give it one, or use Shards"
    ),
    PHASES["validate"]: ", or validate on less data",
}


class FirstStepDeadline:
    """Until a step is done there is no training to save, so the watchdog may end the run wherever it is."""

    def __init__(
        self, limit: TimeLimit, option: str, watchdog: Watchdog, started: float, joined: float
    ) -> None:
        """`option` is the limit as the user wrote it. Raises if the time is already up."""
        self.limit, self._option, self._watchdog = limit, option, watchdog
        launched, self._counted_until = max(started, process_start(os.getpid())), monotonic()
        self._seconds = dict.fromkeys([_BUILDING, *PHASES.values()], 0.0) | {
            "in torchrun and its earlier attempts": launched - started,
            "loading torch and meeting the other ranks": joined - launched,
            "reading the checkpoint and the options": self._counted_until - joined,
        }
        self._progress, self._first_step = RunProgress(), 0
        self._timer: PhaseTimer | None = None
        self._is_armed = True
        if not limit.seconds_left:
            raise StokerError(self.explain())
        watchdog.on_tick.append(lambda _: self._check())

    def follow(self, progress: RunProgress, timer: PhaseTimer) -> None:
        """Call this once the run is restored."""
        self._count_time()
        self._first_step, self._progress, self._timer = progress.step, progress, timer

    def disarm(self) -> None:
        """The loop has ended, and what remains has deadlines of its own."""
        self._is_armed = False

    @property
    def is_met(self) -> bool:
        return self._progress.step > self._first_step

    def explain(self) -> str:
        self._count_time()
        longest, *others = sorted(self._seconds, key=self._seconds.__getitem__, reverse=True)
        named = [longest, *(activity for activity in others if self._seconds[activity] >= 1)]
        spent = "; ".join(f"{self._seconds[activity]:.0f} s {activity}" for activity in named)
        return (
            f"--time_limit {self._option} has left no time for a step. This start spent {spent}. "
            f"Raise the limit{_CURES.get(longest, '')}"
        )

    def _check(self) -> None:
        if self._is_armed and not self.is_met:
            self._count_time()
            if not self.limit.seconds_left:
                self._watchdog.end(self.explain())

    def _count_time(self) -> None:
        activity = PHASES.get(self._timer.phase if self._timer else "", _BUILDING)
        before, self._counted_until = self._counted_until, monotonic()
        self._seconds[activity] += self._counted_until - before
