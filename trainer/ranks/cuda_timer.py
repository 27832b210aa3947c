"""Measures phases on a GPU. The host runs ahead of the GPU, so the host's own times say little."""

from collections import deque
from typing import Any

import torch

from trainer.ranks.timer import STEP_PHASES, PhaseTimer
from trainer.ranks.watchdog import Watchdog

SHORT_SECONDS = 0.05
"""After a longer step, the next step is timed on the GPU. On shorter steps, events would cost too much."""
SAMPLE_EVERY = 17
"""A prime, so that the samples do not fall into step with loaders or micro-batches that take turns."""
_BACKWARD_PASSES = 16
_DECAY = 0.75  # of the earlier samples' weight, at each new sample


class CudaPhaseTimer(PhaseTimer):
    """In a timed step, each change of phase records an event, which is read once the GPU has passed it.

    Of the steps that follow a short step, only a sample is timed. The other steps are measured on the host,
    and their time is split among the phases as the sample's was. But the GPU has at most a short step or two
    queued, so a phase's time beyond `SHORT_SECONDS` counts for that phase, and a rare stall is not missed.
    """

    def __init__(self, watchdog: Watchdog, stream: Any) -> None:
        super().__init__(watchdog)
        self._stream = stream
        self._timed, self._sampled = True, False
        self._short_steps, self._step_start = 0, float("-inf")
        # Each event with the phase that begins at it, and whether its step is in the sample.
        self._events: deque[tuple[Any, str | None, bool]] = deque()
        self._weights = dict.fromkeys(STEP_PHASES, 0.0)
        self._unsplit_seconds = 0.0
        self._idle: deque[bool] = deque(maxlen=_BACKWARD_PASSES)

    def start_step(self) -> None:
        now, was_timed = self._clock(), self._timed
        self._count_host_time(now)
        short, self._step_start = now - self._step_start <= SHORT_SECONDS, now
        self._sampled = short and self._short_steps % SAMPLE_EVERY == 0
        self._timed = self._sampled or not short
        self._short_steps += short
        if self._timed or was_timed:
            self._record(self._phase if self._timed else None)
            self._read_events()
        if self._sampled:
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
        self._events.append((event, phase, self._sampled))

    def _read_events(self) -> None:
        while len(self._events) > 1 and self._events[1][0].query():
            start, phase, sampled = self._events.popleft()
            if phase:
                self._seconds[phase] += (seconds := start.elapsed_time(self._events[0][0]) / 1000)
                if sampled and phase in self._weights:
                    self._weights[phase] += min(seconds, SHORT_SECONDS)
        if self._unsplit_seconds and (total := sum(self._weights.values())):
            for phase, weight in self._weights.items():
                self._seconds[phase] += self._unsplit_seconds * weight / total
            self._unsplit_seconds = 0.0
