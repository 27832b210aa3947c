"""A candidate that takes batches as fast as they come, from the generator named as MODULE:FUNCTION."""

import json
import pkgutil
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from benchmarks.harness.processes import HarnessClient
from benchmarks.harness.sampling import Sample
from benchmarks.loaders import datasets

_PAGE_BYTES = 4096


def read_every_page(batch: Any) -> np.ndarray:
    """So that lazily mapped memory is paid for too."""
    array = batch if isinstance(batch, np.ndarray) else batch.numpy()
    array.reshape(-1)[:: _PAGE_BYTES // array.itemsize].copy()
    return array


def consume(batches: Iterator[Any], seconds: float) -> Sample:
    count, start, cpu_start = 0, time.perf_counter(), time.process_time()
    while (elapsed := time.perf_counter() - start) < seconds:
        read_every_page(next(batches))
        count += 1
    return {"rate": count / elapsed, "cpu_ms": (time.process_time() - cpu_start) / count * 1e3}


def main(source: str, options_json: str) -> None:
    options = json.loads(options_json)
    warm_seconds = options.pop("warm_seconds", 0.5)
    dataset = getattr(datasets, options.pop("dataset"))(*options.pop("arguments"))
    with closing(pkgutil.resolve_name(source)(dataset, **options)) as batches:
        next(batches)
        consume(batches, warm_seconds)
        harness = HarnessClient()
        while True:
            seconds = harness.next_request()["seconds"]
            consume(batches, seconds / 4)  # drain the prefetched batches, and warm the caches
            harness.reply(**consume(batches, seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
