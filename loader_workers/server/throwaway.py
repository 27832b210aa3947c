"""Runs a data set's code in a fork that is then killed, so that what the code remembers is forgotten."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from time import monotonic
from typing import Any, NoReturn, TypeVar

from loader_workers.errors import StokerError, explain
from loader_workers.server import files, processes
from loader_workers.store import throttling

_TICK_SECONDS = 0.1
_Result = TypeVar("_Result")
Work = Callable[[Callable[[], object]], _Result]
"""Is given a function to call whenever it makes progress. Its result must be plain data."""


class ForkLost(Exception):
    """The fork died, or made no progress for too long."""

    def __init__(self, status: int) -> None:
        self._code = os.waitstatus_to_exitcode(status)

    def die_alike(self) -> NoReturn:
        if self._code < 0:
            os.kill(os.getpid(), -self._code)
        os._exit(self._code if self._code >= 0 else 1)


def in_a_fork(work: Work[_Result], on_progress: Callable[[], object], hang_seconds: float) -> _Result:
    """The result of `work`. Any error of its own comes as a `StokerError`.

    The fork dies with this thread. On the way out it is killed, with the processes that it has started.
    """
    reading, writing = multiprocessing.Pipe(duplex=False)
    with reading:
        with writing:
            child = processes.fork_worker("stoker-probe", partial(_answer, work, writing))
        try:
            kind, value = _last_message(child, reading, on_progress, hang_seconds)
        finally:
            status = _end(child)
    if kind == "error":
        raise StokerError(value)
    if kind == "lost":
        raise ForkLost(status)
    return value


def _answer(work: Work[Any], pipe: Connection) -> None:
    lock = threading.Lock()  # a source's threads report their waits too

    def send(kind: str, value: Any = None) -> None:
        with lock:
            pipe.send((kind, value))

    os.setpgid(0, 0)
    gc.freeze()  # collecting the parent's garbage could close its connections, or delete its files
    files.reopen_files()
    sys.breakpointhook = lambda *_, **__: None  # a debugger belongs in the process that trains
    throttling.heartbeat = partial(send, "throttled")
    try:
        result = work(partial(send, "progress"))
    except Exception as error:
        message: tuple[str, Any] = "error", explain(error)
    else:
        message = "result", result
    processes.flush_output()
    send(*message)


def _last_message(
    child: int, pipe: Connection, on_progress: Callable[[], object], hang_seconds: float
) -> tuple[str, Any]:
    heard = monotonic()
    with suppress(EOFError):
        while monotonic() - heard < hang_seconds:
            has_exited = _has_exited(child)  # a process that it started may hold the pipe open
            if pipe.poll(0 if has_exited else _TICK_SECONDS):
                kind, value = pipe.recv()
                if kind in ("result", "error"):
                    return kind, value
                (on_progress if kind == "progress" else throttling.heartbeat)()
                heard = monotonic()
            elif has_exited:
                break
    return "lost", None


def _has_exited(child: int) -> bool:
    """The child is not reaped, so its id stays reserved until its group has been killed."""
    try:
        return bool(os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT))
    except ChildProcessError:  # the user's program has reaped it
        return True


def _end(child: int) -> int:
    """Kill the fork and its children. Returns the fork's wait status."""
    with suppress(ProcessLookupError):
        os.kill(child, signal.SIGKILL)  # it may not have made its group yet
    processes.kill_group(child)
    with suppress(ChildProcessError):
        return os.waitpid(child, 0)[1]
    return signal.SIGKILL
