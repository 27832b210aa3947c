"""Ends the processes that a data set starts in a rank with no loaders, where no reaper is above them.

They inherit a mark in their environment, which tells them from the rank's other children. This file is also
the program that waits for the rank to end and then looks for the mark, so it imports nothing of Stoker's.
"""

import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

_VARIABLE = "STARTED_BY_STOKER_DATA"
_GRACE_SECONDS = 1.0  # between SIGTERM and SIGKILL
_marking = ContextVar("marking", default=False)


class MarkedChildren:
    def __init__(self) -> None:
        self._mark = os.urandom(16).hex()
        # In a session of its own, it outlives a SIGKILL that is sent to the rank's process group.
        self._watcher = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, self._mark, str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    @contextmanager
    def marking(self) -> Iterator[None]:
        os.environ[_VARIABLE], token = self._mark, _marking.set(True)
        try:
            yield
        finally:
            _marking.reset(token)
            os.environ[_VARIABLE] = ""  # removing it would move the others while a thread may be reading them

    def close(self) -> None:
        self._watcher.communicate(b"!")


def is_marking() -> bool:
    """Whether this thread, or the thread that forked this process, is running a data set's code."""
    return _marking.get()


def _marked(mark: str) -> Iterator[int]:
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError), open(f"/proc/{name}/environ", "rb") as environment:
            if f"{_VARIABLE}={mark}".encode() in environment.read():
                with open(f"/proc/{name}/cmdline", "rb") as command:
                    if b"resource_tracker" not in command.read():  # it cleans up after the rank, and exits
                        yield int(name)


def _watch(mark: str, rank: int) -> None:
    for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
        signal.signal(number, signal.SIG_IGN)
    while os.getppid() == rank and not select.select([0], [], [], 1.0)[0]:
        pass
    start, asked = time.monotonic(), set[int]()
    while (found := set(_marked(mark))) and (waited := time.monotonic() - start) < 10 * _GRACE_SECONDS:
        late = waited > _GRACE_SECONDS
        for process in found if late else found - asked:
            with suppress(OSError):
                os.kill(process, signal.SIGKILL if late else signal.SIGTERM)
        asked |= found
        time.sleep(0.02)


if __name__ == "__main__":
    _watch(sys.argv[1], int(sys.argv[2]))
