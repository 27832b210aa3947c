"""This host's loader processes, as the process that owns them sees them."""

import os
import secrets
import signal
import socket
import sys
import threading
from contextlib import suppress

from loader_workers.errors import StokerError
from loader_workers.server import counters, processes
from loader_workers.server.supervisor import Supervisor
from loader_workers.stream import DataSpec


class LocalLoaders:
    """Starts a supervisor with `count` loaders, and starts it again if it dies.

    The listening sockets are made here and inherited, so an address outlives any one loader.
    """

    def __init__(self, spec: DataSpec, count: int, hang_seconds: float) -> None:
        self.worker_counters = counters.allocate(count)
        self._listeners = [_listen() for _ in range(count)]
        self.addresses = [address for address, _ in self._listeners]
        self._spec, self._hang_seconds = spec, hang_seconds
        self._owner = os.getpid()
        self._supervisor = 0
        self._closing = False
        self._failure = ""
        self._started = threading.Event()
        # A child dies with the thread that forked it, so that thread lives as long as the loaders.
        self._monitor = threading.Thread(
            target=self._keep_supervisor_running, name="stoker-monitor", daemon=True
        )
        self._monitor.start()
        self._started.wait()

    def check(self) -> None:
        if self._failure:
            raise StokerError(self._failure)

    def close(self) -> None:
        if self._closing or os.getpid() != self._owner:
            return
        self._closing = True
        for number in signal.SIGUSR1, signal.SIGKILL:
            if self._monitor.is_alive() and self._monitor is not threading.current_thread():
                with suppress(ProcessLookupError):
                    os.kill(self._supervisor, number)
                self._monitor.join(2)
        for _, listener in self._listeners:
            listener.close()

    def _keep_supervisor_running(self) -> None:
        failed_starts = 0
        try:
            while not self._closing:
                self.worker_counters[0][counters.PROCESS] = 0
                self._supervisor = processes.fork("stoker-super", self._supervise)
                self._started.set()
                _, status = os.waitpid(self._supervisor, 0)
                if os.waitstatus_to_exitcode(status) == -signal.SIGALRM:  # deadlocked on an inherited lock
                    continue
                failed_starts = 0 if self.worker_counters[0][counters.PROCESS] else failed_starts + 1
                if failed_starts == counters.MAX_CRASHES:
                    self._failure = (
                        f"opening the data keeps killing its process: {processes.cause_of_death(status)}"
                    )
                    return
        except OSError as error:
            self._failure = f"cannot start loaders: {error}"
        finally:
            self._started.set()

    def _supervise(self) -> None:
        Supervisor(self._spec, self._listeners, self.worker_counters, self._hang_seconds).run()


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
