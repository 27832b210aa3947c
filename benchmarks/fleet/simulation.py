"""1,024 ranks and 4,096 loaders in simulated time. Every rank and host has a real `PermitScheduler`.

The network has a fixed delay and unlimited bandwidth. The ranks step together, as an all-reduce makes them,
and each connects to the hosts in a different random order.
"""

import gc
import heapq
import itertools
import random
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from benchmarks.harness.sampling import Sample, Samples
from benchmarks.harness.settings import Settings
from benchmarks.harness.tables import show
from loader_workers.client.feed import Feed
from loader_workers.client.permit_scheduler import Attempt, PermitScheduler, Request
from loader_workers.client.socket_feed import Timeouts
from loader_workers.protocol.messages import Permit

_STEP_SECONDS = 0.1
_DELAY_SECONDS = 0.5e-3
_SPREAD = 0.25  # the standard deviation of the logarithm of a batch's build time
_WARMUP_STEPS = 15


@dataclass(frozen=True)
class Scenario:
    ranks: int
    hosts: int
    workers: int
    """Loaders on each host."""
    load: float = 0.8
    """The loaders' utilization if no rank ever waited. Above 1, they cannot keep up."""
    deaths: int = 0
    """Hosts that die together, a third of the way through. Their connections close, so ranks know at once."""
    slowdown: float = 1
    """One host takes this many times as long for a batch. `load` does not count that."""
    steps: int = 90


class Cluster:
    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._build_seconds = (
            scenario.load * _STEP_SECONDS * scenario.hosts * scenario.workers / scenario.ranks
        )
        self._random = random.Random(0)
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = itertools.count()
        self._now = self._scheduling_seconds = 0.0
        hosts, ranks = range(scenario.hosts), range(scenario.ranks)
        self._ranks = [
            _scheduler(self._random.sample(hosts, len(hosts)), scenario.workers, tie_break=rank)
            for rank in ranks
        ]
        self._numbers = [itertools.count(rank, scenario.ranks) for rank in ranks]
        self._hosts = {host: _scheduler(range(scenario.workers), 1, tie_break=0) for host in hosts}
        self._busy_until = [[0.0] * scenario.workers for _ in self._hosts]
        self._requesters: dict[Request, tuple[int, Attempt]] = {}
        self._queues: list[deque[Request]] = [deque() for _ in self._ranks]
        feed = Feed()
        self._queue_size = feed.default_queue_size(
            "train", scenario.hosts * scenario.workers / scenario.ranks
        )
        feed.close()

    def run(self) -> Sample:
        scenario, starts = self._scenario, []
        for rank in range(scenario.ranks):
            self._refill(rank)
        for step in range(scenario.steps):
            if step == scenario.steps // 3:
                self._kill(scenario.deaths)
            for rank, queue in enumerate(self._queues):
                while queue[0].open:
                    self._next_event()
                queue.popleft()
                self._refill(rank)
            starts.append(self._now)
            end = self._now + _STEP_SECONDS
            while self._events and self._events[0][0] < end:
                self._next_event()
            self._now = end
        starts = starts[_WARMUP_STEPS:]
        return {
            "busy": 100 * _STEP_SECONDS * (len(starts) - 1) / (starts[-1] - starts[0]),
            "deciding_us": 1e6 * self._scheduling_seconds / scenario.steps / scenario.ranks,
            "reissued": sum(scheduler.reissued for scheduler in self._ranks),
            "connections": scenario.ranks * scenario.hosts,
        }

    def _after(self, seconds: float, action: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._events, (self._now + seconds, next(self._order), action, arguments))

    def _next_event(self) -> None:
        self._now, _, action, arguments = heapq.heappop(self._events)
        action(*arguments)

    def _refill(self, rank: int) -> None:
        scheduler, queue = self._ranks[rank], self._queues[rank]
        start = time.process_time()
        while len(queue) < self._queue_size:
            queue.append(scheduler.release(Permit("batch", "train", next(self._numbers[rank]))))
        scheduler.expire(self._now)
        attempts = scheduler.issue(self._now)
        self._scheduling_seconds += time.process_time() - start
        for attempt in attempts:
            self._after(_DELAY_SECONDS, self._receive, attempt.loader.key, rank, attempt)

    def _receive(self, host: int, rank: int, asked: Attempt) -> None:
        if scheduler := self._hosts.get(host):
            self._requesters[scheduler.release(asked.request.permit)] = rank, asked
            for attempt in scheduler.issue(self._now):
                seconds = self._build_seconds * self._random.lognormvariate(-(_SPREAD**2) / 2, _SPREAD)
                seconds *= self._scenario.slowdown if host == 0 else 1
                busy_until, worker = self._busy_until[host], attempt.loader.key
                busy_until[worker] = max(busy_until[worker], self._now) + seconds
                self._after(busy_until[worker] - self._now, self._built, host, attempt, seconds)

    def _built(self, host: int, attempt: Attempt, seconds: float) -> None:
        rank, asked = self._requesters.pop(attempt.request)
        if scheduler := self._hosts.get(host):
            scheduler.answered(attempt.loader.key, attempt.number, seconds)
            queued = self._now - attempt.issued - seconds
            self._after(_DELAY_SECONDS, self._answer, host, rank, asked, seconds, queued)

    def _answer(self, host: int, rank: int, asked: Attempt, seconds: float, queued: float) -> None:
        if self._ranks[rank].answered(host, asked.number, seconds, queued):
            asked.request.open = False

    def _kill(self, count: int) -> None:
        for host in self._random.sample(list(self._hosts), count):
            del self._hosts[host]
            for scheduler in self._ranks:
                scheduler.leave(host)
        for rank in range(len(self._ranks)):
            self._refill(rank)


def _scheduler(keys: Iterable[int], workers: int, tie_break: int) -> PermitScheduler:
    scheduler = PermitScheduler(Timeouts.reissue_seconds, tie_break)
    for key in keys:
        scheduler.join(key, workers, str(key))
    return scheduler


def simulation(settings: Settings) -> dict[str, Samples]:
    """1,024 ranks and 4,096 loaders in simulated time, over the real permit logic."""
    scenarios = {
        "64 hosts of 64": Scenario(1024, 64, 64),
        "64 hosts of 64, 6 of which die": Scenario(1024, 64, 64, deaths=6),
        "64 hosts of 64, 95% loaded": Scenario(1024, 64, 64, load=0.95),
        "64 hosts of 64, 1 of them 3 times slower": Scenario(1024, 64, 64, slowdown=3),
        "256 hosts of 16": Scenario(1024, 256, 16, steps=45),
        "1,024 hosts of 4": Scenario(1024, 1024, 4, steps=30),
    }
    if settings.toy:
        scenarios = {"8 hosts of 8, 1 of which dies": Scenario(16, 8, 8, deaths=1)}
    gc.disable()  # all ranks share this heap, so a collection would inflate one rank's CPU time
    samples = {name: [Cluster(scenario).run()] for name, scenario in scenarios.items()}
    columns = {
        "busy": "ranks' time in steps, %",
        "deciding_us": "a rank's CPU for permits, µs a step",
        "reissued": "permits issued again",
        "connections": "connections",
    }
    show("loaders", samples, columns)
    return {"simulation": samples}
