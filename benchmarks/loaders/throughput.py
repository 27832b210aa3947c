"""Batches a second into a consumer that does nothing but read them."""

import functools
import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.harness.environments import install, installed
from benchmarks.harness.processes import start_candidates
from benchmarks.harness.sampling import Samples, interleave, median
from benchmarks.harness.settings import Settings
from benchmarks.harness.tables import compare, show
from benchmarks.loaders.datasets import BATCH_SIZES

_LOOPBACK_ONLY = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
_STARTS = 3  # two starts of one candidate can differ in speed by a fifth, and stay so
_COLUMNS = {"rate": "batches/s", "cpu_ms": "consumer's CPU, ms a batch"}


def dataloader(settings: Settings) -> dict[str, Samples]:
    """BatchQueue and DataLoader on tokens and images that are already in memory."""
    results = {}
    for workload in ("tokens", "images"):
        samples = results[workload] = measure(workload, _with_dataloader(workload), settings)
        _compare_with_dataloader(samples)
    return results


def tokens(settings: Settings) -> dict[str, Samples]:
    return {"tokens": _compare_all("tokens", settings)}


def images(settings: Settings) -> dict[str, Samples]:
    return {"images": _compare_all("images", settings)}


def _compare_all(workload: str, settings: Settings) -> Samples:
    """Local loaders, every peer, and the copy-only baseline."""
    install_peers()
    commands = _with_dataloader(workload) | {
        "SPDL": consumer("peers:spdl", workload),
        "DataLoader, no workers": consumer("peers:dataloader_no_workers", workload, tensors=True),
        "OpenNMT's queue": consumer("peers:opennmt", workload, tensors=True),
        "Grain, processes": consumer("peers:grain_processes", workload),
        "Grain, threads": consumer("peers:grain_threads", workload),
    }
    if subprocess.call(["env", *_LOOPBACK_ONLY, "true"]) == 0:
        commands["Ray Data"] = _ray(workload)
    else:
        print("\nRay Data is left out: it needs a network namespace, made with `unshare` and `ip`")
    peers = [name for name in commands if not name.startswith("BatchQueue")]
    if workload == "images":
        baseline = [sys.executable, "-m", "benchmarks.loaders.copy_baseline", workload]
        commands["only the copy"] = [*baseline, "copy"]
    samples = measure(workload, commands, settings)
    _compare_with_dataloader(samples)
    for peer in sorted(peers, key=lambda name: -median(samples[name], "rate"))[:2]:
        compare(samples, "BatchQueue, arrays", peer, least=1.5)
    if workload == "images":
        compare(samples, "BatchQueue, arrays", "only the copy", least=0.85)
    return samples


def measure(title: str, commands: Mapping[str, Sequence[object]], settings: Settings) -> Samples:
    samples: Samples = {name: [] for name in commands}
    for _ in range(1 if settings.toy else _STARTS):
        with start_candidates(commands) as started:
            samplers = {
                name: functools.partial(process.measure, seconds=settings.seconds)
                for name, process in started.items()
            }
            for name, taken in interleave(samplers, settings.rounds).items():
                samples[name] += taken
    show(title, samples, _COLUMNS)
    return samples


def _compare_with_dataloader(samples: Samples) -> None:
    for kind in "arrays", "tensors":
        compare(samples, f"BatchQueue, {kind}", f"DataLoader, {kind}", least=8)


def _with_dataloader(workload: str) -> dict[str, list[object]]:
    """Both loaders on arrays and on tensors, since indexing a tensor is several times slower."""
    return {
        "BatchQueue, arrays": consumer("batch_queue:local", workload),
        "BatchQueue, tensors": consumer("batch_queue:local", workload, tensors=True),
        "DataLoader, arrays": consumer("peers:dataloader", workload),
        "DataLoader, tensors": consumer("peers:dataloader", workload, tensors=True),
    }


def _ray(workload: str) -> list[object]:
    block = {"tokens": 128, "images": 8}[workload]
    return [*_LOOPBACK_ONLY, *consumer("peers:ray_data", workload, batches_in_block=block, warm_seconds=8)]


def consumer(source: str, workload: str, tensors: bool = False, **options: Any) -> list[object]:
    # DataLoader needs nothing but torch, so it can be measured without the peers' environment.
    python = (source.startswith("peers:") and installed("peers")) or sys.executable
    defaults = {"dataset": "InMemory", "arguments": [workload, tensors], "batch_size": BATCH_SIZES[workload]}
    return [
        python,
        "-m",
        "benchmarks.loaders.consumer",
        f"benchmarks.loaders.{source}",
        json.dumps(defaults | options),
    ]


def install_peers() -> Path:
    return install("peers", "benchmarks/loaders/requirements-peers.txt")
