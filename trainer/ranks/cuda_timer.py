"""Measures phases on a GPU. The host runs ahead of it, so the host's own times say little."""

from collections import deque
from typing import Any

import torch

from trainer.ranks.timer import STEP_PHASES, PhaseTimer
from trainer.ranks.watchdog import Watchdog

SHORT_SECONDS = 0.05
"""Steps that take longer are all timed on the GPU. On shorter ones the events would cost too much."""
SAMPLE_EVERY = 17
"""A prime, so that it does not fall into step with loaders or micro-batches that take turns."""
_BACKWARD_PASSES = 16
_DECAY = 0.75  # of the earlier samples' weight, at each new sample


class CudaPhaseTimer(PhaseTimer):
    """In a timed step, each change of phase records an event, which is read once the GPU has passed it.

    The other steps' time is measured on the host, and is split among the phases as the timed steps' was.
    But the GPU has at most a short step or two queued, so whatever a phase takes beyond `SHORT_SECONDS` is
    its own. That way a rare stall is not missed.
    """

    def __init__(self, watchdog: Watchdog, stream: Any) -> None:
        super().__init__(watchdog)
        self._stream = stream
        self._timed, self._steps, self._step_start = True, 0, float("-inf")
        self._events: deque[tuple[str | None, Any]] = deque()  # each with the phase that begins at it
        self._weights = dict.fromkeys(STEP_PHASES, 0.0)
        self._unsplit_seconds = 0.0
        self._idle: deque[bool] = deque(maxlen=_BACKWARD_PASSES)

    def start_step(self) -> None:
        now, was_timed = self._clock(), self._timed
        self._count_host_time(now)
        timed = self._steps % SAMPLE_EVERY == 0 or now - self._step_start > SHORT_SECONDS
        self._timed, self._steps, self._step_start = timed, self._steps + 1, now
        if timed != was_timed:
            self._record(self._phase if timed else None)
        if timed:
            self._read_events()
            self._weights = {phase: _DECAY * weight for phase, weight in self._weights.items()}

    def update_totals(self) -> None:
        self._count_host_time(self._clock())
        self._read_events()

    def seconds(self) -> dict[str, float]:
        return dict(self._seconds)

    def _change(self, phase: str) -> None:
        if self._timed:
            if self._phase == "backward":
                self._idle.append(self._stream.query())
                self.host_bound = sum(self._idle) / len(self._idle)
            self._record(phase)
        self._count_host_time(self._clock())
        self._phase = phase

    def _count_host_time(self, now: float) -> None:
        seconds, self._since = now - self._since, now
        if not self._timed:
            shared = min(seconds, SHORT_SECONDS) if self._phase in self._weights else 0.0
            self._seconds[self._phase] += seconds - shared
            self._unsplit_seconds += shared

    def _record(self, phase: str | None) -> None:
        event = torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        self._events.append((phase, event))

    def _read_events(self) -> None:
        while len(self._events) > 1 and self._events[1][1].query():
            phase, start = self._events.popleft()
            if phase:
                self._seconds[phase] += (seconds := start.elapsed_time(self._events[0][1]) / 1000)
                if phase in self._weights:
                    self._weights[phase] += min(seconds, SHORT_SECONDS)
        if self._unsplit_seconds and (total := sum(self._weights.values())):
            for phase, weight in self._weights.items():
                self._seconds[phase] += self._unsplit_seconds * weight / total
            self._unsplit_seconds = 0.0
