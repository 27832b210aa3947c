"""This host's loader processes, as the process that owns them sees them."""

import os
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from functools import partial

from loader_workers.protocol.arena import Arena
from loader_workers.server import counters
from loader_workers.server.reaper import Reaper
from loader_workers.server.supervisor import Supervisor
from loader_workers.spec import DataSpec

EXIT_SECONDS = 5.0  # as torch gives its workers
Listener = tuple[str, socket.socket]


class LocalLoaders:
    """Starts a loader for each listener, below a supervisor, below a reaper.

    The listening sockets are inherited, so an address outlives any one loader.
    """

    def __init__(
        self,
        spec: DataSpec,
        listeners: Sequence[Listener],
        hang_seconds: float,
        count: int | None = None,
        arena: Arena | None = None,
    ) -> None:
        """With a `count`, only so many loaders start. Other ranks can read counters in an `arena`."""
        self.worker_counters = cells = counters.allocate(len(listeners), arena)
        self.resize(count or len(listeners))
        self._listeners = listeners
        self.addresses = [address for address, _ in listeners]
        self._owner, group = os.getpid(), os.getpgrp()
        self._reaper = Reaper(
            partial(Supervisor, spec, listeners, cells, hang_seconds, group),
            cells,
            opens_data=not spec.workers,
        )
        try:
            self._reaper.keep_running()
        except BaseException:
            self.close()
            raise

    def check(self) -> None:
        """Raises if the loaders cannot be kept running."""
        if os.getpid() == self._owner:
            self._reaper.keep_running()
            self._reaper.wake()

    def resize(self, count: int) -> None:
        for number, cells in enumerate(self.worker_counters):
            cells[counters.CLOSING] = counters.SURPLUS if number >= count else 0

    def stop_workers(self, wake: Callable[[], object] = lambda: None) -> None:
        """Let a `DataLoader`'s workers finish their batches and exit, leaving no file half written."""
        for cells in self.worker_counters:
            cells[counters.CLOSING] = 1
        wake()
        deadline = time.monotonic() + EXIT_SECONDS
        while time.monotonic() < deadline and any(map(_is_running, self.worker_counters)):
            time.sleep(0.0005)

    def close(self) -> None:
        if os.getpid() == self._owner:
            self._reaper.close()
            for _, listener in self._listeners:
                listener.close()


def _is_running(cells: memoryview) -> bool:
    if not cells[counters.PROCESS] or cells[counters.STATE] == counters.EXITED:
        return False
    try:
        os.kill(cells[counters.PROCESS], 0)
    except OSError:
        return False
    return True


def listen() -> Listener:
    """On an abstract socket, which leaves no file behind."""
    name = f"stoker-{secrets.token_hex(8)}"
    listener = socket.socket(socket.AF_UNIX)
    listener.bind("\0" + name)
    listener.listen()
    listener.setblocking(False)
    return f"ipc://@{name}", listener
