"""`python -m benchmarks.diagnosis`: stages each bottleneck on real processes, and follows the advice.

The job sleeps rather than computes. Hosts are network namespaces, so this needs root.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tests.network import Network


@dataclass(frozen=True)
class Stage:
    cause: str
    build_seconds: float = 0.01
    straggle_seconds: float = 0.0
    batch_bytes: int = 0
    steps: int = 100
    loaders: int = 2
    permits: int | None = None
    megabits: int | None = None


STAGES = {
    "2 loaders, 150 ms a batch": Stage("loaders", build_seconds=0.15),
    "8 loaders, 150 ms a batch, 1 permit": Stage("permits", build_seconds=0.15, loaders=8, permits=1),
    "100 kB batches at 16 Mbit/s": Stage("network", batch_bytes=100_000, megabits=16),
    "rank 1 takes 30 ms longer": Stage("straggler", straggle_seconds=0.03),
    "nothing in the way": Stage("compute"),
}


def run(stage: Stage) -> dict[str, Any]:
    """The diagnosis of a whole run, in steps of 50 ms on two ranks that one loader host feeds."""
    job = ["tests.cluster.staged:job", "--insecure", "--job.step_seconds=0.05"]
    job += [
        f"--job.{name}={getattr(stage, name)}"
        for name in ("build_seconds", "straggle_seconds", "batch_bytes")
    ]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with Network() as network, tempfile.TemporaryDirectory() as out:
        loader, trainer = network.add("loader"), network.add("trainer")
        if stage.megabits:
            loader.throttle(stage.megabits)
        serving = ["--bind=tcp://0.0.0.0:7700", f"--workers={stage.loaders}"]
        loader.start(sys.executable, "-m", "loader_workers", *job, *serving, **quiet)
        options = [
            f"--steps={stage.steps}",
            f"--out={out}",
            "--loaders.connect=tcp://loader:7700",
            "--device=cpu",
        ]
        options += [f"--queue.size={stage.permits}"] if stage.permits else []
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2"]
        trainer.run(*torchrun, "-m", "trainer.main", *job, *options, **quiet)
        return json.loads(Path(out, "status.json").read_text())["diagnosis"]


def follow(stage: Stage, found: dict[str, Any]) -> Stage | None:
    """The stage with the advice taken, where the advice is a number."""
    fed = replace(stage, cause="compute", steps=400)  # long enough to outweigh the wait for the first batches
    if found["cause"] == "loaders":
        return replace(fed, loaders=stage.loaders + found["more_loaders"])
    if found["cause"] == "permits":
        return replace(fed, permits=int(re.findall(r"\d+", found["message"])[-1]))
    return None


def main() -> int:
    misses = 0
    print("| staged | named | data wait | message |\n| --- | --- | --: | --- |")

    def check(name: str, stage: Stage) -> dict[str, Any]:
        nonlocal misses
        found = run(stage)
        misses += (missed := found["cause"] != stage.cause)
        named = found["cause"] + " (MISSED)" * missed
        print(f"| {name} | {named} | {found['data_wait']:.1%} | {found['message']} |", flush=True)
        return found

    for name, stage in STAGES.items():
        if (not sys.argv[1:] or stage.cause in sys.argv[1:]) and (
            better := follow(stage, check(name, stage))
        ):
            check("the same, with the advice taken", better)
    return bool(misses)
