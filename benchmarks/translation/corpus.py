"""What a corpus ten times as large costs in indexing time, and in memory for each loader."""

import tempfile
import time
from functools import partial
from pathlib import Path

import psutil

from benchmarks.harness.sampling import Sample, Samples, interleave
from benchmarks.harness.tables import compare, show
from loader_workers import BatchQueue
from loader_workers.data.corpus import Corpus

_LOADERS = 2


def corpus(multi30k: Path, rounds: int) -> Samples:
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
        prefixes = {f"{copies} x Multi30k": _repeat(multi30k, copies, Path(scratch)) for copies in (1, 10)}
        samples = interleave({name: partial(_index, prefix) for name, prefix in prefixes.items()}, rounds)
        for name, prefix in prefixes.items():
            memory = _memory(prefix)
            samples[name] = [sample | memory for sample in samples[name]]
    columns = {"indexing_ms": "indexing, ms", "text_mb": "text, MB", "loader_mb": "a loader's own memory, MB"}
    show("corpus", samples, columns)
    small, large = prefixes
    compare(samples, large, small, "indexing_ms", most=10)
    compare(samples, large, small, "loader_mb")
    return samples


def _repeat(multi30k: Path, copies: int, folder: Path) -> Path:
    for language in ("de", "en"):
        (folder / f"{copies}.{language}").write_bytes((multi30k / f"train.{language}").read_bytes() * copies)
    return folder / str(copies)


def _index(prefix: Path) -> Sample:
    start = time.perf_counter()
    Corpus(prefix, "de", "en")
    return {"indexing_ms": 1e3 * (time.perf_counter() - start)}


def _memory(prefix: Path) -> Sample:
    """The largest private memory of any loader, after an epoch has read every pair."""
    with BatchQueue(Corpus(prefix, "de", "en"), 64, shuffle=True, loaders=_LOADERS) as queue:
        for _ in queue:
            pass
        # Pages that no file backs and no other process shares: what one more loader would add.
        loaders = psutil.Process().children(recursive=True)
        own = max(sum(min(area.anonymous, area.private_dirty) for area in p.memory_maps()) for p in loaders)
    text = sum(Path(f"{prefix}.{language}").stat().st_size for language in ("de", "en"))
    return {"text_mb": text / 1e6, "loader_mb": own / 1e6}
