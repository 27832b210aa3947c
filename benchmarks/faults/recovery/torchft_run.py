"""A run of torchft: a lighthouse, and replicas that are started again as soon as they die."""

import os
import subprocess
from collections import defaultdict
from collections.abc import Sequence

from benchmarks.faults.recovery import trace
from benchmarks.faults.recovery.run import ENVIRONMENT, Failed, Run
from benchmarks.faults.recovery.trace import RANKS, MicroBatch
from benchmarks.harness.environments import install

# With the flags in torchft's README, the survivors wait 5 seconds for the dead replica's heartbeat to lapse.
_LIGHTHOUSE_FLAGS = {
    "min_replicas": 1,
    "join_timeout_ms": 100,
    "quorum_tick_ms": 20,
    "heartbeat_timeout_ms": 300,
}


class TorchftRun(Run):
    def __init__(self) -> None:
        self._python = install("torchft", "benchmarks/faults/requirements-torchft.txt")
        super().__init__()
        self._address = self.injector.address().removeprefix("tcp://")
        flags = [f"--{name}={value}" for name, value in _LIGHTHOUSE_FLAGS.items()]
        lighthouse = self._python.with_name("torchft_lighthouse")
        self._lighthouse = self._start([lighthouse, f"--bind={self._address}", *flags])
        self._replicas = [self._start_replica(rank) for rank in range(RANKS)]

    def tend(self) -> None:
        if (code := self._lighthouse.poll()) is not None:
            raise Failed(f"the lighthouse ended with status {code}")
        for rank, replica in enumerate(self._replicas):
            if (code := replica.poll()) is not None:
                raise Failed(f"replica {rank} ended by itself, with status {code}")

    def output(self) -> str:
        return (self.folder / "output").read_text(errors="replace")

    def kill(self, rank: int) -> None:
        super().kill(rank)
        dead, self._replicas[rank] = self._replicas[rank], self._start_replica(rank)
        dead.wait()

    def committed(self, begun: Sequence[MicroBatch]) -> list[MicroBatch]:
        """A step with N participants holds the last N micro-batches begun for it before its commit.

        A replica cannot report this for itself: it may be killed between its all-reduce and its commit.
        """
        tries = defaultdict(list)
        for one in begun:
            tries[one.step].append(one)
        steps: dict[int, list[MicroBatch]] = {}
        for line in trace.whole_lines(self.folder / "commits"):
            moment, step, participants = map(float, line.split())
            if moment <= begun[-1].time and step not in steps:
                steps[int(step)] = [one for one in tries[int(step)] if one.time < moment][
                    -int(participants) :
                ]
        return sorted(one for batches in steps.values() for one in batches)

    def passed(self, committed: Sequence[MicroBatch], begun: Sequence[MicroBatch]) -> set[int]:
        """Every batch that a replica's sampler passes reaches the loss."""
        return {i for one in begun if one.time <= committed[-1].time for i in one.ids}

    def close(self) -> None:
        for process in *self._replicas, self._lighthouse:
            process.kill()
            process.wait()
        super().close()

    def _start_replica(self, rank: int) -> subprocess.Popen:
        command = [self._python, "-m", "benchmarks.faults.recovery.torchft_replica"]
        return self._start(command, RANK=str(rank), TORCHFT_LIGHTHOUSE=f"http://{self._address}")

    def _start(self, command: Sequence[object], **variables: str) -> subprocess.Popen:
        environment = os.environ | ENVIRONMENT | {"RUST_LOG": "error"} | variables  # or it logs every step
        with (self.folder / "output").open("ab") as log:
            return subprocess.Popen(
                [str(word) for word in command], cwd=self.folder, env=environment, stdout=log, stderr=log
            )
