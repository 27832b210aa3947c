"""A `DataLoader`'s workers under the start methods `spawn` and `forkserver`.

One such process starts the loaders in the user's place, and each of them unpickles the data set.
"""

import multiprocessing
import os
import pickle
import signal
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

from loader_workers.errors import WorkerError
from loader_workers.server.counters import MAX_CRASHES
from loader_workers.server.local import EXIT_SECONDS, Listener, LocalLoaders
from loader_workers.spec import DataSpec, WorkerSetup

_CHECK_SECONDS = 0.5


class SpawnedLoaders:
    """It has the methods of `LocalLoaders`."""

    def __init__(self, setup: WorkerSetup, listeners: Sequence[Listener], hang_seconds: float) -> None:
        self.addresses = [address for address, _ in listeners]
        self._listeners, self._restarts = listeners, 0
        self._setup, self._hang_seconds = replace(setup, parts=_PickledParts(setup.parts)), hang_seconds
        self._start()

    def check(self) -> None:
        code = self._process.exitcode
        if code is None:
            return
        if code >= 0 or self._restarts == MAX_CRASHES:
            raise WorkerError(
                f"the process that starts the DataLoader's workers exited unexpectedly, with status {code}"
            )
        self._restarts += 1
        self._pipe.close()
        self._start()

    def stop_workers(self, wake: Callable[[], object] = lambda: None) -> None:
        """The workers are told through the process that started them, and notice without being woken."""
        with suppress(OSError):
            self._pipe.send_bytes(b"")
        self._process.join(2 * EXIT_SECONDS)

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()
        for _, listener in self._listeners:
            listener.close()

    def _start(self) -> None:
        context: Any = multiprocessing.get_context(self._setup.start_method)
        theirs, self._pipe = context.Pipe(duplex=False)
        with theirs:
            arguments = theirs, self._setup, self._listeners, self._hang_seconds
            self._process = context.Process(target=_own, args=arguments, daemon=True)
            self._process.start()


class _PickledParts:
    """Pickles the data set as the process is spawned, the only time when its locks can be pickled.

    Each worker unpickles its own copy.
    """

    def __init__(self, parts: Callable[[], Any]) -> None:
        self._parts = parts

    def __call__(self) -> Any:
        return self._parts()

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (pickle.loads, bytes(ForkingPickler.dumps(self._parts())))


def _own(pipe: Connection, setup: WorkerSetup, listeners: Sequence[Listener], hang_seconds: float) -> None:
    parent = os.getppid()  # under forkserver, only the pipe's closing shows that the user's process ended
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the user's process to handle
    with closing(LocalLoaders(DataSpec({}, workers=setup), listeners, hang_seconds)) as local:
        while os.getppid() == parent and not pipe.poll(_CHECK_SECONDS):
            local.check()
        local.stop_workers()
