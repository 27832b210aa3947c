"""How many local loaders there should be. Pure: measurements go in, and a number comes out."""

import math
from collections import deque
from dataclasses import dataclass

_WAIT = 0.02
"""Ranks that wait for a smaller share of the time need no more loaders."""
_SATURATED, _TARGET = 0.75, 0.6
"""Shares of the loaders' time spent building. Above the first they are a bottleneck. The second is ideal."""
_OVERLOAD = 1.1
_REMEMBERED = 5
"""Loaders are removed only if they were not needed in this many windows in a row."""
_RETRY_SECONDS = 60.0


@dataclass(frozen=True)
class Window:
    """A few seconds in which the number of loaders did not change."""

    seconds: float
    batches: int
    wait: float
    """The largest share of the time that a rank waited for a batch."""
    building: float
    """How many loaders were building a batch, on average."""
    running: float
    """How many were using a core."""
    runnable: float
    """How many were using a core or waiting for one, and not sleeping or waiting for I/O."""

    @property
    def build_seconds(self) -> float:
        return self.building * self.seconds / self.batches


class Sizer:
    def __init__(self, least: int, most: int, cores: float) -> None:
        """The count starts at `least`. `cores` is how many cores the loaders may keep busy."""
        self.count = self._least = least
        self.reason = ""
        """The reason for the latest decision, for the log."""
        self._most, self._cores = most, cores
        self._needed: deque[int] = deque(maxlen=_REMEMBERED)
        self._before: tuple[int, Window] | None = None  # the latest growth, which is still to be judged
        self._hold_seconds, self._next_hold_seconds = 0.0, _RETRY_SECONDS

    def wants_more(self, window: Window) -> bool:
        return window.wait >= _WAIT and window.building >= _SATURATED * self.count

    def decide(self, window: Window, room: int, keeps_all: bool = False) -> int:
        """`room` is how many more loaders the memory has room for. It is negative if memory is short."""
        count, before, self._before = self.count, self._before, None
        self._hold_seconds -= window.seconds
        self._needed.append(math.ceil(window.building / _TARGET))
        affordable = int(self._cores * window.building / window.runnable) if window.runnable else self._most
        if room < 0:
            count, self.reason = count + room, "memory is short"
        elif window.running > _OVERLOAD * self._cores:
            count, self.reason = int(count * self._cores / window.running), "loaders took the ranks' cores"
        elif before and window.wait >= _WAIT and not _has_helped(*before, count, window):
            self.reason = "more loaders were no faster"  # as when storage is the limit
            count, self._hold_seconds = before[0], self._next_hold_seconds
            self._next_hold_seconds = min(2 * self._next_hold_seconds, 16 * _RETRY_SECONDS)
        elif self.wants_more(window):
            self.reason = f"ranks waited {window.wait:.0%} of the time"
            wanted = math.ceil(window.building / max(1 - window.wait, 0.1) / _TARGET)
            limit = min(2 * count, self._most, affordable, count + room)
            if self._hold_seconds <= 0 and min(wanted, limit) > count:
                self._before, count = (count, window), min(wanted, limit)
        elif len(self._needed) == _REMEMBERED:
            count, self.reason = min(count, max(self._needed)), "some loaders were idle"
        self.count = max(count, self.count if keeps_all else self._least)
        return self.count


def _has_helped(count_before: int, before: Window, count: int, after: Window) -> bool:
    """Whether the new loaders added a quarter of what they could have, and did not only slow the others."""
    gain = (count / after.build_seconds) / (count_before / before.build_seconds) - 1
    return gain >= (count / count_before - 1) / 4
