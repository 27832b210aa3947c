"""Measures the time that a rank spends in each phase of training."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

import torch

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


class PhaseTimer:
    """Splits time among the phases.

    On CUDA the host runs ahead, so its times say little. There each change of phase is marked by
    an event, which is read once the GPU has passed it.
    """

    def __init__(self, watchdog: Watchdog, cuda: bool) -> None:
        self._watchdog, self._cuda = watchdog, cuda
        self._host = dict.fromkeys(PHASES, 0.0)
        self._gpu = dict.fromkeys(PHASES, 0.0)
        self._current: tuple[str, float] | None = None
        self._events: deque[tuple[str, torch.cuda.Event]] = deque()

    def enter(self, phase: str) -> None:
        self._watchdog.heartbeat(PHASES[phase])
        before, now = self._current, perf_counter()
        if before and before[0] == phase:
            return
        self._current = phase, now
        if before:
            self._host[before[0]] += now - before[1]
        if self._cuda:
            while len(self._events) > 1 and self._events[1][1].query():
                name, start = self._events.popleft()
                self._gpu[name] += start.elapsed_time(self._events[0][1]) / 1000
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            self._events.append((phase, event))

    @contextmanager
    def during(self, phase: str) -> Iterator[None]:
        before = self._current[0] if self._current else phase
        self.enter(phase)
        yield
        self.enter(before)

    def seconds(self) -> dict[str, float]:
        """On a CPU, with the phase that is going on, so that a long wait shows while it lasts."""
        if self._cuda:
            return dict(self._gpu)
        seconds, now = dict(self._host), self._current
        if now:
            seconds[now[0]] += perf_counter() - now[1]
        return seconds
