"""What amending a run on `Shards` costs, and the memory of a mix of many sources."""

import itertools
import shutil
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.harness.sampling import Sample, Samples, interleave
from benchmarks.harness.settings import Settings
from benchmarks.harness.tables import compare, show
from benchmarks.streams import files
from loader_workers import BatchQueue
from loader_workers.data.shards import Shards, mix
from tests.harness import reports, train
from trainer import Job, Loss

_FILES, _PARTITIONS = 160, 8


def job(folder: Path = Path(), count: int = _FILES) -> Job:
    """Next to no training, on the first `count` tars."""
    return Job(
        model=lambda: torch.nn.Linear(1, 1),
        train=lambda: Shards(sorted(folder.iterdir())[:count]),
        collate=files.collate_tar_rows,
        loss=lambda model, batch: Loss(model.weight.sum() * 0, len(batch)),
        defaults={
            "batch.size": files.BATCH_SIZE,
            "batch.per_step": _PARTITIONS,
            "loaders.local": files.LOADERS,
        },
    )


def shards_amending(settings: Settings) -> dict[str, Samples]:
    rows, amendments = (200, 2) if settings.toy else (10_000, 20)
    steps = (_FILES - amendments) * rows // (files.BATCH_SIZE * _PARTITIONS)
    results = {}
    with tempfile.TemporaryDirectory() as root:
        tars = files.write(Path(root, "tar"), "tar", _FILES, rows)
        early, late, amended = (Path(root, name) for name in ("early", "late", "amended"))
        for out, share in (early, 0.05), (late, 0.95):
            _train(tars, out, int(share * steps), _FILES - amendments)
        starts = {
            "amending at 5%": partial(_seconds, tars, early, int(0.05 * steps), _FILES),
            "amending at 95%": partial(_seconds, tars, late, int(0.95 * steps), _FILES),
            "resuming at 95%": partial(_seconds, tars, late, int(0.95 * steps), _FILES - amendments),
        }
        results["start"] = samples = interleave(starts, settings.rounds)
        show("a start that takes one step", samples, {"seconds": "s"})
        compare(samples, "amending at 95%", "amending at 5%", "seconds", most=1.1)

        shutil.copytree(early, amended, symlinks=True)
        for number in range(1, amendments + 1):
            at = int(0.05 * steps) + number * steps // 200 + number
            _train(tars, amended, at, _FILES - amendments + number, "--amend", number)
        runs = {
            "never amended": partial(_rate, tars, early, at + steps // 2, _FILES - amendments),
            f"amended {amendments} times": partial(_rate, tars, amended, at + steps // 2, _FILES),
        }
        results["rate"] = samples = interleave(runs, settings.rounds)
        show("half an epoch", samples, {"rate": "rows/s"})
        compare(samples, f"amended {amendments} times", "never amended", least=0.95)

        parquet = files.write(Path(root, "parquet"), "parquet", _FILES, rows)
        for folder in tars, parquet:
            mixes = {f"{n} source{'s' * (n > 1)}": partial(_memory, folder, n, steps * 2) for n in (1, 10)}
            results[f"memory, {folder.name}"] = samples = interleave(mixes, 1)
            show(f"a mix of {folder.name}", samples, {"mib": "peak of the loaders, MiB", "rate": "rows/s"})
            compare(samples, "10 sources", "1 source", "mib", most=2)
    return results


def _train(folder: Path, out: Path, steps: int, count: int, *words: Any) -> None:
    data = "--job.folder", folder, "--job.count", count
    train(f"{__name__}:job", "--out", out, "--steps", steps, "--device", "cpu", *data, *words)


def _copy_of(out: Path) -> Path:
    shutil.rmtree(copy := out.with_name("copy"), ignore_errors=True)
    return shutil.copytree(out, copy, symlinks=True)


def _seconds(folder: Path, out: Path, step: int, count: int) -> Sample:
    """In the step, every partition gives a batch."""
    copy, start = _copy_of(out), time.perf_counter()
    _train(folder, copy, step + 1, count, *["--amend", "more"] * (count == _FILES))
    return {"seconds": time.perf_counter() - start}


def _rate(folder: Path, out: Path, steps: int, count: int) -> Sample:
    earlier = len(reports(copy := _copy_of(out)))
    _train(folder, copy, steps, count, "--report.every", max(steps // 6, 1))
    return {
        "rate": statistics.median(one["train/examples_per_second"] for one in reports(copy)[earlier + 1 :])
    }


def _memory(folder: Path, sources: int, batches: int) -> Sample:
    """Private memory. The sources divide the files among them."""
    paths, peak = sorted(folder.iterdir()), 0
    rows = mix([Shards(paths[number::sources]) for number in range(sources)])
    collate = files.collate_tar_rows if folder.name == "tar" else None
    with BatchQueue(rows, files.BATCH_SIZE, loaders=files.LOADERS, collate_fn=collate) as queue:
        start = time.perf_counter()
        for taken, _ in enumerate(itertools.islice(queue, batches)):
            if not taken % 250:
                loaders = (one for one in psutil.Process().children(recursive=True) if "loader" in one.name())
                peak = max(peak, sum(one.memory_full_info().uss for one in loaders))
        return {"mib": peak / 2**20, "rate": batches * files.BATCH_SIZE / (time.perf_counter() - start)}
