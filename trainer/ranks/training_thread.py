"""Gets the training thread out of whatever it is doing, once the run has failed."""

import signal
import sys
import threading
from collections.abc import Callable
from time import monotonic
from types import FrameType
from typing import Any

from trainer.compat.distributed import abort_process_groups
from trainer.ranks.group import Group

INTERRUPT = signal.SIGRTMAX - 1
"""Wakes the main thread, even from a sleep or a lock."""
_GRACE_SECONDS = 0.5


class Interrupted(BaseException):
    """The run has failed. A job's `except Exception` must not catch that."""


class TrainingThread:
    """The thread that makes this object. It runs its command within the `with` block."""

    def __init__(self) -> None:
        self.group: Group | None = None
        self.is_delicate: Callable[[], bool] = lambda: False
        """While this holds, an interruption would leave the run's state half changed, so none is raised."""
        self._id, self._is_main = threading.get_ident(), in_main_thread()
        self._left, self._was_interrupted = threading.Event(), False
        self._is_disconnected = False

    def __enter__(self) -> None:
        if self._is_main:
            signal.signal(INTERRUPT, self._raise)

    def __exit__(self, *_: Any) -> None:
        self._left.set()

    @property
    def has_left(self) -> bool:
        return self._left.is_set()

    @property
    def frame(self) -> FrameType:
        return sys._current_frames()[self._id]

    def stop(self, seconds: float) -> bool:
        """Returns whether the thread has left its command within this time.

        A thread that is training soon raises by itself, from a collective or a heartbeat.
        """
        self._disconnect(seconds)
        deadline = monotonic() + seconds
        while not self._left.wait(_GRACE_SECONDS) and monotonic() < deadline:
            if self._is_main:
                signal.pthread_kill(self._id, INTERRUPT)
        return self.has_left

    def _disconnect(self, seconds: float) -> None:
        """Make the collectives fail, since a thread that is inside a collective runs no signal handler."""
        if self.group and self.group.size > 1 and not self._is_disconnected:
            self._is_disconnected = True
            self.group.disconnect()
            aborting = threading.Thread(target=abort_process_groups, daemon=True)  # NCCL's abort can hang
            aborting.start()
            aborting.join(seconds)

    def _raise(self, number: int, frame: FrameType | None) -> None:
        if not (self.has_left or self._was_interrupted or self.is_delicate()):
            self._was_interrupted = True
            raise Interrupted


def in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
