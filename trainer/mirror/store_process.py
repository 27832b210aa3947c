"""A child process, with no torch, that makes all of a mirror's requests.

So an upload does not take the GIL from training, loaders are forked from a rank without fsspec's threads and
connections, and a request that hangs can be ended.

The rank sends a function of a `MirrorFolder`. The child answers with any news, and then a result or an error.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar

from loader_workers import StokerError
from loader_workers.server.processes import die_with_parent
from loader_workers.store import throttling
from loader_workers.store.retries import describe
from trainer.mirror.errors import NoAnswer, Unreachable
from trainer.mirror.folder import MirrorFolder

TICK_SECONDS = 0.2
_KILL_SECONDS = 5.0
_PROGRAM = f"import sys; from {__name__} import serve; serve(sys.argv[1], *map(int, sys.argv[2:]))"
_Result = TypeVar("_Result")


class StoreProcess:
    """One thread at a time calls, and any may interrupt. The child dies with the thread that started it."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._child: subprocess.Popen[bytes] | None = None
        self._lock, self._closed = threading.Lock(), False

    def call(
        self,
        work: Callable[[MirrorFolder], _Result],
        silence_seconds: float,
        on_news: Callable[[dict[str, Any]], None],
    ) -> _Result:
        """Run `work` in the child. `on_news` is also called, with no news, at each tick of the wait."""
        child, silence = self._started(), 0.0
        with suppress(ConnectionError):  # the child has died, which `recv` reports
            self._pipe.send(work)
        while True:
            if not self._pipe.poll(TICK_SECONDS):
                on_news({})
                silence += TICK_SECONDS  # in ticks, so that time for which the run was suspended is left out
                if silence > silence_seconds or self._closed:
                    self._end()
                    raise NoAnswer(f"{self.url}: no answer for {silence_seconds:g} s")
                continue
            try:
                news, silence = self._pipe.recv(), 0.0
            except (EOFError, OSError):
                self._end()
                problem = f"the process that copies ended with status {child.returncode}"
                raise Unreachable(f"{self.url}: {problem}") from None
            if "error" in news:
                raise news["error"]
            if "result" in news:
                return news["result"]
            on_news(news)

    def interrupt(self) -> None:
        """End the call under way, and refuse any other."""
        with self._lock:
            self._closed = True
            if self._child:
                self._child.kill()

    def close(self) -> None:
        """No call may be under way."""
        self.interrupt()
        self._end()

    def _started(self) -> "subprocess.Popen[bytes]":
        if self._child and self._child.poll() is not None:
            self._end()
        with self._lock:
            if self._closed:
                raise Unreachable(f"{self.url}: the run has ended")
            if not self._child:
                self._pipe, its_end = Pipe()
                with its_end:
                    self._child = _start_child(self.url, its_end.fileno())
            return self._child

    def _end(self) -> None:
        with self._lock:
            child, self._child = self._child, None
        if child:
            child.kill()
            with suppress(subprocess.TimeoutExpired):  # it is stuck in the kernel, on a dead mount
                child.wait(_KILL_SECONDS)
            self._pipe.close()


def _start_child(url: str, descriptor: int) -> "subprocess.Popen[bytes]":
    paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _PROGRAM, url, str(os.getpid()), str(descriptor)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,  # a library's message may quote a key
        pass_fds=[descriptor],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))},
        start_new_session=True,
    )


def serve(url: str, parent: int, descriptor: int) -> None:
    """The child's program."""
    die_with_parent(parent)
    # A scheduler may signal every process of a run, whose last checkpoint is then still to be copied.
    for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
        signal.signal(number, signal.SIG_IGN)
    os.set_inheritable(descriptor, False)  # or a library's own child would hide this process's death
    pipe, lock, last_told, mirror = Connection(descriptor), threading.Lock(), 0.0, None

    def tell(**news: Any) -> None:
        nonlocal last_told
        with lock:
            if news or monotonic() - last_told > TICK_SECONDS:
                last_told = monotonic()
                pipe.send(news)

    throttling.heartbeat = tell
    with suppress(EOFError, OSError):
        while work := pipe.recv():
            try:
                mirror = mirror or MirrorFolder(url, tell)
                tell()
                tell(result=work(mirror))
            except StokerError as error:
                tell(error=error)
            except Exception as error:
                tell(error=Unreachable(f"{url}: {describe(error)}"))
    os._exit(0)
