"""Start-up, resume and memory with a million examples and with a billion."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial

from benchmarks.harness.processes import HarnessClient, start_candidates
from benchmarks.harness.sampling import Sample, Samples, interleave
from benchmarks.harness.settings import ROOT, Settings
from benchmarks.harness.tables import compare, show
from benchmarks.loaders.datasets import Numbers

_SIZES = {"10^6": 10**6, "10^9": 10**9}


def scale(settings: Settings) -> dict[str, Samples]:
    """Time `BatchQueue` alone, where milliseconds would show, and then the whole training command."""
    with start_candidates({"queue": [sys.executable, "-m", "benchmarks.training.scale"]}) as started:
        samplers = {name: partial(started["queue"].measure, size=size) for name, size in _SIZES.items()}
        queue = interleave(samplers, 2 * settings.rounds)
    trainer = interleave({name: partial(_trainer, size) for name, size in _SIZES.items()}, settings.rounds)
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
            arguments = [*command, f"--steps={steps}", f"--out={out}"]
            with subprocess.Popen(arguments, cwd=ROOT, stdout=subprocess.DEVNULL) as process:
                _, status, usage = os.wait4(process.pid, 0)
            if status:
                raise SystemExit(f"{' '.join(arguments)} failed")
            sample[key] = 1e3 * (time.perf_counter() - start)
            sample["memory_mb"] = max(sample["memory_mb"], usage.ru_maxrss * 1024 / 1e6)
    return sample


def _queue(size: int) -> Sample:
    """The time to the first batch: from nothing, and from late in the third epoch."""
    # Imported here to keep torch out of the harness, whose memory counts in its children's peak RSS.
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
    harness = HarnessClient()
    while True:
        harness.reply(**_queue(**harness.next_request()))
