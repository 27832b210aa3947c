"""How well the default shuffle mixes data that is sorted by class: the classes in a batch, of 10."""

import itertools
import statistics
import tempfile
from collections.abc import Iterable
from pathlib import Path

import webdataset
from torch.utils.data import DataLoader

from benchmarks.harness.sampling import Samples
from benchmarks.harness.settings import Settings
from benchmarks.streams.files import BATCH_SIZE, LOADERS
from loader_workers import BatchQueue
from loader_workers.data.shards import Shards
from tests.shard_files import ids, write_shards

_CLASSES = 10
_CASES = [
    (30_000, 800, 1, "tar"),
    (30_000, 800, 10, "tar"),
    (30_000, 800, 100, "tar"),
    (30_000, 800, 10, "tar.gz"),
    (3000, 100_000, 10, "tar"),
]


def shards_mixing(settings: Settings) -> dict[str, Samples]:
    results = {}
    print("\n| data | Shards | in 8 batches | WebDataset | in 8 batches |\n| --- | --: | --: | --: | --: |")
    for rows, size, count, suffix in _CASES:
        with tempfile.TemporaryDirectory() as root:
            folder = write_shards(Path(root), suffix, [rows // count] * count, pad=size)
            with BatchQueue(Shards(folder), BATCH_SIZE, loaders=LOADERS, collate_fn=ids) as queue:
                ours = _classes(queue, rows)
            paths = sorted(map(str, folder.iterdir()))
            source = webdataset.WebDataset(paths, shardshuffle=100, seed=0).shuffle(1000, seed=0)
            theirs = _classes(
                DataLoader(source, BATCH_SIZE, num_workers=min(LOADERS, count), collate_fn=ids), rows
            )
        name = f"{rows:,} rows of {size:,} bytes in {count} `.{suffix}`"
        results[name] = {"Shards": [ours], "WebDataset": [theirs]}
        print(
            "| "
            + " | ".join([name, *(f"{value:.1f}" for value in (*ours.values(), *theirs.values()))])
            + " |"
        )
    return results


def _classes(batches: Iterable[list[int]], rows: int) -> dict[str, float]:
    labels = [{row * _CLASSES // rows for row in batch} for batch in batches if len(batch) == BATCH_SIZE]
    eights = [set(itertools.chain(*labels[at : at + 8])) for at in range(0, len(labels) - 7, 8)]
    return {"batch": statistics.mean(map(len, labels)), "eight": statistics.mean(map(len, eights))}
