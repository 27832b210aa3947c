"""How long a host now takes for a batch. A slowdown shows before the slow batches are done."""

from collections import deque
from dataclasses import dataclass
from statistics import median_low

from loader_workers.protocol.messages import Permit
from loader_workers.transfer.senders import Outbox

_SAMPLES = 9
_FORGET_SECONDS = 60.0
"""After this long with no batch, a host stops reporting a pace, and so is tried again."""


@dataclass(eq=False, slots=True)
class Work:
    """A permit on a host, with where it came from."""

    permit: Permit
    peer: bytes
    attempt: int
    run: str
    priority: int
    received: float
    size: int = 0
    """The permit's size in bytes."""
    slot_bytes: int = 0
    """The room that the rank has for a batch that comes over a data connection."""
    outbox: Outbox | None = None
    """The outbox of the data connections that the rank had when the permit came."""
    admitted: bool = False
    """The permit is with a worker, or next in line for one."""
    started: float = 0.0
    cost: float = 0.0
    """The seconds that the batch was expected to take."""
    wanted: bool = True
    done: bool = False


class Pace:
    """The time for a batch of one stream of one run."""

    def __init__(self, workers: int) -> None:
        self.built_seconds = 0.0
        """The mean of recent batches, or 0 before the first."""
        self._window = min(_SAMPLES, workers)
        self._started: deque[Work] = deque(maxlen=4 * workers)
        self._built: deque[float] = deque(maxlen=_SAMPLES)
        self._latest = 0.0

    def start(self, work: Work) -> None:
        self._started.append(work)

    def finish(self, seconds: float, now: float) -> None:
        if now - self._latest > _FORGET_SECONDS + 2 * seconds:
            self._built.clear()
        self._built.append(seconds)
        self._latest, self.built_seconds = now, sum(self._built) / len(self._built)

    def seconds(self, now: float, least_running: float) -> float:
        """The median time of the last batches, or 0 if nothing is known.

        If most batches of some age are still unfinished, and that age is above both `least_running` and twice
        the median, the age is returned instead.
        """
        built = median_low(self._built) if self._built and now - self._latest < _FORGET_SECONDS else 0.0
        started, running = list(self._started), 0
        for index, work in enumerate(started):
            running += (not work.done) - (index >= self._window and not started[index - self._window].done)
            if 2 * running > self._window:
                age = now - work.started
                return max(built, age) if age > max(least_running, 2 * built) else built
        return built
