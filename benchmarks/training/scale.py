"""Start-up, resume and memory with a million examples and with a billion."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial

from benchmarks.harness.processes import Judge, contenders
from benchmarks.harness.sampling import Sample, Samples, interleave
from benchmarks.harness.settings import ROOT, Effort
from benchmarks.harness.tables import compare, show
from benchmarks.loaders.datasets import Numbers

_SIZES = {"10^6": 10**6, "10^9": 10**9}


def scale(effort: Effort) -> dict[str, Samples]:
    """The queue alone, where milliseconds would show, and then the whole command."""
    with contenders({"queue": [sys.executable, "-m", "benchmarks.training.scale"]}) as started:
        turns = {name: partial(started["queue"].ask, size=size) for name, size in _SIZES.items()}
        queue = interleave(turns, 2 * effort.rounds)
    trainer = interleave({name: partial(_trainer, size) for name, size in _SIZES.items()}, effort.rounds)
    columns = {"start_ms": "start, ms", "resume_ms": "resume, ms"}
    results = {"BatchQueue": queue, "trainer": trainer}
    for title, shown in ("BatchQueue", columns), ("trainer", columns | {"memory_mb": "peak memory, MB"}):
        show(title, results[title], shown)
        for key in shown:
            compare(results[title], "10^9", "10^6", key)
    return results


def _trainer(size: int) -> Sample:
    """A run of ten steps, and the same run resumed for ten more."""
    command = [sys.executable, "-m", "trainer.main", "benchmarks.training.jobs:numbers", f"--job.size={size}"]
    sample = {"memory_mb": 0.0}
    with tempfile.TemporaryDirectory(prefix="bench-") as out:
        for key, steps in ("start_ms", 10), ("resume_ms", 20):
            start = time.perf_counter()
            words = [*command, f"--steps={steps}", f"--out={out}"]
            with subprocess.Popen(words, cwd=ROOT, stdout=subprocess.DEVNULL) as process:
                _, status, usage = os.wait4(process.pid, 0)
            if status:
                raise SystemExit(f"{' '.join(words)} failed")
            sample[key] = 1e3 * (time.perf_counter() - start)
            sample["memory_mb"] = max(sample["memory_mb"], usage.ru_maxrss * 1024 / 1e6)
    return sample


def _queue(size: int) -> Sample:
    """The time to the first batch: from nothing, and from late in the third epoch."""
    # Not at the top: a child's peak memory counts its parent's, so the judge must stay without torch.
    from loader_workers import BatchQueue

    sample = {}
    for key, epochs in ("start_ms", 0), ("resume_ms", 2.9):
        start = time.perf_counter()
        with BatchQueue(Numbers(size), batch_size=32, shuffle=True) as queue:
            queue.load_state_dict(queue.state_dict() | {"taken": round(epochs * len(queue))})
            next(iter(queue))
            sample[key] = 1e3 * (time.perf_counter() - start)
    return sample


if __name__ == "__main__":
    _queue(1)
    judge = Judge()
    while True:
        judge.answer(**_queue(**judge.request()))
