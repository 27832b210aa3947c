"""The cores and the memory that this process may use, in a container too, and what a loader takes of them."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


class Memory(NamedTuple):
    """In bytes."""

    available: int
    total: int


class CpuSeconds(NamedTuple):
    running: float
    """CPU time, including that of the process's children that have ended."""
    queued: float
    """Time spent waiting for a core."""


def cores() -> int:
    """How many cores this process may run on, capped by its cgroups' CPU quotas."""
    count = len(os.sched_getaffinity(0))
    for folder, unified in _cgroups("cpu"):
        with suppress(OSError, ValueError):  # there is no quota here
            names = ["cpu.max"] if unified else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
            if quota > 0:
                count = min(count, math.ceil(quota / period))
    return count


def memory() -> Memory:
    """The memory of the machine, or of the cgroup with the least room. The page cache counts as available."""
    machine = read_fields(_PROC / "meminfo")
    found = [Memory(machine["MemAvailable:"] << 10, machine["MemTotal:"] << 10)]
    for folder, unified in _cgroups("memory"):
        with suppress(OSError, ValueError, KeyError):  # there is no limit here
            names = ("max", "current") if unified else ("limit_in_bytes", "usage_in_bytes")
            limit, used = (int((folder / f"memory.{name}").read_text()) for name in names)
            stat, prefix = read_fields(folder / "memory.stat"), "" if unified else "total_"
            found.append(
                Memory(limit - used + stat[f"{prefix}inactive_file"] + stat[f"{prefix}active_file"], limit)
            )
    return min(found)


def cpu_seconds(process: int) -> CpuSeconds:
    """Both times are 0 if the process has ended."""
    running = queued = 0.0
    with suppress(OSError):
        ticks = (_PROC / f"{process}/stat").read_bytes().rpartition(b")")[2].split()[11:15]
        running = sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
        queued = int((_PROC / f"{process}/schedstat").read_bytes().split()[1]) / 1e9
    return CpuSeconds(running, queued)


def private_bytes(process: int) -> int:
    """The memory that the process shares with no other, or 0 if that is not known."""
    with suppress(OSError, KeyError):
        return read_fields(_PROC / f"{process}/smaps_rollup")["Private_Dirty:"] << 10
    return 0


def inherited_bytes(process: int) -> int:
    """The heap that a forked process still shares with others, or a little more. 0 if that is not known."""
    with suppress(OSError, KeyError):
        kib = read_fields(_PROC / f"{process}/smaps_rollup")
        # `Private_Dirty` includes the shared memory that only this process has mapped so far.
        return kib["Anonymous:"] - kib["Private_Dirty:"] + kib["Pss_Shmem:"] << 10
    return 0


def read_fields(path: Path) -> dict[str, int]:
    """The numbers in a file of `name number` lines, as /proc and cgroups have them."""
    return {name: int(number) for name, number in re.findall(r"(?m)^(\S+)[ \t]+(\d+)\b", path.read_text())}


def _cgroups(controller: str) -> Iterator[tuple[Path, bool]]:
    """The folders of this process's cgroup and of those above it, each with whether it is of version 2."""
    with suppress(OSError):
        for line in (_PROC / "self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                for folder in own, *own.parents:
                    yield _CGROUPS / (controllers and controller) / folder, not controllers
