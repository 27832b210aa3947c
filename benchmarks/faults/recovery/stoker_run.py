"""A run of Stoker under torchrun."""

import shlex
import signal
import time
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.faults.recovery.run import ENVIRONMENT, Failed, Run
from benchmarks.faults.recovery.trace import RANKS, MicroBatch
from benchmarks.faults.recovery.workload import EXAMPLES, STEPS_PER_EPOCH
from tests import harness

_GRACE_SECONDS = 5


class Setup(NamedTuple):
    parallel: str
    data: str
    """The name of a job in job.py."""
    options: str
    """torchrun's options, and after a `--` the trainer's."""

    def __str__(self) -> str:
        return f"Stoker, {self.parallel}, {self.data}" + (f", `{self.options}`" if self.options else "")


class StokerRun(Run):
    def __init__(self, setup: Setup, steps: int) -> None:
        super().__init__()
        words = shlex.split(setup.options)
        cut = [*words, "--"].index("--")
        self._torchrun = harness.Torchrun(
            f"benchmarks.faults.recovery.job:{setup.data}",
            *("--out", self.injector.out, "--steps", steps, "--parallel", setup.parallel, "--device", "cpu"),
            *words[cut + 1 :],
            ranks=RANKS,
            launcher=("--standalone", *words[:cut]),
            env=ENVIRONMENT | {"PET_LOCAL_ADDR": "127.0.0.1"},
            cwd=self.folder,
        )

    def tend(self) -> None:
        if (code := self._torchrun.codes[0]) is not None:
            raise Failed(f"torchrun ended early, with status {code}")

    def output(self) -> str:
        return self._torchrun.output

    def committed(self, begun: Sequence[MicroBatch]) -> list[MicroBatch]:
        """A rank's last try at a step is the one that counts. The newest step is not finished."""
        last_tries = {(one.step, one.rank): one for one in begun}
        return sorted(one for one in last_tries.values() if one.step < begun[-1].step)

    def passed(self, committed: Sequence[MicroBatch], begun: Sequence[MicroBatch]) -> set[int]:
        """All of each finished epoch, so an example that never reached the loss counts too."""
        steps = 1 + max(one.step for one in committed)
        seen = {example for one in begun if one.step < steps for example in self.examples(one)}
        return seen.union(range(steps // STEPS_PER_EPOCH * EXAMPLES))

    def examples(self, batch: MicroBatch) -> Sequence[int]:
        return [batch.step // STEPS_PER_EPOCH * EXAMPLES + i for i in batch.ids]

    def finish(self) -> int:
        """Wait for the run's end. Returns how many of its processes are alive a few seconds later."""
        self.wait(lambda _: self._torchrun.codes[0] is not None)
        if code := self._torchrun.codes[0]:
            raise Failed(f"torchrun ended with status {code}")
        return self._await_no_process()

    def close(self) -> None:
        if self._torchrun.codes[0] is None:
            self._torchrun.kill(number=signal.SIGTERM)
            self._await_no_process()
        self._torchrun.end()
        super().close()

    def _await_no_process(self) -> int:
        deadline = time.monotonic() + _GRACE_SECONDS
        while (alive := self.injector.processes()) and time.monotonic() < deadline:
            time.sleep(0.05)
        return len(alive)
