"""One run and its loader hosts, with the means to pause, stop and restart them around a fault."""

import random
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import psutil

from benchmarks.faults.sandbox import Network
from loader_workers.protocol.addresses import split_address
from tests import harness
from tests.faults.injector import FaultInjector, saved_step
from tests.harness import Started

STEPS_PER_FAULT = 6
SAVE_EVERY, VALID_EVERY = 5, 50
DEADLINES = "--loaders.reissue_seconds", 0.5, "--loaders.hang_seconds", 2


class Missed(Exception):
    """What a fault was aimed at did not come about. The fault does not count."""


class Setup(NamedTuple):
    job: str
    job_flags: tuple[object, ...]
    """For loader hosts too."""
    flags: tuple[object, ...]
    ranks: int
    hosts: int
    """How many addresses the run is given."""
    host_seconds: float
    """How long an example sleeps on a healthy loader host."""
    host_point: str
    """Where a loader host is when a fault hits it: `building` or `sending` a batch."""
    patience_seconds: float
    """How long to wait for a host to get there."""


@dataclass(eq=False)
class Host:
    name: str
    address: str
    process: Started | None = None

    @property
    def ip(self) -> str:
        return split_address(self.address)[0]

    @property
    def port(self) -> int:
        return split_address(self.address)[1]

    @property
    def pid(self) -> int:
        return self.process.pids[0]


def pause_point(step: int) -> str:
    """The name of the place where `tests.jobs.fragile` can pause rank 0 in this step."""
    return f"step-{step}-rank-0"


class Injector(FaultInjector):
    def release(self, point: str) -> None:
        super().release(point)
        super().release(point)  # a process may have signed the point during the first call

    def forget(self, ended: Started) -> None:
        """Or hundreds of them would each keep descriptors, and a store with its threads."""
        self._started.remove(ended)
        harness.running.remove(ended)
        ended.end()

    def last_output(self, lines: int) -> str:
        return "\n\n".join("\n".join(one.output.splitlines()[-lines:]) for one in self._started)

    def set_example_seconds(self, name: str, seconds: float) -> None:
        (draft := self._points / "seconds").write_text(str(seconds))
        draft.replace(self._points / f"seconds-{name}")


class DisturbedRun:
    """A fault starts with rank 0 paused at `step`, and releases it. It is paused again at `target`."""

    def __init__(self, injector: Injector, setup: Setup, network: Network | None, rng: random.Random) -> None:
        self.injector, self.setup, self.network, self.rng = injector, setup, network, rng
        self.step, self.ranks, self.fault_time = 1, setup.ranks, 0.0
        self.after_recovery = ExitStack()
        self.hosts = []
        for number in range(setup.hosts):
            address = injector.address()
            address = address.replace("127.0.0.1", f"127.0.0.{2 + number}") if network else address
            self.hosts.append(Host(f"host{number}", address))
        for host in self.hosts[:2]:
            self.start_host(host)
        injector.arm(pause_point(self.step))
        self.start()
        injector.held(pause_point(self.step))

    @property
    def target(self) -> int:
        return self.step + STEPS_PER_FAULT

    @property
    def live_hosts(self) -> list[Host]:
        return [host for host in self.hosts if host.process]

    def inject(self, fault: Callable[["DisturbedRun"], object]) -> float | None:
        """Returns the seconds from the fault until the run is `STEPS_PER_FAULT` steps further, or None."""
        self.injector.arm(pause_point(self.target))
        try:
            with self.after_recovery:
                try:
                    fault(self)
                finally:
                    self.injector.release(pause_point(self.step))
                self.wait(lambda: self.injector.holder(pause_point(self.target)))
                seconds = time.perf_counter() - self.fault_time
        except Missed:
            seconds = None
            self.wait(lambda: self.injector.holder(pause_point(self.target)))
        self.step = self.target
        return seconds

    def finish(self) -> int:
        """Stop everything in good order, and return the step that was saved."""
        self.stop()
        for host in self.live_hosts:
            host.process.kill(0, signal.SIGTERM)
            host.process.finish(check=True)
        self.injector.await_empty()
        return saved_step(self.injector.out)

    def wait(self, condition: Callable[[], Any]) -> Any:
        """As `wait_until`, but it looks more often, and fails at once if a rank or a host has failed."""
        deadline = time.monotonic() + harness.DEADLINE_SECONDS
        while not (result := condition()):
            assert not any(self.trainer.codes), f"the run ended with {self.trainer.codes}"
            assert not any(any(host.process.codes) for host in self.live_hosts), "a loader host ended"
            assert time.monotonic() < deadline, "the run is stuck"
            time.sleep(0.01)
        return result

    def release(self) -> None:
        """Release rank 0 and wait a random time, so that the fault can land anywhere in a step."""
        self.injector.release(pause_point(self.step))
        time.sleep(self.rng.uniform(0, 0.02))
        self.fault_time = time.perf_counter()

    def advance(self) -> None:
        """Wait until rank 0 is paused at `target`, and make that the `step` of a fault's second part."""
        self.wait(lambda: self.injector.holder(pause_point(self.target)))
        self.step = self.target
        self.injector.arm(pause_point(self.target))

    def run_until(self, condition: Callable[[], Any], seconds: float) -> Any:
        """Release rank 0, and move `step` and `target` along with it. Returns None after `seconds`."""
        injector, deadline, result = self.injector, time.monotonic() + seconds, None
        while not result and time.monotonic() < deadline:
            injector.release(pause_point(self.target))
            self.step += 1
            injector.arm(pause_point(self.step), pause_point(self.target))
            injector.release(pause_point(self.step - 1))
            self.wait(lambda: injector.holder(pause_point(self.step)) or condition())
            result = condition()
        injector.release(pause_point(self.step))
        self.fault_time = time.perf_counter()
        return result or None

    def catch(self, point: str, seconds: float) -> int:
        """Run until a process is paused at a point, and return its pid."""
        self.injector.release(point)
        self.injector.arm(point)
        self.after_recovery.callback(self.injector.release, point)
        if pid := self.run_until(lambda: self.injector.holder(point), seconds):
            return pid
        raise Missed

    def start(self) -> None:
        hosts = ("--loaders.connect", ",".join(host.address for host in self.hosts)) if self.hosts else ()
        flags = *self.setup.job_flags, *self.setup.flags, *DEADLINES, *hosts
        self.trainer = self.injector.start(*flags, job=self.setup.job, ranks=self.ranks, parents=True)
        self.flipped: set[int] = set()

    def rank_process(self, rank: int) -> psutil.Process:
        """The rank that is now below this rank's parent."""

        def found() -> psutil.Process | None:
            with suppress(psutil.NoSuchProcess):
                return next(iter(psutil.Process(self.trainer.pids[rank]).children()), None)
            return None

        return self.wait(found)

    @contextmanager
    def recovering(self) -> Iterator[None]:
        """Around a fault after which the ranks start again. Only the new ranks can reach `target`."""
        old = self.rank_process(0)
        self.injector.arm(barrier := pause_point(self.target - 1))
        yield
        self.wait(lambda: not old.is_running())
        self.injector.release(barrier)

    def stop(self) -> None:
        self.trainer.kill(self.rng.randrange(self.ranks), signal.SIGTERM)
        self.release()
        result = self.trainer.finish()
        assert result.code == 128 + signal.SIGTERM and "stopped by SIGTERM" in result.output, result.code

    def restart(self) -> None:
        """Once the run has ended, start the same command."""
        self.trainer.finish()
        self.injector.forget(self.trainer)
        self.injector.release(pause_point(self.target))
        self.injector.arm(pause_point(self.target))
        self.start()

    def start_host(self, host: Host) -> None:
        self.injector.set_example_seconds(host.name, self.setup.host_seconds)
        flags, env = (*DEADLINES, *self.setup.job_flags), {"CHAOS_NAME": host.name}
        host.process = self.injector.host(*flags, job=self.setup.job, bind=host.address, env=env)
