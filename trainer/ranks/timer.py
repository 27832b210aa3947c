"""Measures the time that a rank spends in each phase of training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter

from trainer.ranks.watchdog import Watchdog

PHASES = {
    "data": "waiting for data",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "reduce": "waiting for the other ranks",
    "update": "updating the weights",
    "validate": "validating, or running a hook",
    "save": "saving",
}
STEP_PHASES = ("data", "forward", "backward", "reduce", "update")


class PhaseTimer:
    """Splits time among the phases, by the host's clock."""

    _clock = staticmethod(perf_counter)

    def __init__(self, watchdog: Watchdog) -> None:
        self.host_bound = 0.0
        """On a GPU, the share of recent backward passes that were done as soon as they were queued."""
        self.on_enter: Callable[[str], None] | None = None
        self._watchdog = watchdog
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._phase, self._since = "", 0.0

    @property
    def phase(self) -> str:
        """The current phase, or "" before the first. Any thread may read it."""
        return self._phase

    def start_step(self) -> None:
        """Called at the start of each step, for a timer that samples steps."""

    def enter(self, phase: str) -> None:
        self._watchdog.heartbeat(PHASES[phase])
        if self.on_enter:
            self.on_enter(phase)
        if phase != self._phase:
            self._change(phase)

    @contextmanager
    def during(self, phase: str) -> Iterator[None]:
        before = self._phase or phase
        self.enter(phase)
        yield
        self.enter(before)

    def update_totals(self) -> None:
        """Called before a report, and only from the training thread."""

    def seconds(self) -> dict[str, float]:
        """Includes the current phase, so that a long wait shows while it lasts. Any thread may call this."""
        seconds, phase, since = dict(self._seconds), self._phase, self._since
        if phase:
            seconds[phase] += self._clock() - since
        return seconds

    def _change(self, phase: str) -> None:
        now, since = self._clock(), self._since
        before, self._phase, self._since = self._phase, phase, now
        if before:
            self._seconds[before] += now - since
