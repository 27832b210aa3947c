"""Ten epochs of real photos: `Cached` beside the plain loaders, and beside other libraries."""

import json
import subprocess
import sys

from benchmarks.cache.epochs import decode
from benchmarks.harness.environments import install
from benchmarks.harness.processes import start_candidates
from benchmarks.harness.sampling import Samples, interleave
from benchmarks.harness.settings import Settings
from benchmarks.harness.tables import compare, show
from benchmarks.loaders.throughput import install_peers

OURS, TORCHS = "Stoker's loader over Cached", "torch's loader"
_COPIES, _EPOCHS = 4, 10
_COLUMNS = {"warm": "later epochs, photos/s", "first": "first epoch", "all": "all ten"}


def cached(settings: Settings) -> dict[str, Samples]:
    """Against torch's loader alone, so it installs nothing."""
    return {kind: _race(settings, kind, {}) for kind in ("PIL images", "tensors")}


def cached_peers(settings: Settings) -> dict[str, Samples]:
    settings.data_folder("flowers")
    python = install_peers()
    peers = {
        "MONAI's CacheDataset": (python, "monai", {}),
        "MONAI's CacheDataset, no workers": (
            python,
            "monai",
            {"num_workers": 0, "persistent_workers": False},
        ),
        "SPDL": (python, "spdl", {}),
    }
    try:
        peers["FFCV"] = install("ffcv", "benchmarks/cache/requirements-ffcv.txt"), "ffcv", {}
    except subprocess.CalledProcessError:
        print("\nFFCV is left out: it needs what benchmarks/cache/requirements-ffcv.txt names")
    return {kind: _race(settings, kind, peers) for kind in ("PIL images", "tensors")}


def _race(settings: Settings, kind: str, peers: dict[str, tuple]) -> Samples:
    folder = settings.data_folder("flowers")
    copies, epochs = (1, 2) if settings.toy else (_COPIES, _EPOCHS)
    common = {"folder": str(folder), "as_tensor": kind == "tensors", "copies": copies, "epochs": epochs}
    half = copies * sum(decode(path, as_tensor=True).nbytes for path in folder.rglob("*.jpg")) // 2
    ours = {"ours": True, "cached": True}
    loaders = {
        OURS: ours,
        "the same, with new workers for each epoch": ours | {"persistent_workers": False},
        "the same, with room for half of the photos": ours | {"max_bytes": half},
        "Stoker's loader alone": {"ours": True},
        TORCHS: {"ours": False},
        "torch's loader over Cached": ours | {"ours": False},
    }
    candidates = {name: (sys.executable, "loader", options) for name, options in loaders.items()} | peers
    commands = {
        name: [python, "-m", "benchmarks.cache.epochs", function, json.dumps(common | options)]
        for name, (python, function, options) in candidates.items()
    }
    with start_candidates(commands) as started:
        samples = interleave({name: process.measure for name, process in started.items()}, settings.rounds)
    show(kind, samples, _COLUMNS)
    compare(samples, OURS, TORCHS, "warm", least=10)
    compare(samples, OURS, TORCHS, "first", least=0.9)
    for other in TORCHS, "torch's loader over Cached", *peers:
        compare(samples, OURS, other, "all", least=1)
    return samples
