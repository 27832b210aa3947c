"""How long a checkpoint of 1 GB holds up training."""

import os
import shutil
import sys
import tempfile
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import async_save

from benchmarks.harness.processes import start_candidates
from benchmarks.harness.sampling import Sample, Samples, interleave
from benchmarks.harness.settings import ROOT, Settings
from benchmarks.harness.tables import compare, show
from benchmarks.training.jobs import large_model


def save(settings: Settings) -> dict[str, Samples]:
    """The trainer's saves, the first included, compared with `torch.save` plus fsync and `async_save`."""
    megabytes = 8 if settings.toy else 1000
    (ROOT / "runs").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / "runs", prefix="bench-") as folder:  # /tmp may be a tmpfs
        command = [sys.executable, "-m", "trainer.main", "benchmarks.training.jobs:large", "--device=cpu"]
        command += [f"--job.megabytes={megabytes}", f"--job.run={folder}/run", f"--out={folder}/run"]
        state = large_model(megabytes).state_dict()
        peers = {
            "torch.save and a sync": partial(_torch_save, state, Path(folder, "state.pt")),
            "async_save": partial(_async_save, state, Path(folder, "shards")),
        }
        with start_candidates({"Stoker": command}) as started:
            samples = interleave({"Stoker": started["Stoker"].measure, **peers}, settings.rounds)
    samples["Stoker's first save"] = samples["Stoker"][:1]
    columns = {
        "stall_ms": "stall, ms",
        "lost_ms": "all training time lost, ms",
        "disk_ms": "on disk after, ms",
    }
    show("save", samples, columns)
    compare(samples, "Stoker", "torch.save and a sync", "stall_ms", most=0.2)
    compare(samples, "Stoker", "torch.save and a sync", "lost_ms", most=0.2)
    compare(samples, "Stoker", "torch.save and a sync", "disk_ms", most=1.2)
    compare(samples, "Stoker's first save", "torch.save and a sync", "stall_ms", most=0.2)
    compare(samples, "Stoker", "async_save", "stall_ms")
    return {"save": samples}


def _torch_save(state: Mapping[str, torch.Tensor], path: Path) -> Sample:
    path.unlink(missing_ok=True)
    start = time.perf_counter()
    torch.save(state, path)
    with path.open("rb") as file:
        os.fsync(file.fileno())
    return dict.fromkeys(("stall_ms", "lost_ms", "disk_ms"), 1e3 * (time.perf_counter() - start))


def _async_save(state: dict[str, torch.Tensor], path: Path) -> Sample:
    shutil.rmtree(path, ignore_errors=True)
    start = time.perf_counter()
    saving: Any = async_save(state, checkpoint_id=path, no_dist=True)
    stall = time.perf_counter() - start
    saving.result()
    return {"stall_ms": 1e3 * stall, "disk_ms": 1e3 * (time.perf_counter() - start)}
