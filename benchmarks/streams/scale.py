"""What must not grow with the data: the time to resume, the loaders' memory, and start-up."""

import itertools
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness.sampling import Sample, Samples, interleave
from benchmarks.harness.settings import Settings
from benchmarks.harness.tables import compare, show
from benchmarks.streams import files
from loader_workers import BatchQueue
from loader_workers.data.shards import Shards


def shards_scale(settings: Settings) -> dict[str, Samples]:
    count, results = 200 if settings.toy else 10_000, {}
    for suffix in "tar", "parquet":
        with tempfile.TemporaryDirectory() as root:
            small, large = (files.write(Path(root, str(n)), suffix, n, count) for n in (16, 160))
            batches = 160 * count // files.BATCH_SIZE
            states = dict(
                zip(("early", "late"), _states(large, batches // 20, batches * 19 // 20), strict=True)
            )
            resumes = {name: partial(_first_batch, large, state) for name, state in states.items()}
            samples = results[f"resume, {suffix}"] = interleave(resumes, settings.rounds)
            show(f"resuming, {suffix}", samples, {"seconds": "s to the first batch"})
            compare(samples, "late", "early", "seconds")
            passes = {"1x": partial(_memory, small, epochs=10), "10x": partial(_memory, large, epochs=1)}
            samples = results[f"memory, {suffix}"] = interleave(passes, 1)
            show(f"memory, {suffix}", samples, {"mib": "peak of the loaders, MiB"})
            compare(samples, "10x", "1x", "mib")
    with tempfile.TemporaryDirectory() as root:
        folders = {
            f"{n:,} tars": files.write(Path(root, str(n)), "tar", n, count // 100) for n in (100, 10_000)
        }
        starts = {name: partial(_first_batch, folder, None) for name, folder in folders.items()}
        results["start"] = interleave(starts, settings.rounds)
        show("starting", results["start"], {"seconds": "s to the first batch"})
    return results


def _queue(folder: Path, partitions: int | None = None) -> BatchQueue:
    collate = files.collate_tar_rows if any(folder.glob("00000.tar")) else None
    return BatchQueue(
        Shards(folder), files.BATCH_SIZE, loaders=files.LOADERS, collate_fn=collate, partitions=partitions
    )


def _states(folder: Path, *stops: int) -> list[dict[str, Any]]:
    with _queue(folder) as queue:
        return [
            queue.state_dict()
            for taken, _ in enumerate(itertools.islice(queue, max(stops)), 1)
            if taken in stops
        ]


def _first_batch(folder: Path, state: dict[str, Any] | None) -> Sample:
    """Until every partition has given a batch, since only then does the run go at its usual speed."""
    start = time.perf_counter()
    with _queue(folder) as queue:
        if state:
            queue.load_state_dict(state)
        list(itertools.islice(queue, 8))
        return {"seconds": time.perf_counter() - start}


def _memory(folder: Path, epochs: int) -> Sample:
    """Private memory. With two partitions, even the small data fills several windows of each."""
    peak = 0
    with _queue(folder, partitions=2) as queue:
        for taken, _ in enumerate(itertools.chain(*[queue] * epochs)):
            if not taken % 250:
                loaders = psutil.Process().children(recursive=True)
                peak = max(peak, sum(one.memory_full_info().uss for one in loaders))
    return {"mib": peak / 2**20}
