"""Counters in shared memory that show what each loader process is doing, even after it has died."""

import mmap
import time
from dataclasses import dataclass

# Indices into one loader's counters. SEED identifies the permit that it is working on. PROGRESS changes
# with each answer and each retry.
STATE, SEED, EXAMPLE, PROGRESS, BATCHES, BUILD_NS, LONGEST_NS, RESTARTS, PROCESS = range(9)
_CELLS = 16  # two cache lines for each loader

# Values of STATE. SCANNING is a task that reads a whole data set, and so has no deadline.
IDLE, BUILDING, SCANNING = range(3)

# Values of EXAMPLE that are no example's id: a batch's examples have not been built one by one yet,
# or they have and none of them crashed the loader.
UNTRIED, NO_EXAMPLE = -2, -1

MAX_CRASHES = 4
"""A permit that has crashed this many loaders ends its run."""
_CRASHES_KEPT_SECONDS = 600


def allocate(workers: int) -> list[memoryview]:
    """Zeroed counters for each loader, shared with every process that is forked later."""
    cells = memoryview(mmap.mmap(-1, workers * _CELLS * 8)).cast("q")
    return [cells[worker * _CELLS : (worker + 1) * _CELLS] for worker in range(workers)]


@dataclass
class Crashes:
    """The loaders that died while building one permit."""

    count: int = 0
    cause: str = ""
    example: int = UNTRIED
    when: float = 0.0

    @property
    def expired(self) -> bool:
        """Validation repeats its permits, so unrelated crashes would otherwise add up over a long run."""
        return time.monotonic() - self.when > _CRASHES_KEPT_SECONDS
