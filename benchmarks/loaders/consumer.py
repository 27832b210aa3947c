"""A candidate that takes batches as fast as they come, from the generator named as MODULE:FUNCTION."""

import json
import pkgutil
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from benchmarks.harness.processes import Judge
from benchmarks.harness.sampling import Sample
from benchmarks.loaders import datasets

_PAGE_BYTES = 4096


def consume(batches: Iterator[Any], seconds: float) -> Sample:
    """Read a number from every page of every batch, so that no contender gains by mapping lazily."""
    count, start, cpu_start = 0, time.perf_counter(), time.process_time()
    while (elapsed := time.perf_counter() - start) < seconds:
        batch = next(batches)
        array = batch if isinstance(batch, np.ndarray) else batch.numpy()
        array.reshape(-1)[:: _PAGE_BYTES // array.itemsize].copy()
        count += 1
    return {"rate": count / elapsed, "cpu_ms": (time.process_time() - cpu_start) / count * 1e3}


def main(source: str, options: str) -> None:
    settings = json.loads(options)
    warm_seconds = settings.pop("warm_seconds", 0.5)
    dataset = getattr(datasets, settings.pop("dataset"))(*settings.pop("arguments"))
    with closing(pkgutil.resolve_name(source)(dataset, **settings)) as batches:
        next(batches)
        consume(batches, warm_seconds)
        judge = Judge()
        while True:
            seconds = judge.request()["seconds"]
            consume(batches, seconds / 4)  # uses up what was built ahead, and warms the caches
            judge.answer(**consume(batches, seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
