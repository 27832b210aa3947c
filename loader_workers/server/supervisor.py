"""The supervisor: opens the data once, forks the loaders from it, and replaces dead and frozen ones."""

import gc
import os
import signal
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import torch
import zmq

from loader_workers.errors import explain
from loader_workers.protocol import messages
from loader_workers.server import counters, files, processes
from loader_workers.server.builder import Builder
from loader_workers.server.loader import JobLoader
from loader_workers.server.stream_worker import StreamWorker
from loader_workers.server.worker import Worker
from loader_workers.spec import DataSpec, WorkerSetup
from loader_workers.store import throttling

TICK_SECONDS = 0.1
_STOPPED_SECONDS = 3.0
_UNUSED_SECONDS = 2.0  # until a surplus loader is ended


@dataclass
class _Child:
    process: int
    progress: int = -1
    stuck_seconds: float = 0.0
    unused_seconds: float = 0.0
    stopped: bool = False
    killed_for: str = ""


class Supervisor:
    def __init__(
        self,
        spec: DataSpec,
        listeners: Sequence[tuple[str, socket.socket]],
        worker_counters: Sequence[memoryview],
        hang_seconds: float,
        owners_group: int,
    ) -> None:
        self._listeners, self._worker_counters, self._hang_seconds = listeners, worker_counters, hang_seconds
        self._crashes: dict[int, counters.Crashes] = {}
        self._children: dict[int, _Child] = {}
        self._reaper, self._checked = os.getppid(), time.monotonic()
        # While the data is opened, the first loader's counters tell of a store's rate limit.
        throttling.heartbeat = partial(counters.note_throttled, worker_counters[0])
        self._source = spec.workers or _open(spec, owners_group)
        self._replaces_soon = bool(spec.workers and not spec.workers.iterable)
        gc.freeze()  # the garbage collector would write to, and so copy, pages that the loaders share

    def run(self) -> None:
        """As a process below the reaper, until that kills it or dies."""
        processes.wake_when_parent_dies()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        try:
            while os.getppid() == self._reaper:
                self.check()
                time.sleep(TICK_SECONDS)
        finally:
            self.kill_loaders()
        if os.getpgrp() == self._reaper:
            processes.kill_group(self._reaper)  # this process, and what it started as it opened the data

    @property
    def loaders(self) -> set[int]:
        """The loaders' process ids."""
        return {child.process for child in self._children.values()}

    def check(self) -> None:
        """Start the loaders that are missing, and kill those that are stuck. Call it once a tick or more."""
        before, self._checked = self._checked, time.monotonic()
        seconds = min(self._checked - before, 2 * TICK_SECONDS)  # a longer gap means a suspended run
        for worker, cells in enumerate(self._worker_counters):
            if worker in self._children and not self._alive(self._children[worker], cells, seconds):
                # The loader's own children may hang, or hold its sockets open and so hide its death.
                processes.kill_group(self._children.pop(worker).process)
                cells[counters.RESTARTS] += 1
            if worker not in self._children and not cells[counters.CLOSING]:
                self._children[worker] = self._start(worker)

    def kill_loaders(self) -> None:
        for process in self.loaders:
            os.kill(process, signal.SIGKILL)  # it may not have made its group yet
            processes.kill_group(process)

    def _start(self, worker: int) -> _Child:
        cells = self._worker_counters[worker]
        cells[counters.STATE] = counters.IDLE
        cells[counters.PROCESS] = process = processes.fork_worker(
            "stoker-loader", lambda: self._serve(worker)
        )
        return _Child(process)

    def _serve(self, worker: int) -> None:
        # A signal to the run's process group must not end the data set's children in the middle of a batch.
        os.setpgid(0, 0)
        files.close_stdin()
        files.reopen_files()
        torch.set_num_threads(1)  # opening the data may have raised it
        address, listener = self._listeners[worker]
        self._router = router = zmq.Context().socket(zmq.ROUTER)  # kept open until the process exits
        router.setsockopt(zmq.MAXMSGSIZE, messages.MAX_HEADER_BYTES)
        router.setsockopt(zmq.SNDHWM, 4 * messages.MAX_PERMITS)
        router.setsockopt(zmq.USE_FD, listener.fileno())
        router.setsockopt(zmq.IPC_FILTER_UID, os.getuid())  # an abstract socket has no permissions of its own
        router.bind(address)
        cells = self._worker_counters[worker]
        throttling.heartbeat = partial(counters.note_throttled, cells)
        if isinstance(self._source, WorkerSetup):
            kind = StreamWorker if self._source.iterable else Worker
            kind(router, self._source, worker, cells, self._crashes).serve()
        else:
            JobLoader(router, self._source, cells, self._crashes).serve()

    def _alive(self, child: _Child, cells: memoryview, seconds: float) -> bool:
        changed, status = os.waitpid(child.process, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
        if changed and (os.WIFSTOPPED(status) or os.WIFCONTINUED(status)):
            child.stopped = os.WIFSTOPPED(status)
        elif changed:
            if cells[counters.STATE] in (counters.BUILDING, counters.SCANNING) and not child.stopped:
                # Loaders forked from now on inherit this, and give up on a permit that keeps killing them.
                for seed in [seed for seed, crashes in self._crashes.items() if crashes.expired]:
                    del self._crashes[seed]
                before = self._crashes.get(cells[counters.SEED], counters.Crashes())
                example = max(before.example, cells[counters.EXAMPLE])  # older loaders did not look for it
                cause = child.killed_for or processes.cause_of_death(status)
                self._crashes[cells[counters.SEED]] = counters.Crashes(
                    before.count + 1, cause, example, time.monotonic(), before.hangs + bool(child.killed_for)
                )
            return False
        stuck = child.stopped or (
            cells[counters.STATE] == counters.BUILDING and cells[counters.PROGRESS] == child.progress
        )
        unused = cells[counters.CLOSING] == counters.SURPLUS and cells[counters.PROGRESS] == child.progress
        child.progress = cells[counters.PROGRESS]
        child.unused_seconds = child.unused_seconds + seconds if unused else 0.0
        if child.unused_seconds > _UNUSED_SECONDS and cells[counters.STATE] == counters.IDLE:
            os.kill(child.process, signal.SIGKILL)
        child.stuck_seconds = child.stuck_seconds + seconds if stuck else 0.0
        if stuck and child.stuck_seconds > (limit := self._limit(child, cells)):
            child.killed_for = f"it gave no answer in {limit:.0f} s (see --loaders.hang_seconds)"
            os.kill(child.process, signal.SIGKILL)
        return True

    def _limit(self, child: _Child, cells: memoryview) -> float:
        """The limit doubles with each kill and follows the slowest batch so far, so slow batches finish."""
        if child.stopped:  # no other worker of a `DataLoader` can take its batches meanwhile
            return min(self._hang_seconds, _STOPPED_SECONDS) if self._replaces_soon else self._hang_seconds
        longest = max(other[counters.LONGEST_NS] for other in self._worker_counters) / 1e9
        return (
            max(self._hang_seconds, 4 * longest)
            * 2 ** self._crashes.get(cells[counters.SEED], counters.Crashes()).count
        )


def _open(spec: DataSpec, owners_group: int) -> Builder | str:
    """The builder, or a message if the data cannot be opened."""
    files.reopen_files()
    try:
        with _able_to_prompt(owners_group):
            return Builder(spec)
    except Exception as error:
        return explain(error)


@contextmanager
def _able_to_prompt(owners_group: int) -> Iterator[None]:
    """Join the owner's process group if it has the terminal, since opening data may ask for a password."""
    own = os.getpgrp()
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        if os.tcgetpgrp(terminal.fileno()) == owners_group:
            os.setpgid(0, owners_group)
    try:
        yield
    finally:
        with suppress(OSError):
            os.setpgid(0, own)
