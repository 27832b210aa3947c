"""Forking child processes that cannot outlive their parent."""

import ctypes
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress

_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15


def cores() -> int:
    """The cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def die_with_parent(parent: int) -> None:
    """Have Linux kill this process when the thread that started it ends, however it ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def fork(name: str, work: Callable[[], object]) -> int:
    """Run `work` in a copy of this process, which `ps` shows under `name`. Returns its id."""
    parent = os.getpid()
    _flush()
    with warnings.catch_warnings():
        # The child uses none of its parent's threads, and no lock of theirs that Python does not reset.
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if child:
        return child
    try:
        die_with_parent(parent)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_NAME, name.encode())
        # Signals reach the whole process group, and a rank needs its loaders to finish its step.
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        work()
    except BaseException:
        traceback.print_exc()
    finally:
        _flush()
        os._exit(1)


def cause_of_death(status: int) -> str:
    code = os.waitstatus_to_exitcode(status)
    return f"it exited with status {code}" if code >= 0 else f"it died of {signal.Signals(-code).name}"


def reopen_files() -> None:
    """Give this process its own position in each file that its parent had open for reading.

    Otherwise loaders that `seek` and `read` one inherited file would read each other's examples.
    """
    if sys.platform != "linux":
        return
    for name in os.listdir("/proc/self/fd"):
        path, descriptor = f"/proc/self/fd/{name}", int(name)
        with suppress(OSError):
            if os.path.isfile(path) and not os.lstat(path).st_mode & 0o200:
                with open(path, "rb", buffering=0) as own:
                    own.seek(os.lseek(descriptor, 0, os.SEEK_CUR))
                    os.dup2(own.fileno(), descriptor, inheritable=False)


def _flush() -> None:
    for stream in sys.stdout, sys.stderr:
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()
