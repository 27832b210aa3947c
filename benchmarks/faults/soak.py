"""`python -m benchmarks.faults.soak`: memory and descriptors of ranks and loaders over a long run.

The ranks read from a local loader and a loader host, and report, validate and save as they go.
"""

import argparse
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import psutil

from tests import harness
from tests.faults.injector import FaultInjector

SAMPLES = 10
MAX_GROWTH_MIB = 8
MAX_NEW_DESCRIPTORS = 2  # a save may be under way


class Usage(NamedTuple):
    mebibytes: float
    descriptors: int
    threads: int


def usage_of(pid: int) -> Usage:
    process = psutil.Process(pid)
    return Usage(process.memory_info().rss / 2**20, process.num_fds(), process.num_threads())


def soak(injector: FaultInjector, steps: int, ranks: int) -> dict[str, list[Usage]]:
    """Each process's resource usage after every tenth of the steps."""
    points = [f"step-{steps * (1 + tenth) // SAMPLES - 1}-rank-0" for tenth in range(SAMPLES)]
    injector.arm(*points)
    host = injector.host()
    # Short epochs, so that the plan's cache of 8 epochs is full before the first sample.
    flags = ["--steps", steps, "--batch.per_step", ranks, "--job.size", 2000, "--queue.size", "null"]
    flags += ["--report.every", 100, "--valid.every", 500, "--checkpoint.every", 500]
    run = injector.start(*flags, "--loaders.local", 1, "--loaders.connect", host.address, ranks=ranks)
    injector.held(points[0])
    processes = {f"rank {rank}": pid for rank, pid in enumerate(run.pids)} | {"loader host": host.pids[0]}
    for where, owner in ("local", run.pids[0]), ("host's", host.pids[0]):
        (processes[f"{where} supervisor"],) = injector.processes("stoker-super", owner)
        (processes[f"{where} loader"],) = injector.processes("stoker-loader", owner)
    usages: dict[str, list[Usage]] = {name: [] for name in processes}
    for point in points:
        injector.held(point)
        for name, pid in processes.items():
            usages[name].append(usage_of(pid))
        print(point, *(f"{taken[-1].mebibytes:.1f}" for taken in usages.values()), file=sys.stderr)
        injector.release(point)
    output = run.finish(check=True).output  # replicas that differ would have ended the run
    assert "is frozen" not in output, f"a rank was named for no reason:\n{output}"
    return usages


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faults.soak", description=__doc__)
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--ranks", type=int, default=1)
    options = parser.parse_args(arguments)
    steps = options.steps
    if steps < SAMPLES or options.ranks < 1:
        parser.error(f"--steps must be at least {SAMPLES}, and --ranks at least 1")
    harness.DEADLINE_SECONDS += steps  # a single wait covers a tenth of the run
    with tempfile.TemporaryDirectory() as folder, closing(FaultInjector(Path(folder))) as injector:
        usages = soak(injector, steps, options.ranks)
    print(f"At step {steps // SAMPLES:,} → at step {steps:,}:\n")
    print("| process | resident MiB | descriptors | threads |\n| --- | --: | --: | --: |")
    grown = []
    for name, (first, *_, last) in usages.items():
        print(
            f"| {name} | " + " | ".join(f"{a:.4g} → {b:.4g}" for a, b in zip(first, last, strict=True)) + " |"
        )
        if (
            last.mebibytes - first.mebibytes > MAX_GROWTH_MIB
            or last.descriptors - first.descriptors > MAX_NEW_DESCRIPTORS
        ):
            grown.append(name)
    print(f"\nThese GREW: {', '.join(grown)}" if grown else "\nAll stayed flat.")
    return len(grown)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
