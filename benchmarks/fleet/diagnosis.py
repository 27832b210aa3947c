"""`python -m benchmarks.fleet.diagnosis`: makes each bottleneck, checks its diagnosis and tries the advice.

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
class Scenario:
    cause: str
    build_seconds: float = 0.01
    straggle_seconds: float = 0.0
    batch_bytes: int = 0
    steps: int = 100
    loaders: int = 2
    permits: int | None = None
    megabits: int | None = None


SCENARIOS = {
    "2 loaders, 150 ms a batch": Scenario("loaders", build_seconds=0.15),
    "8 loaders, 150 ms a batch, 1 permit": Scenario("permits", build_seconds=0.15, loaders=8, permits=1),
    "100 kB batches at 16 Mbit/s": Scenario("network", batch_bytes=100_000, megabits=16),
    "rank 1 takes 30 ms longer": Scenario("straggler", straggle_seconds=0.03),
    "nothing in the way": Scenario("compute"),
}


def run(scenario: Scenario) -> dict[str, Any]:
    """The diagnosis of a whole run, in steps of 50 ms on two ranks that one loader host feeds."""
    job = ["tests.cluster.bottleneck_job:job", "--insecure", "--job.step_seconds=0.05"]
    job += [
        f"--job.{name}={getattr(scenario, name)}"
        for name in ("build_seconds", "straggle_seconds", "batch_bytes")
    ]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with Network() as network, tempfile.TemporaryDirectory() as out:
        loader, trainer = network.add("loader"), network.add("trainer")
        if scenario.megabits:
            loader.throttle(scenario.megabits)
        serving = ["--bind=tcp://0.0.0.0:7700", f"--workers={scenario.loaders}"]
        loader.start(sys.executable, "-m", "loader_workers", *job, *serving, **quiet)
        options = [
            f"--steps={scenario.steps}",
            f"--out={out}",
            "--loaders.connect=tcp://loader:7700",
            "--device=cpu",
        ]
        options += [f"--queue.size={scenario.permits}"] if scenario.permits else []
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2"]
        trainer.run(*torchrun, "-m", "trainer.main", *job, *options, **quiet)
        return json.loads(Path(out, "status.json").read_text())["diagnosis"]


def apply_advice(scenario: Scenario, diagnosis: dict[str, Any]) -> Scenario | None:
    """The scenario with the advice applied, or None if the advice is not a number."""
    # More steps, to outweigh the wait for the first batches.
    fed = replace(scenario, cause="compute", steps=400)
    if diagnosis["cause"] == "loaders":
        return replace(fed, loaders=scenario.loaders + diagnosis["more_loaders"])
    if diagnosis["cause"] == "permits":
        return replace(fed, permits=int(re.findall(r"\d+", diagnosis["message"])[-1]))
    return None


def main() -> int:
    misses = 0
    print("| injected | named | data wait | message |\n| --- | --- | --: | --- |")

    def check(name: str, scenario: Scenario) -> dict[str, Any]:
        nonlocal misses
        diagnosis = run(scenario)
        misses += (missed := diagnosis["cause"] != scenario.cause)
        named = diagnosis["cause"] + " (MISSED)" * missed
        print(f"| {name} | {named} | {diagnosis['data_wait']:.1%} | {diagnosis['message']} |", flush=True)
        return diagnosis

    for name, scenario in SCENARIOS.items():
        if (not sys.argv[1:] or scenario.cause in sys.argv[1:]) and (
            advised := apply_advice(scenario, check(name, scenario))
        ):
            check("the same, with the advice taken", advised)
    return bool(misses)


if __name__ == "__main__":
    sys.exit(main())
