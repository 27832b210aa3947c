"""`--time_limit`: when to stop so that the run saves in time, and when a start has no time for a step."""

import os
from collections.abc import Callable
from pathlib import Path
from time import CLOCK_BOOTTIME, clock_gettime, monotonic

from loader_workers import StokerError
from trainer.progress import RunProgress
from trainer.ranks.timer import PHASES, PhaseTimer
from trainer.ranks.watchdog import Watchdog

_SLACK = 1.5
"""A step or a save may take this many times as long as the longest so far."""
_EXIT_SECONDS, _EXIT_SHARE, _MAX_EXIT_SECONDS = 3.0, 0.01, 60.0
"""For closing the loaders, the sinks and the process group, and for Python and torchrun to exit."""
_BUILDING = "opening the data and building the model"
_CURES = {
    PHASES["data"]: (
        ". A stream with no state_dict is read again up to its place at each start; "
        "give it one, or use Shards"
    ),
    PHASES["validate"]: ", or validate on less data",
}


class TimeLimit:
    def __init__(
        self,
        seconds: float,
        started: float,
        imported: float,
        seconds_to_save: Callable[[], float],
        clock: Callable[[], float] = monotonic,
    ) -> None:
        """`imported` is when torch had loaded. A machine that loads torch slowly is slow to exit too."""
        self._seconds, self._seconds_to_save, self._clock = seconds, seconds_to_save, clock
        to_exit = max(_EXIT_SECONDS, _EXIT_SHARE * seconds, (imported - started) / 2)
        self._deadline = started + seconds - min(to_exit, _MAX_EXIT_SECONDS)
        self._last_chance: float | None = None
        self._longest = 0.0  # between two chances to stop: a step, with any save or hook after it
        self._steps = 0

    @property
    def seconds_left(self) -> float:
        """The time until the process must begin to exit."""
        return max(0.0, self._deadline - self._clock())

    def note_chance_to_stop(self) -> None:
        now = self._clock()
        if self._last_chance is not None:
            self._longest = max(self._longest, now - self._last_chance)
        self._last_chance = now

    def begin_step(self) -> None:
        """The first step may have compiled the model, so it counts only until the second begins."""
        self._steps += 1
        if self._steps == 2:
            self._longest = 0.0

    def is_near(self, chances: int = 1) -> bool:
        """Whether it would be too late to stop after this many more chances."""
        # A guess at a slow disk must not leave a large model no time to train.
        save = min(_SLACK * self._seconds_to_save(), self._seconds / 2)
        return self.seconds_left <= _SLACK * chances * self._longest + save


def command_start() -> float:
    """When this process began, on the clock of `monotonic`.

    Under torchrun this is when torchrun began, so that restarting the ranks does not renew the limit.
    torchrun gives each rank a session, whose leader may be a wrapper.
    """
    process = os.getpid()
    if "TORCHELASTIC_RUN_ID" in os.environ and os.getsid(0):
        process = int(_status_of(os.getsid(0))[1]) or process
    return process_start(process)


def process_start(process: int) -> float:
    """When a process began, on the clock of `monotonic`."""
    age = clock_gettime(CLOCK_BOOTTIME) - int(_status_of(process)[19]) / os.sysconf("SC_CLK_TCK")
    return monotonic() - age


def _status_of(process: int) -> list[bytes]:
    """The fields of /proc/PID/stat after the name, which may hold spaces."""
    return Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()


class FirstStepDeadline:
    """Fails a start that reaches the limit before its first step, since the next start would too.

    Until a step is done there is no training to save, so the watchdog may end the run wherever it is.
    """

    def __init__(
        self,
        limit: TimeLimit,
        option: str,
        watchdog: Watchdog,
        started: float,
        joined: float,
        has_trained: bool = False,
    ) -> None:
        """`option` is the limit as the user wrote it. Raises if the time is already up.

        If the command `has_trained` before a recovery, it has met the deadline.
        """
        self._has_trained = has_trained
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
        if not (limit.seconds_left or has_trained):
            raise StokerError(self.explain())
        watchdog.on_tick.append(self._check)

    def follow(self, progress: RunProgress, timer: PhaseTimer) -> None:
        """Call this once the run is restored."""
        self._count_time()
        self._first_step, self._progress, self._timer = progress.step, progress, timer

    def disarm(self) -> None:
        """The loop has ended, and what remains has deadlines of its own."""
        self._is_armed = False

    @property
    def is_met(self) -> bool:
        return self._has_trained or self._progress.step > self._first_step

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
