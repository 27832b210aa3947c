"""What the benchmark does with a run of either trainer: watch it, kill a rank, and end it."""

import os
import signal
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.faults.recovery import trace
from benchmarks.faults.recovery.trace import RANKS, MicroBatch
from benchmarks.harness.settings import ROOT
from tests.faults.injector import FaultInjector

ENVIRONMENT = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
_STUCK_SECONDS = 120


class Failed(Exception):
    """The run did not get to its end. The message says why."""


class Kill(NamedTuple):
    time: float
    rank: int
    pid: int


class Run(ABC):
    """Every process of the run works in `folder`. That is how one that outlives its parent is found."""

    def __init__(self) -> None:
        self._temporary = tempfile.TemporaryDirectory(prefix="recovery-")
        self.injector = FaultInjector(Path(self._temporary.name))
        self.folder = self.injector.folder
        self.kills: list[Kill] = []

    @abstractmethod
    def tend(self) -> None:
        """Called all through a wait. Raises `Failed` if the run has died."""

    @abstractmethod
    def output(self) -> str:
        """What the run's processes have printed."""

    @abstractmethod
    def committed(self, begun: Sequence[MicroBatch]) -> list[MicroBatch]:
        """The micro-batches of this trace whose gradients are in the weights at the trace's end."""

    @abstractmethod
    def passed(self, committed: Sequence[MicroBatch], begun: Sequence[MicroBatch]) -> set[int]:
        """The examples that the sampler had passed by the last committed step, as `examples` names them."""

    def examples(self, batch: MicroBatch) -> Sequence[int]:
        """Numbers for the examples, which differ from epoch to epoch."""
        return batch.ids

    def wait(self, condition: Callable[[dict[int, MicroBatch]], bool]) -> None:
        """Until the condition holds for the ranks' newest micro-batches."""
        started = time.monotonic()
        while not condition(latest := trace.latest(self.folder)):
            self.tend()
            if time.monotonic() - max([started, *(one.time for one in latest.values())]) > _STUCK_SECONDS:
                raise Failed(f"no rank began a step for {_STUCK_SECONDS} s")
            time.sleep(0.05)  # seldom, to leave the cores to the run

    def wait_for_step(self, step: int) -> None:
        self.wait(lambda latest: sum(one.step >= step for one in latest.values()) == RANKS)

    def wait_for_time(self, moment: float) -> None:
        self.wait(lambda _: time.monotonic() >= moment)

    def kill(self, rank: int) -> None:
        pid = trace.latest(self.folder)[rank].pid
        if pid not in self.injector.processes():
            raise Failed(f"rank {rank} was still down when it was due to be killed")
        os.kill(pid, signal.SIGKILL)
        self.kills.append(Kill(time.monotonic(), rank, pid))

    def close(self) -> None:
        self.injector.close()
        self._temporary.cleanup()
