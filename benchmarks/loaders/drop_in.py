"""Stoker's `DataLoader` beside torch's and torchdata's, each with two workers and its default arguments."""

import functools
import importlib.util
import pkgutil
import time
from collections.abc import Iterator
from typing import Any

from torch.utils.data import Subset

from benchmarks.harness.sampling import Sample, Samples, interleave
from benchmarks.harness.settings import Settings
from benchmarks.harness.tables import compare, show
from benchmarks.loaders.datasets import BATCH_SIZES, InMemory
from benchmarks.loaders.peers import PRODUCERS
from benchmarks.loaders.throughput import consumer, measure

OURS, TORCHS = "Stoker's DataLoader", "torch's DataLoader"
_LOADERS = {
    OURS: "loader_workers:DataLoader",
    TORCHS: "torch.utils.data:DataLoader",
    "StatefulDataLoader": "torchdata.stateful_dataloader:StatefulDataLoader",
}
_SHORT_EPOCH = 10_000  # with a long one, the sampler's shuffle would hide the workers' start
_STARTS_A_ROUND = 6


def drop_in(settings: Settings) -> dict[str, Samples]:
    results = {}
    for workload in "tokens", "images":
        commands = {
            name: consumer("drop_in:batches", workload, loader=path) for name, path in _installed().items()
        }
        for name in OURS, TORCHS:
            commands[f"{name}, tensors"] = consumer("drop_in:batches", workload, True, loader=_LOADERS[name])
        commands[f"{OURS}, prefetch_factor=2"] = consumer(
            "drop_in:batches", workload, loader=_LOADERS[OURS], prefetch_factor=2
        )
        commands["BatchQueue"] = consumer("batch_queue:local", workload)
        samples = results[workload] = measure(workload, commands, settings)
        compare(samples, OURS, TORCHS, least=5)
        compare(samples, f"{OURS}, tensors", f"{TORCHS}, tensors", least=5)
        compare(samples, f"{OURS}, prefetch_factor=2", TORCHS)
        for other in "StatefulDataLoader", "BatchQueue":
            if other in samples:
                compare(samples, OURS, other)
    return results


def first_batch(settings: Settings) -> dict[str, Samples]:
    """From `iter` to an epoch's first batch, and from dropping the iterator until its workers have ended."""
    results = {}
    for workload in "strings", "tokens", "images":
        ids = range(_SHORT_EPOCH)
        dataset = list(map(str, ids)) if workload == "strings" else Subset(InMemory(workload), ids)
        starts = {
            name: functools.partial(_start, _make(path, dataset, BATCH_SIZES.get(workload, 32)))
            for name, path in _installed().items()
        }
        samples = results[workload] = interleave(starts, settings.rounds * _STARTS_A_ROUND)
        show(workload, samples, {"first_ms": "first batch, ms", "end_ms": "ending, ms"})
        compare(samples, OURS, TORCHS, "first_ms", most=1.5)
    return results


def batches(dataset: Any, batch_size: int, loader: str, **options: Any) -> Iterator[Any]:
    made = _make(loader, dataset, batch_size, **options)
    while True:
        yield from made


def _make(loader: str, dataset: Any, batch_size: int, **options: Any) -> Any:
    return pkgutil.resolve_name(loader)(dataset, batch_size, shuffle=True, num_workers=PRODUCERS, **options)


def _start(loader: Any) -> Sample:
    start = time.perf_counter()
    iterator = iter(loader)
    next(iterator)
    first = time.perf_counter()
    iterator._shutdown_workers()  # StatefulDataLoader keeps its iterator, so dropping it would not do
    return {"first_ms": (first - start) * 1e3, "end_ms": (time.perf_counter() - first) * 1e3}


def _installed() -> dict[str, str]:
    if importlib.util.find_spec("torchdata"):
        return _LOADERS
    print("\nStatefulDataLoader is left out: it needs torchdata")
    return {name: _LOADERS[name] for name in (OURS, TORCHS)}
