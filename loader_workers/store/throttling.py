"""Waiting out a store's rate limit, in a way that the process's owner can tell from a hang."""

import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from loader_workers.compat.cpython import before_threads_are_joined

LIMIT_SECONDS = 600.0
"""The most that one request waits in all. The Hugging Face Hub's quotas are renewed every 300 seconds."""
FIRST_BACKOFF_SECONDS = 0.5
_MAX_BACKOFF_SECONDS = 30.0
_BEAT_SECONDS = 0.1
_jitter = random.SystemRandom()  # a draw from the global generator would change the batch

heartbeat: Callable[[], object] = lambda: None  # noqa: E731
"""Called about ten times a second by each thread of this process that waits."""

# A thread of a pool that is waiting would otherwise delay the program's exit.
_exiting: list[bool] = []
before_threads_are_joined(lambda: _exiting.append(True))


class Interrupted(KeyboardInterrupt):
    """Carries the error with which a `heartbeat` ends a wait, past a data set's `except Exception`."""


class Patience:
    """How long one request pauses each time that a store refuses it for its rate."""

    def __init__(self) -> None:
        self.waited_seconds = 0.0
        self._backoff_seconds = FIRST_BACKOFF_SECONDS

    def next_pause(self, asked_seconds: float) -> float | None:
        """None if the pause would pass the limit. `asked_seconds` is 0 if the store named no time."""
        seconds = asked_seconds or self._backoff_seconds * _jitter.uniform(0.5, 1)
        self._backoff_seconds = min(2 * self._backoff_seconds, _MAX_BACKOFF_SECONDS)
        if self.waited_seconds + seconds > LIMIT_SECONDS:
            return None
        self.waited_seconds += seconds
        return seconds


def wait_until(end: float, closed: threading.Event) -> bool:
    """Until `time.monotonic()` reaches `end`. False if `closed` or the program's exit cut the wait short."""
    while (left := end - time.monotonic()) > 0:
        heartbeat()
        if closed.wait(min(left, _BEAT_SECONDS)) or _exiting:
            return False
    return True


@contextmanager
def calling(callback: Callable[[], object]) -> Iterator[None]:
    """Use `callback` as the heartbeat. An error that it raises ends the wait, and comes out of the block."""
    global heartbeat

    def beat() -> None:
        try:
            callback()
        except Exception as error:
            raise Interrupted(error) from None

    outer, heartbeat = heartbeat, beat
    try:
        yield
    except Interrupted as interrupted:
        raise interrupted.args[0] from None
    finally:
        heartbeat = outer
