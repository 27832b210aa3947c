"""Real ranks, loader hosts and commands, forked from a server that has torch loaded.

Each is a process of its own with the environment that torchrun would give it, and starts in a
tenth of the time. Tests of torchrun itself use `torchrun`.
"""

import importlib
import json
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file

ROOT = Path(__file__).parent.parent
DEADLINE_SECONDS = 240

os.environ["OMP_NUM_THREADS"] = "1"
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["tests.fork_server"])
running = []
"""Everything that was started, for the fixture that ends it."""


@dataclass
class Result:
    code: int
    output: str
    """Standard output and standard error, of all ranks."""
    stdout: str = ""


def wait_until(condition, what="a condition"):
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(0.02)
    return result


def fork_from_here():
    """Later processes are copies of this one, and so need not import what it has imported."""
    global _forks
    _forks = multiprocessing.get_context("fork")


def _child(entry, words, environment, cwd, files):
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # and nohup this
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    for descriptor, path in enumerate(files):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND if descriptor else os.O_RDONLY), descriptor)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    module, function = entry.split(":")
    code = getattr(importlib.import_module(module), function)(words)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code or 0)


class Started:
    """Processes that run `module:function(words)`."""

    def __init__(self, entry, words, ranks=1, env=None, cwd=ROOT, stdin=b"", split=False, parents=False):
        """With `parents`, each process forks its rank, as it would under torchrun."""
        env = {**(env or {}), **({"TORCHELASTIC_RUN_ID": "test"} if parents else {})}
        self._folder = tempfile.TemporaryDirectory()
        files = [Path(self._folder.name, name) for name in ("in", "out", "err" if split else "out")]
        for file, content in zip(files, (stdin, b"", b""), strict=True):
            file.write_bytes(content.encode() if isinstance(content, str) else content)
        self._files = files
        environment = {**os.environ, **{key: str(value) for key, value in env.items()}}
        if ranks > 1:
            self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
            environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(self._store.port)}
            environment |= {
                "WORLD_SIZE": str(ranks),
                "LOCAL_WORLD_SIZE": str(ranks),
                "GLOO_SOCKET_IFNAME": "lo",
            }
            environment |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": "0"}
        self._processes = []
        running.append(self)
        for rank in range(ranks):
            place = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {}
            arguments = (entry, [str(word) for word in words], environment | place, str(cwd), files)
            self._processes.append(_forks.Process(target=_child, args=arguments))
            self._processes[-1].start()

    @property
    def pids(self):
        return [process.pid for process in self._processes]

    @property
    def codes(self):
        return [process.exitcode for process in self._processes]

    @property
    def output(self):
        return "".join(file.read_text(errors="replace") for file in dict.fromkeys(self._files[1:]))

    def wait_for(self, text):
        """Until the output holds this text, or matches this compiled pattern. Returns the match."""
        pattern = text if isinstance(text, re.Pattern) else re.compile(re.escape(text))

        def found():
            ended = None not in self.codes
            match = pattern.search(self.output)
            assert match or not ended, f"ended without {text!r}:\n{self.output}"
            return match

        return wait_until(found, lambda: f"{text!r} in:\n{self.output}")

    def kill(self, rank=0, number=signal.SIGKILL):
        os.kill(self.pids[rank], number)

    def finish(self, check=False):
        """Wait for every process to end by itself."""
        wait_until(lambda: None not in self.codes, lambda: f"the end of:\n{self.output}")
        result = Result(
            next(filter(None, self.codes), 0), self.output, self._files[1].read_text(errors="replace")
        )
        assert not (check and result.code), f"exit status {self.codes}:\n{result.output}"
        return result

    def end(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()


class Torchrun(Started):
    """The real launcher. `launcher` holds its own options, and `prefix` a command to run it under."""

    def __init__(
        self, *words, ranks, launcher=("--standalone",), prefix=(), env=None, cwd=ROOT, module="trainer.main"
    ):
        self._folder = tempfile.TemporaryDirectory()
        self._files = [None, Path(self._folder.name, "out")]
        command = [
            *prefix,
            sys.executable,
            "-m",
            "torch.distributed.run",
            f"--nproc_per_node={ranks}",
            *launcher,
        ]
        environment = {**os.environ, **{key: str(value) for key, value in (env or {}).items()}}
        with self._files[1].open("ab") as log:
            self._process = subprocess.Popen(
                [*map(str, [*command, "-m", module, *words])],
                stdout=log,
                stderr=log,
                env=environment,
                cwd=cwd,
            )
        running.append(self)

    @property
    def pids(self):
        return [self._process.pid]

    @property
    def codes(self):
        return [self._process.poll()]

    def end(self):
        with suppress(ProcessLookupError):
            self._process.kill()
        self._process.wait()
        self._folder.cleanup()


torchrun = Torchrun


def start(*words, **how):
    return Started("trainer.main:main", words, **how)


def train(*words, check=True, **how):
    return start(*words, **how).finish(check)


def stoker(*words, check=True, **how):
    return Started("launch.cli:main", words, split=True, **how).finish(check)


def loader_host(*words, bind="tcp://127.0.0.1:0", workers=1, **how):
    """A loader host that is serving, with its `address` and its metrics `url`."""
    host = Started("loader_workers.__main__:main", [*words, "--bind", bind, "--workers", workers], **how)
    host.address, host.url = host.wait_for(re.compile(r"serving \S+ on (\S+) .* metrics at (\S+)\n")).groups()
    return host


def weights(out, which="latest"):
    return load_file(Path(out, "checkpoints", which, "model.safetensors"))


def same_weights(first, second):
    """Whether two runs' folders, or two sets of weights, are equal bit for bit."""
    first, second = (one if isinstance(one, dict) else weights(one) for one in (first, second))
    as_bytes = lambda tensor: tensor.reshape(-1).view(torch.uint8)  # noqa: E731
    return first.keys() == second.keys() and all(
        torch.equal(as_bytes(first[k]), as_bytes(second[k])) for k in first
    )


def reports(out):
    return [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
