"""The reaper: keeps a supervisor running, and ends every process below it when its owner closes it or dies.

It is forked from the user's thread and runs none of the user's code. So every supervisor that it forks starts
as a copy of that thread, with its thread-local objects and SQLite connections, as torch's workers do.

A `DataLoader` has no data to open, and starts its workers in every epoch. So to save a fork, its supervisor
runs within the reaper.
"""

import gc
import mmap
import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import torch

from loader_workers.errors import StokerError
from loader_workers.randomness.global_rng import seed_everything
from loader_workers.server import counters, processes
from loader_workers.server.files import reopen_files
from loader_workers.server.supervisor import TICK_SECONDS, Supervisor

_GRACE_SECONDS = 1.0  # between SIGTERM and SIGKILL
_CLOSE_SECONDS = 10.0
_STARTS = 5
_MESSAGE_BYTES = 1024


class Reaper:
    """The owner calls the public methods. The rest run in the reaper's process."""

    def __init__(
        self,
        make_supervisor: Callable[[], Supervisor],
        worker_counters: Sequence[memoryview],
        opens_data: bool,
    ) -> None:
        self._make_supervisor, self._worker_counters = make_supervisor, worker_counters
        self._opens_data = opens_data
        self._owner, self._process = os.getpid(), 0
        self._closing, self._failure = mmap.mmap(-1, 1), mmap.mmap(-1, _MESSAGE_BYTES)

    def keep_running(self) -> None:
        """Fork the reaper, unless it is alive. Raises if it has given up."""
        if self._closing[0] or self._alive():
            return
        if self._failure[0]:
            raise StokerError(self._failure[:].rstrip(b"\0").decode(errors="replace"))
        try:
            if not any(self._start(seconds) for seconds in range(1, _STARTS + 1)):
                raise StokerError("cannot start loaders: each process that was forked for them died at once")
        except OSError as error:
            raise StokerError(f"cannot start loaders: {error}") from None

    def close(self) -> None:
        """Returns when the loaders, and all that they started, have ended."""
        self._closing[0] = 1
        deadline = time.monotonic() + _CLOSE_SECONDS
        while self._alive() and time.monotonic() < deadline:
            self.wake()
            time.sleep(0.001)

    def wake(self) -> None:
        """Have the reaper look at its state now, even if a signal has stopped it."""
        if self._process:
            with suppress(ProcessLookupError):
                os.kill(self._process, signal.SIGCONT)

    def _alive(self) -> bool:
        try:
            if self._process and os.waitpid(self._process, os.WNOHANG)[0]:
                self._process = 0
        except ChildProcessError:  # the user's program has reaped it
            self._process = 0
        return bool(self._process)

    def _start(self, seconds: int) -> bool:
        """Wait until the reaper has let go of this process's files, which the user may then move or close."""
        reading, writing = os.pipe()
        with open(reading, "rb", buffering=0) as ready:
            try:
                self._process = processes.fork("stoker-reaper", lambda: self._run(writing, seconds))
            finally:
                os.close(writing)
            if ready.read(1):
                return True
        with suppress(ChildProcessError):
            os.waitpid(self._process, 0)
        self._process = 0
        return False

    def _run(self, ready: int, seconds: int) -> None:
        gc.freeze()  # objects inherited from the owner, such as CUDA tensors, must not be collected here
        # In a process group of its own, it outlives a SIGKILL that is sent to the owner's.
        os.setpgid(0, 0)
        processes.wake_when_parent_dies()
        processes.adopt_orphans()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        reopen_files()
        _reset_torch(seconds)
        os.write(ready, b"!")
        os.close(ready)
        try:
            if self._opens_data:
                self._keep_supervisor_running()
            else:
                self._supervise()
        except OSError as error:
            self._fail(f"cannot start loaders: {error}")

    def _supervise(self) -> None:
        supervisor = self._make_supervisor()
        try:
            while self._wanted():
                supervisor.check()
                _reap_orphans(supervisor.loaders)
                _wait_for_signal(TICK_SECONDS)
        finally:
            supervisor.kill_loaders()
            self._end_descendants(0)

    def _keep_supervisor_running(self) -> None:
        failed_starts = 0
        while self._wanted():
            for cells in self._worker_counters:
                cells[counters.PROCESS] = 0
            supervisor = processes.fork_worker("stoker-super", lambda: self._make_supervisor().run())
            status = self._wait_for(supervisor)
            self._end_descendants(supervisor if status is None else 0)
            failed_starts = 0 if self._worker_counters[0][counters.PROCESS] else failed_starts + 1
            if status is not None and failed_starts == counters.MAX_CRASHES:
                self._fail(f"opening the data keeps killing its process: {processes.cause_of_death(status)}")
                return

    def _wanted(self) -> bool:
        return not self._closing[0] and os.getppid() == self._owner

    def _wait_for(self, supervisor: int) -> int | None:
        """The supervisor's wait status, or None once the loaders are not wanted. Orphans are reaped too."""
        while self._wanted():
            ended, status = os.waitpid(-1, os.WNOHANG)
            if ended == supervisor:
                return status
            if not ended:
                _wait_for_signal(1.0)
        return None

    def _end_descendants(self, supervisor: int) -> None:
        """As each process dies, its children become this one's, so none is missed."""
        if supervisor:
            os.kill(supervisor, signal.SIGKILL)
        # The grace lets the resource tracker of `multiprocessing` delete its shared memory.
        deadline, asked, foreign = time.monotonic() + _GRACE_SECONDS, set[int](), set[int]()
        with suppress(ChildProcessError):
            while True:
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
                children, late = _children() - foreign, time.monotonic() > deadline
                if late and not children:
                    return
                for child in children if late else children - asked:
                    try:
                        os.kill(child, signal.SIGKILL if late else signal.SIGTERM)
                    except PermissionError:  # it runs as another user, as after `sudo`
                        foreign.add(child)
                asked |= children
                _wait_for_signal(0.02)

    def _fail(self, message: str) -> None:
        self._failure.write(message.encode(errors="replace")[:_MESSAGE_BYTES])


def _reset_torch(seconds: int) -> None:
    """Undo the settings of the user's thread that would change a batch, or put it on a GPU."""
    # Another thread may have held a random generator's lock at the fork. The alarm turns that deadlock into
    # a death, and the owner forks again.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.alarm(seconds)
    torch.set_num_threads(1)
    seed_everything(0)
    signal.alarm(0)
    torch.set_autocast_enabled("cpu", False)
    torch.set_default_device(None)


def _wait_for_signal(seconds: float) -> None:
    """Until a child ends or the owner wakes this process, in which signals stay blocked."""
    signal.sigtimedwait([signal.SIGCHLD, signal.SIGCONT], seconds)


def _reap_orphans(loaders: set[int]) -> None:
    """A loader's status is left for the supervisor to read."""
    with suppress(ChildProcessError):
        while (
            ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        ) and ended.si_pid not in loaders:
            os.waitpid(ended.si_pid, 0)


def _children() -> set[int]:
    me = os.getpid()
    with suppress(OSError):  # not every kernel has this file
        return set(map(int, Path(f"/proc/{me}/task/{me}/children").read_bytes().split()))
    found = set()
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            if int((path / "stat").read_bytes().rpartition(b")")[2].split()[1]) == me:
                found.add(int(path.name))
    return found
