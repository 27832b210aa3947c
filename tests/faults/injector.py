"""Injects faults into one run: starts its processes, and holds them at the points of `tests.jobs.fragile`."""

import contextlib
import json
import os
import pkgutil
import re
import signal
import socket
import urllib.request
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests import harness, network
from tests.harness import wait_until

JOB = "tests.jobs.fragile:job"


class FaultInjector:
    """Every process works in `folder`, which is how those that outlive their parents are found."""

    def __init__(self, folder):
        self.folder, self.out, self._points = folder.resolve(), folder / "run", folder / "points"
        self._points.mkdir(parents=True)
        self._started, self._reserved = [], contextlib.ExitStack()

    def start(self, *words, job=JOB, **how):
        return self.start_entry("trainer.main:main", [job, "--out", self.out, *words], **how)

    def train(self, *words, check=True, **how):
        return self.start(*words, **how).finish(check)

    def torchrun(self, *words, ranks, launcher=("--standalone",), module="trainer.main", **how):
        """torchrun's own `main`. Its ranks are new interpreters, and so take seconds to start."""
        words = [f"--nproc_per_node={ranks}", *launcher, "-m", module, JOB, "--out", self.out, *words]
        return self.start_entry("torch.distributed.run:main", words, **how)

    def start_host(self, *words, job=JOB, bind="tcp://127.0.0.1:0", workers=1, **how):
        words = [job, "--bind", bind, "--workers", workers, "--metrics.port", 0, *words]
        return self.start_entry("loader_workers.__main__:main", words, **how)

    def host(self, *words, **how):
        """A loader host that is serving, with its `address` and its metrics `url`."""
        host = self.start_host(*words, **how)
        host.address, host.url = host.wait_for(re.compile(r" on (\S+) .* metrics at (\S+)\n")).groups()
        return host

    def address(self):
        """One that no other program is given, though nothing listens there until a host does."""
        holder = self._reserved.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return f"tcp://127.0.0.1:{holder.getsockname()[1]}"

    def arm(self, *points):
        for point in points:
            (self._points / f"{point}.armed").touch()

    def is_armed(self, point):
        return (self._points / f"{point}.armed").exists()

    def holder(self, point):
        """The process that is held at a point, if one is."""
        return next((int(one.suffix[1:]) for one in self._points.glob(f"{point}.[0-9]*")), None)

    def held(self, point):
        """Wait for a process to be held at an armed point."""

        def found():
            assert any(None in one.codes for one in self._started), f"ended before {point}:\n{self.output}"
            return self.holder(point)

        return wait_until(found, lambda: f"{point} in:\n{self.output}")

    def release(self, point):
        for one in self._points.glob(f"{point}.*"):
            one.unlink(missing_ok=True)

    def kill_at(self, point):
        """Kill the process that is held at an armed point."""
        kill(self.held(point))
        self.release(point)

    def catch_loader(self, point):
        """Let a run go on from `point` until a loader is in the middle of a batch, and return that loader."""
        self.held(point)
        self.arm("read-train")
        self.release(point)
        return self.held("read-train")

    @property
    def output(self):
        return "\n".join(one.output for one in self._started)

    def processes(self, name=None, session=None):
        """The living ones; or those that `ps` shows under `name`, or that the process `session` leads."""
        found = []
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                here = os.readlink(f"/proc/{pid}/cwd") == str(self.folder)
                if here and name in (None, psutil.Process(pid).name()) and session in (None, os.getsid(pid)):
                    found.append(pid)
        return found

    def await_empty(self):
        wait_until(lambda: not self.processes(), lambda: f"the end of {self.processes()}:\n{self.output}")

    def close(self):
        while pids := self.processes():
            for pid in pids:
                kill(pid)
        self._reserved.close()

    def start_entry(self, entry, words, env=None, on=None, **how):
        """`on` is a host of a `tests.network.Network`."""
        env = {"FAULT_POINTS": self._points, "PYTHONPATH": harness.ROOT, **(env or {})}
        if on:
            entry, words = "tests.faults.injector:run_on", [on.pid, entry, *words]
        self._started.append(harness.Started(entry, words, env=env, cwd=self.folder, **how))
        return self._started[-1]


def run_on(words):
    network.enter(int(words[0]))
    return pkgutil.resolve_name(words[1])(words[2:])


def kill(pid, number=signal.SIGKILL):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def rank_urls(run):
    return run.wait_for(re.compile(r"metrics at (.+)\n"))[1].split()


def total(text, name):
    """A metric's sum over its labels."""
    samples = [one for family in text_string_to_metric_families(text) for one in family.samples]
    values = [one.value for one in samples if one.name == name]
    assert values, f"no {name} in:\n{text}"
    return sum(values)


def metric(url, name):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as answer:
        return total(answer.read().decode(), name)


def status_of(out):
    return json.loads(Path(out, "status.json").read_text())


def saved_step(out):
    return int(Path(out, "checkpoints", "latest").resolve().name.removeprefix("step-"))
