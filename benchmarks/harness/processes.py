"""Contenders take turns, so that a machine's slow minute falls on all of them alike.

A contender is a process tree that lives through the whole contest and is frozen while another is
measured. It gets each request, and gives each answer, as a line of JSON on a Unix socket.
"""

import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

import psutil

from benchmarks.harness.sampling import Sample
from benchmarks.harness.settings import ROOT

_DEADLINE_SECONDS = 270  # compiling included


class Contender:
    """The judge's end of a contender."""

    def __init__(self, command: Sequence[object], stack: ExitStack, freeze: bool) -> None:
        self._freeze = freeze
        self._command = [str(word) for word in command]
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
        self._log = folder / "log"
        self._listener = stack.enter_context(
            socket.create_server(str(folder / "judge"), family=socket.AF_UNIX)
        )
        self._listener.settimeout(0.1)
        self._process = subprocess.Popen(
            self._command,
            cwd=ROOT,
            env=os.environ | {"BENCHMARK_JUDGE": str(folder / "judge"), "OMP_NUM_THREADS": "1"},
            stdin=subprocess.DEVNULL,
            stdout=stack.enter_context(self._log.open("w")),
            stderr=subprocess.STDOUT,
        )
        self._stack = stack
        stack.callback(self._end)

    def await_ready(self) -> None:
        deadline = time.monotonic() + _DEADLINE_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(TimeoutError):
                connection = self._stack.enter_context(self._listener.accept()[0])
                connection.settimeout(_DEADLINE_SECONDS)
                self._lines = self._stack.enter_context(connection.makefile("rw"))
                self._rest()
                return
        raise self._failure("did not start")

    def ask(self, **request: Any) -> Sample:
        self.thaw()
        print(json.dumps(request), file=self._lines, flush=True)
        try:
            answer = json.loads(self._lines.readline())
        except (TimeoutError, json.JSONDecodeError):
            raise self._failure("did not answer") from None
        self._rest()
        return answer

    def thaw(self) -> None:
        self._each(psutil.Process.resume)

    def _rest(self) -> None:
        if self._freeze:
            self._each(psutil.Process.suspend)

    def _end(self) -> None:
        """The socket has closed, which a contender takes as the word to clean up and go."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._each(psutil.Process.kill)
        self._process.wait()

    def _each(self, action: Callable[[psutil.Process], None]) -> None:
        if self._process.poll() is None:
            root = psutil.Process(self._process.pid)
            for process in [root, *root.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    action(process)

    def _failure(self, what: str) -> SystemExit:
        return SystemExit(f"{' '.join(self._command)} {what}:\n{self._log.read_text()[-4000:]}")


@contextmanager
def contenders(commands: Mapping[str, Sequence[object]]) -> Iterator[dict[str, Contender]]:
    """Start the commands, and wait until each has connected to its `Judge`."""
    with ExitStack() as stack:
        started = {name: Contender(command, stack, freeze=True) for name, command in commands.items()}
        for contender in started.values():
            stack.callback(contender.thaw)  # all before any is waited for, so that they end together
        for contender in started.values():
            contender.await_ready()
        yield started


@contextmanager
def gpu_contenders(commands: Mapping[str, Sequence[object]]) -> Iterator[dict[str, Contender]]:
    """The same, one after the other, so that none disturbs another's choice of kernels.

    They are not frozen: their loaders soon rest anyway, and a batch frozen half built would count as slow.
    """
    with ExitStack() as stack:
        started = {}
        for name, command in commands.items():
            started[name] = Contender(command, stack, freeze=False)
            started[name].await_ready()
        yield started


class Judge:
    """A contender's end. Connecting says that the contender is ready."""

    def __init__(self) -> None:
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(os.environ["BENCHMARK_JUDGE"])
        self._lines: TextIO = connection.makefile("rw")

    def request(self) -> dict[str, Any]:
        line = self._lines.readline()
        if not line:
            raise SystemExit
        return json.loads(line)

    def answer(self, **sample: float) -> None:
        print(json.dumps(sample), file=self._lines, flush=True)
