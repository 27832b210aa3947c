"""This host's loader processes, as the process that owns them sees them."""

import os
import secrets
import socket
import sys

from loader_workers.server import counters
from loader_workers.server.reaper import Reaper
from loader_workers.server.supervisor import Supervisor
from loader_workers.stream import DataSpec


class LocalLoaders:
    """Starts `count` loaders, below a supervisor, below a reaper.

    The listening sockets are made here and inherited, so an address outlives any one loader.
    """

    def __init__(self, spec: DataSpec, count: int, hang_seconds: float) -> None:
        self.worker_counters = cells = counters.allocate(count)
        self._listeners = listeners = [_listen() for _ in range(count)]
        self.addresses = [address for address, _ in listeners]
        self._owner, group = os.getpid(), os.getpgrp()
        self._reaper = Reaper(lambda: Supervisor(spec, listeners, cells, hang_seconds, group).run(), cells)
        try:
            self._reaper.keep_running()
        except BaseException:
            self.close()
            raise

    def check(self) -> None:
        """Raises if the loaders cannot be kept running."""
        if os.getpid() == self._owner:
            self._reaper.keep_running()

    def close(self) -> None:
        if os.getpid() == self._owner:
            self._reaper.close()
            for _, listener in self._listeners:
                listener.close()


def _listen() -> tuple[str, socket.socket]:
    if sys.platform == "linux":  # an abstract socket leaves no file behind
        name = f"stoker-{secrets.token_hex(8)}"
        listener = socket.socket(socket.AF_UNIX)
        listener.bind("\0" + name)
        listener.listen()
        address = f"ipc://@{name}"
    else:
        listener = socket.create_server(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
    listener.setblocking(False)
    return address, listener
