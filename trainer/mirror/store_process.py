"""A child process that does all the talking to a store.

So an upload does not take the GIL from training, loaders are forked from a rank without fsspec's threads and
connections, and a request that hangs can be ended.
"""

import json
import os
import select
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from loader_workers import StokerError
from trainer.mirror.errors import Refused, Unreachable
from trainer.storage.manifest import Damaged

TICK_SECONDS = 0.2
_KILL_SECONDS = 5.0
_PROGRAM = "import sys; from trainer.mirror.worker import main; main(sys.argv[1], int(sys.argv[2]))"
_ERRORS = {error.__name__: error for error in (Refused, Unreachable, Damaged)}


class NoAnswer(Unreachable):
    """The process was ended, because the store had been silent for too long."""


class StoreProcess:
    """One thread at a time makes calls, and any may close it. The child dies with the one that started it."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._child: subprocess.Popen[bytes] | None = None
        self._lock, self._closed = threading.Lock(), False

    def call(
        self, name: str, silence_seconds: float, on_news: Callable[[dict[str, Any]], None], **arguments: Any
    ) -> Any:
        """Run a method of `Worker`. `on_news` is also called, with nothing, at each tick of the wait."""
        child, silence, unread = self._started(), 0.0, b""
        assert child.stdin and child.stdout
        with suppress(BrokenPipeError):
            child.stdin.write(json.dumps([name, arguments]).encode() + b"\n")
            child.stdin.flush()
        answers = select.poll()
        answers.register(child.stdout, select.POLLIN)
        while True:
            if not answers.poll(TICK_SECONDS * 1000):
                on_news({})
                silence += TICK_SECONDS  # in ticks, so that time for which the run was suspended is left out
                if silence > silence_seconds or self._closed:
                    self._end()
                    raise NoAnswer(f"{self.url}: no answer for {silence_seconds:g} s")
                continue
            if not (received := os.read(child.stdout.fileno(), 1 << 20)):
                self._end()
                raise Unreachable(f"{self.url}: the process that copies ended with status {child.returncode}")
            silence, (*lines, unread) = 0.0, (unread + received).split(b"\n")
            for news in map(json.loads, lines):
                if "error" in news:
                    raise _ERRORS.get(news["kind"], StokerError)(news["error"])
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
        """Only when no call is under way."""
        self.interrupt()
        self._end()

    def _started(self) -> "subprocess.Popen[bytes]":
        if self._child and self._child.poll() is not None:
            self._end()
        with self._lock:
            if self._closed:
                raise Unreachable(f"{self.url}: the run has ended")
            paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
            self._child = self._child or subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, self.url, str(os.getpid())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # a library's message may quote a key
                env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))},
                start_new_session=True,
            )
            return self._child

    def _end(self) -> None:
        with self._lock:
            child, self._child = self._child, None
        if child:
            child.kill()
            with suppress(subprocess.TimeoutExpired):  # it is stuck in the kernel, on a dead mount
                child.wait(_KILL_SECONDS)
            for pipe in filter(None, (child.stdin, child.stdout)):
                with suppress(BrokenPipeError):
                    pipe.close()
