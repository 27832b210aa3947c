"""The memory of a loader's processes after an epoch over 2 million dicts, in a list and in a `SharedList`."""

import subprocess
import sys
from pathlib import Path

import psutil

from benchmarks.harness.sampling import Samples
from benchmarks.harness.settings import ROOT, Settings
from benchmarks.harness.tables import compare, show
from loader_workers import DataLoader, SharedList

_RECORDS, _TOY_RECORDS, _BATCH_SIZE = 2_000_000, 20_000, 1024


def shared_list(settings: Settings) -> dict[str, Samples]:
    """Each figure is what the processes take beyond the same number of workers that read no records."""
    count = _TOY_RECORDS if settings.toy else _RECORDS
    samples: Samples = {}
    for workers in 1, 8:
        empty = _in_a_new_process("none", count, workers)
        for kind in "list", "SharedList":
            samples[f"{kind}, {workers} workers"] = [{"MB": _in_a_new_process(kind, count, workers) - empty}]
    show("records", samples, {"MB": "MB"})
    compare(samples, "list, 8 workers", "list, 1 workers", "MB")
    compare(samples, "SharedList, 8 workers", "SharedList, 1 workers", "MB", most=1.1)
    return {"records": samples}


def _in_a_new_process(kind: str, count: int, workers: int) -> float:
    command = [sys.executable, "-W", "ignore", "-m", __name__, kind, str(count), str(workers)]
    return float(subprocess.check_output(command, cwd=ROOT))


class _Labels:
    def __init__(self, kind: str, count: int) -> None:
        records = (
            {"path": f"images/{i:09}.jpg", "label": i % 1000, "box": [i, 0, 9, 9]} for i in range(count)
        )
        self._count = count
        self._records = None if kind == "none" else {"list": list, "SharedList": SharedList}[kind](records)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> int:
        record = self._records[index] if self._records else {"path": "", "label": 0, "box": [0]}
        return record["label"] + len(record["path"]) + record["box"][0]


def _megabytes_after_an_epoch(kind: str, count: int, workers: int) -> float:
    """The processes' proportional set sizes, and the file of a `SharedList`, which no process maps."""
    loader = DataLoader(_Labels(kind, count), _BATCH_SIZE, True, num_workers=workers, persistent_workers=True)
    for _ in loader:
        pass
    own = psutil.Process()
    mapped = sum(one.memory_full_info().pss for one in (own, *own.children(recursive=True)))
    files = [path for path in Path("/proc/self/fd").iterdir() if "stoker-list" in path.resolve().name]
    return (mapped + sum(path.stat().st_size for path in files)) / 1e6


if __name__ == "__main__":
    print(_megabytes_after_an_epoch(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
