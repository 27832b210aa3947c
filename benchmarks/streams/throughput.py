"""Rows a second over whole epochs, from a disk and from an S3 server on loopback."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness.processes import start_candidates
from benchmarks.harness.sampling import Samples, interleave
from benchmarks.harness.settings import ROOT, Settings
from benchmarks.harness.tables import compare, show
from benchmarks.streams import files
from tests.object_store import ObjectStore

_LITDATA = ROOT / ".venv-litdata"
# Without its other requirements: the development ones cover all that it uses here.
_LITDATA_PACKAGES = "litdata==0.2.78", "obstore==0.12.1", "tifffile==2026.3.3"
_CANDIDATES = {
    "Shards, tar": ("stoker", "tar"),
    "WebDataset, tar": ("webdataset", "tar"),
    "Shards, Parquet": ("stoker", "parquet"),
    "datasets, Parquet": ("datasets", "parquet"),
    "LitData, converted": ("litdata", "litdata"),
}


def shards(settings: Settings) -> dict[str, Samples]:
    shape = (8, 100) if settings.toy else (16, 8000)
    if not _LITDATA.exists():
        install = "-m", "pip", "install", "--quiet", "--no-deps", "--target", _LITDATA, *_LITDATA_PACKAGES
        subprocess.run([sys.executable, *install], check=True)
    results = {}
    with tempfile.TemporaryDirectory() as folder, ObjectStore() as store:
        environment = {
            key: value.replace(store.endpoint, store.direct_endpoint)
            for key, value in store.environment.items()
        }
        os.environ |= environment | {"PYTHONPATH": f"{ROOT}{os.pathsep}{_LITDATA}"}
        for suffix in "tar", "parquet":
            files.write(Path(folder, suffix), suffix, *shape)
        start = time.perf_counter()
        subprocess.run(_command("convert", folder, "litdata", shape), check=True, capture_output=True)
        print(f"\nConverting for LitData took {time.perf_counter() - start:.1f} s.")
        for place, root in ("disk", folder), ("S3", store.upload(folder)):
            commands = {
                name: _command(reader, root, suffix, shape) for name, (reader, suffix) in _CANDIDATES.items()
            }
            with start_candidates(commands) as started:
                samples = interleave({name: one.measure for name, one in started.items()}, settings.rounds)
            show(place, samples, {"rate": "rows/s"})
            compare(samples, "Shards, tar", "WebDataset, tar", least=1.5)
            compare(samples, "Shards, Parquet", "datasets, Parquet", least=3)
            compare(samples, "Shards, Parquet", "LitData, converted")
            results[place] = samples
    return results


def _command(reader: str, root: str, suffix: str, shape: tuple[int, int]) -> list[str]:
    return [
        sys.executable,
        "-m",
        "benchmarks.streams.readers",
        reader,
        f"{root}/{suffix}",
        suffix,
        *map(str, shape),
    ]
