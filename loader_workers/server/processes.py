"""Forking the processes that run a data set's code, and what they do on signals."""

import ctypes
import io
import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from types import FrameType
from typing import NoReturn

from loader_workers.compat.cpython import run_as_multiprocessing_child

_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
_STOP_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP

stop_signals: list[int] = []
"""The signals that this process has survived."""
_forking = threading.local()


def die_with_parent(parent: int) -> None:
    """Have Linux kill this process when the thread that started it ends, however it ends."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def wake_when_parent_dies() -> None:
    """Have Linux send SIGCONT instead, so that this process can clean up even if it was stopped."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)


def adopt_orphans() -> None:
    """Have Linux make this process the parent of any descendant whose own parent dies."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def set_name(name: str) -> None:
    """The name that `ps` and `pkill` know this process by."""
    _prctl(_PR_SET_NAME, name.encode())


def fork(name: str, work: Callable[[], object]) -> int:
    """Run `work` in a copy of this thread, which `ps` shows under `name`. Returns its id.

    The child starts with every signal blocked, so that no handler of its parent's runs in it.
    """
    flush_output()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    child = -1
    try:
        with warnings.catch_warnings():
            # The child uses none of its parent's threads, and no lock of theirs that Python does not reset.
            warnings.simplefilter("ignore", DeprecationWarning)
            child = os.fork()
    finally:
        if child:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if not child:
        set_name(name)
        signal.set_wakeup_fd(-1)
        _run_and_exit(work)
    return child


def fork_worker(name: str, work: Callable[[], object]) -> int:
    """Like `fork`, for a process that runs the user's code. It dies with this thread."""
    parent = os.getpid()

    def start() -> None:
        die_with_parent(parent)
        _survive_stop_signals()
        if isinstance(sys.stdout, io.TextIOWrapper):  # it ends by SIGKILL, which flushes nothing
            with suppress(OSError, ValueError):
                sys.stdout.reconfigure(line_buffering=True)
        stdin, sys.stdin = sys.stdin, None  # or `multiprocessing` would close it

        def run() -> None:
            sys.stdin = stdin
            _run_and_exit(work)

        run_as_multiprocessing_child(name, run)

    return fork(name, start)


def kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def cause_of_death(status: int) -> str:
    code = os.waitstatus_to_exitcode(status)
    if code >= 0:
        return f"it exited with status {code}"
    return f"it died of {signal.Signals(-code).name if -code in list(signal.Signals) else f'signal {-code}'}"


def _run_and_exit(work: Callable[[], object]) -> NoReturn:
    status = 1
    try:
        work()
    except SystemExit as request:
        status = request.code if isinstance(request.code, int) else int(request.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        flush_output()
        os._exit(status)


def _survive_stop_signals() -> None:
    """A scheduler may signal every process of a run, and a rank needs its loaders to finish its step.

    The signals are caught and not ignored, since the data set's own child processes would ignore them too.
    """
    for number in _STOP_SIGNALS:
        if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN:  # as under `nohup`
            signal.signal(number, _note_signal)
            signal.siginterrupt(number, False)
    for number in signal.SIGTTIN, signal.SIGTTOU:  # a terminal sees it as a background job, and would stop it
        signal.signal(number, signal.SIG_IGN)
    _restore_signals_in_forks()
    _set_mask(())


def _note_signal(number: int, frame: FrameType | None) -> None:
    stop_signals.append(number)


@cache
def _restore_signals_in_forks() -> None:
    """`exec` resets handlers, but `fork` does not. Signals are blocked meanwhile, or one could be lost."""

    def block() -> None:
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)

    def restore() -> None:
        for number in _STOP_SIGNALS:
            if signal.getsignal(number) is _note_signal:
                signal.signal(
                    number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
                )
        _set_mask(_forking.mask)

    os.register_at_fork(
        before=block, after_in_parent=lambda: _set_mask(_forking.mask), after_in_child=restore
    )


def _set_mask(numbers: Iterable[int]) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, numbers)


def _prctl(option: int, value: int | bytes) -> None:
    ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def flush_output() -> None:
    for stream in sys.stdout, sys.stderr:
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()
