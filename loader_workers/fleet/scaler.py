"""Changes the number of local loaders during a run. A machine's ranks read that number from shared memory."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from loader_workers import resources
from loader_workers.fleet.sizing import Sizer, Window
from loader_workers.protocol.arena import Arena, MappedArenas
from loader_workers.server import counters
from loader_workers.server.local import LocalLoaders

log = logging.getLogger("stoker")

WINDOW_SECONDS = 2.0
_RESERVE, _SHORTAGE = 0.10, 0.03
"""Shares of all memory. New loaders must leave the first available. Below the second, loaders are removed."""
_SLOTS_PER_LOADER = 2


class SharedCount:
    """How many local loaders are in use, and how long each rank has waited for them."""

    def __init__(self, cells: np.ndarray, local_rank: int) -> None:
        self._cells, self._own = cells.view(np.float64), 1 + local_rank

    @staticmethod
    def create(arena: Arena, ranks: int) -> None:
        arena.extend(8 * (1 + ranks))

    @classmethod
    def open(cls, address: list, local_rank: int, ranks: int) -> "SharedCount | None":
        """None if this process cannot reach the arena at `address`."""
        cells = MappedArenas().view(address, 0, 8 * (1 + ranks)) if address else None
        return None if cells is None else cls(cells, local_rank)

    @property
    def count(self) -> int:
        return int(self._cells[0])

    @count.setter
    def count(self, count: int) -> None:
        self._cells[0] = count

    def publish_wait(self, seconds: float) -> None:
        self._cells[self._own] = seconds

    def waits(self) -> np.ndarray:
        return self._cells[1:].copy()


class _Totals(NamedTuple):
    time: float
    batches: int
    build_seconds: float
    cpu: dict[int, resources.CpuSeconds]
    waits: np.ndarray


class Scaler:
    """Measures the loaders and applies a `Sizer`'s decisions. It runs in the rank that owns the loaders."""

    def __init__(self, loaders: LocalLoaders, shared: SharedCount, sizer: Sizer) -> None:
        self._loaders, self._shared, self._sizer = loaders, shared, sizer
        self._start: _Totals | None = None
        self._next_look = 0.0
        self._settling = True  # new loaders have yet to start, and the queues to fill

    def tick(self, now: float, batch_bytes: int, keeps_all: bool) -> None:
        """With `keeps_all`, loaders may be added but are never removed."""
        if now < self._next_look:
            return
        self._next_look, count = now + WINDOW_SECONDS, self._sizer.count
        cells = self._loaders.worker_counters[:count]
        start, end = self._start, self._totals(now, cells)
        if start and end.batches - start.batches < (1 if self._settling else 3) * count:
            return  # too few batches to judge by
        self._start = end
        if start is None:
            return
        if self._settling:
            self._settling = False
            return
        window = _between(start, end)
        wanted = self._sizer.decide(window, self._room(window, cells[0], batch_bytes), keeps_all)
        if wanted != count:
            self._shared.count = wanted
            self._loaders.resize(wanted)
            log.info(f"local loaders: {count} -> {wanted}, since {self._sizer.reason}")
            self._start, self._settling = self._totals(now, self._loaders.worker_counters[:wanted]), True

    def _totals(self, now: float, cells: Sequence[memoryview]) -> _Totals:
        return _Totals(
            now,
            sum(one[counters.BATCHES] for one in cells),
            sum(one[counters.BUILD_NS] for one in cells) / 1e9,
            {one[counters.PROCESS]: resources.cpu_seconds(one[counters.PROCESS]) for one in cells},
            self._shared.waits(),
        )

    def _room(self, window: Window, oldest: memoryview, batch_bytes: int) -> int:
        available, total = resources.memory()
        if available < _SHORTAGE * total:
            return -max(1, self._sizer.count // 4)
        if not self._sizer.wants_more(window):  # reading a process's memory map is slow
            return 0
        each = resources.private_bytes(oldest[counters.PROCESS]) + _SLOTS_PER_LOADER * batch_bytes
        return max(0, int((available - _RESERVE * total) / max(each, 1)))


def _between(start: _Totals, end: _Totals) -> Window:
    seconds = end.time - start.time
    spent = [np.subtract(total, start.cpu.get(process, 0.0)).clip(0) for process, total in end.cpu.items()]
    running, queued = (np.sum(spent, 0) / seconds).tolist()
    return Window(
        seconds,
        end.batches - start.batches,
        float((end.waits - start.waits).max()) / seconds,
        (end.build_seconds - start.build_seconds) / seconds,
        running,
        running + queued,
    )
