"""The memory of a rank that trains, saves and resumes a model which is sharded over four."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness.sampling import Samples
from benchmarks.harness.settings import ROOT, Settings
from benchmarks.harness.tables import compare, show

_WHOLE = "weights, gradients and AdamW, whole"


def sharded_memory(settings: Settings) -> dict[str, Samples]:
    """`lm` with 302M parameters. It needs 14 GB of memory, and 11 GB of disk."""
    width, layers = (32, 2) if settings.toy else (1024, 24)
    samples = {_WHOLE: [{"memory_gb": 16 * 12 * layers * width**2 / 1e9}]}
    (ROOT / "runs").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / "runs", prefix="bench-") as folder:  # /tmp may be a tmpfs
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=4"]
        command += ["-m", "trainer.main", "lm", f"--job.width={width}", f"--job.layers={layers}"]
        command += ["--parallel=fsdp", "--checkpoint.sharded=true", "--checkpoint.every=1", "--device=cpu"]
        command += [f"--job.text={Path(ROOT, 'README.md')}", f"--out={folder}"]
        for name, steps in ("a rank that starts, and saves twice", 2), ("a rank that resumes, and saves", 3):
            samples[name] = [{"memory_gb": _largest_peak([*command, f"--steps={steps}"]) / 1e9}]
    show("sharded_memory", samples, {"memory_gb": "peak resident memory, GB"})
    for name in list(samples)[1:]:
        compare(samples, name, _WHOLE, "memory_gb", most=0.8)
    return {"sharded_memory": samples}


def _largest_peak(command: list[str]) -> int:
    """In bytes, of a command's process and all its descendants."""
    with subprocess.Popen(command, cwd=ROOT, stdout=sys.stderr) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(command)} failed")
    return 1024 * usage.ru_maxrss
