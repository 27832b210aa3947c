"""Counters in shared memory that show what each loader process is doing, even after it has died."""

import mmap
import time
from dataclasses import dataclass
from typing import Any

from loader_workers.protocol.arena import Arena, MappedArenas

# Indices into one loader's counters. SEED identifies the permit that it is working on. PROGRESS changes
# with each answer and each retry. The owner sets CLOSING to ask a `DataLoader`'s worker to exit.
STATE, SEED, EXAMPLE, PROGRESS, BATCHES, BUILD_NS, LONGEST_NS, RESTARTS, PROCESS, CLOSING = range(10)
THROTTLED = 10  # when it was last seen waiting for a store's rate limit, by `time.monotonic_ns`
FAILED_WAYS = 15  # the ways back to its place in a stream that a `DataLoader`'s worker has tried in vain
_CELLS = 16  # two cache lines for each loader

# Values of STATE. SCANNING has no deadline: it is a task that reads a whole data set, or `worker_init_fn`.
IDLE, BUILDING, SCANNING, EXITED = range(4)

SURPLUS = 2
"""A value of CLOSING: the loader is not started, and is ended once ranks have stopped using it."""

# Values of EXAMPLE that are no example's id: a batch's examples have not been built one by one yet,
# or they have and none of them crashed the loader.
UNTRIED, NO_EXAMPLE = -2, -1

MAX_CRASHES = 4
"""A permit that has crashed this many loaders ends its run."""
_CRASHES_KEPT_SECONDS = 600
_THROTTLED_NS = 2_000_000_000  # many heartbeats, and long enough to bridge a request between two waits


def allocate(workers: int, arena: Arena | None = None) -> list[memoryview]:
    """Zeroed counters for each loader, shared with later forks, and with the ranks that map a new `arena`."""
    size = workers * _CELLS * 8
    return _split(arena.extend(size)[0].mapping if arena else mmap.mmap(-1, size), workers)


def mapped(address: list, workers: int) -> list[memoryview]:
    """The counters in another rank's arena. Empty if this process cannot reach them."""
    memory = MappedArenas().view(address, 0, workers * _CELLS * 8) if address else None
    return [] if memory is None else _split(memory, workers)


def _split(memory: Any, workers: int) -> list[memoryview]:
    cells = memoryview(memory).cast("q")
    return [cells[worker * _CELLS : (worker + 1) * _CELLS] for worker in range(workers)]


def note_throttled(cells: memoryview) -> None:
    """The heartbeat of a loader that waits for a store's rate limit. It restarts `hang_seconds`."""
    cells[THROTTLED] = time.monotonic_ns()
    cells[PROGRESS] += 1


def is_throttled(cells: memoryview) -> bool:
    return time.monotonic_ns() - cells[THROTTLED] < _THROTTLED_NS


def start_seed(worker: int) -> int:
    """Stands for `worker_init_fn` where a permit's seed is expected. No permit's is negative."""
    return -1 - worker


@dataclass
class Crashes:
    """The loaders that died while building one permit."""

    count: int = 0
    cause: str = ""
    example: int = UNTRIED
    when: float = 0.0
    hangs: int = 0
    """How many of them the supervisor killed for taking too long."""

    @property
    def expired(self) -> bool:
        """Validation repeats its permits, so unrelated crashes would otherwise add up over a long run."""
        return time.monotonic() - self.when > _CRASHES_KEPT_SECONDS
