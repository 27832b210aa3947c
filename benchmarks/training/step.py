"""What the whole trainer costs on a short step."""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.harness.processes import start_candidates
from benchmarks.harness.sampling import Samples, interleave
from benchmarks.harness.settings import Settings
from benchmarks.harness.tables import compare, show

_TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2", "-m"]
_BASELINE = [*_TORCHRUN, "benchmarks.training.ddp_baseline"]


def step(settings: Settings) -> dict[str, Samples]:
    """Two ranks, with loaders, reports and metrics at their defaults, against a hand-written DDP loop."""
    return {
        "computing": _measure("computing", settings, width=512, batch_size=64, wait_seconds=0),
        "waiting": _measure("waiting", settings, width=32, batch_size=32, wait_seconds=0.017),
    }


def _measure(title: str, settings: Settings, width: int, batch_size: int, wait_seconds: float) -> Samples:
    with tempfile.TemporaryDirectory(prefix="bench-") as out:
        job = ["benchmarks.training.jobs:mlp", f"--job.width={width}", f"--job.wait_seconds={wait_seconds}"]
        work = [width, batch_size, wait_seconds]
        commands = {
            "Stoker": [
                *_TORCHRUN,
                "trainer.main",
                *job,
                f"--batch.size={batch_size}",
                "--device=cpu",
                f"--out={out}",
            ],
            "DDP, DataLoader": [*_BASELINE, "worker", *work],
            "DDP, DataLoader with no workers": [*_BASELINE, "inline", *work],
            "DDP, batches ready": [*_BASELINE, "memory", *work],
        }
        with start_candidates(commands) as started:
            # Each sample is long enough to include a report, or the median would omit their cost.
            samplers = {
                name: partial(process.measure, seconds=1.2 * settings.seconds)
                for name, process in started.items()
            }
            samples = interleave(samplers, 3 * settings.rounds)
            # Run one whole report interval without being suspended, for `_phases` to read.
            started["Stoker"].measure(seconds=3 * settings.seconds)
        phases = _phases(Path(out))
    show(title, samples, {"rate": "steps/s", "step_ms": "ms a step"})
    for loop in list(commands)[1:]:
        compare(samples, "Stoker", loop, least=0.97)
    print(f"- Stoker's step, in ms: {phases}")
    return samples


def _phases(run: Path) -> str:
    """The time in each phase of a step, from the fastest report. The others include time spent suspended."""
    metrics = run / "metrics.jsonl"
    reports = map(json.loads, metrics.read_text().splitlines() if metrics.exists() else [])
    quickest = max(reports, key=lambda report: report["train/steps_per_second"], default={})
    times = {key: value for key, value in quickest.items() if key.startswith("time/")}
    return ", ".join(f"{key[5:].removesuffix('_seconds')} {1e3 * value:.1f}" for key, value in times.items())
