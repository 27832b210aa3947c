"""`python -m benchmarks.chaos`: seeded random faults in one run, which must end with the undisturbed weights.

Four ranks read from two local loaders and two loader hosts. A fault's recovery time is how long the next
six steps take, which is more steps than the queue holds. A run that ends is started again with the same
command. Processes are forked with torch loaded, so no time includes importing it.

There are four cases: a data set with a length, a hand-written stream with no state, `Shards` of tars, and
the first again with `--checkpoint.sharded`, where every fault hits a rank.
"""

import argparse
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from tests.faults.injector import JOB, FaultInjector, kill
from tests.harness import Started, same_weights, wait_until
from tests.shard_files import write_shards
from trainer.storage.checkpoint_folder import find_checkpoint

RANKS = 4
STEPS_PER_FAULT = 6
SAVE_EVERY = 5
CASES = {"indexed": 200, "stream": 60, "shards": 60, "sharded": 30}
"""Each with its default number of faults."""
DEADLINES = "--loaders.reissue_seconds", 0.5, "--loaders.hang_seconds", 2


def pause_point(step: int) -> str:
    """The name of the place where `tests.jobs.fragile` can pause rank 0 in this step."""
    return f"step-{step}-rank-0"


class Job(NamedTuple):
    name: str
    flags: tuple[object, ...] = ()


def job_of(case: str, folder: Path) -> Job:
    if case in ("indexed", "sharded"):
        return Job(JOB)
    source = write_shards(folder / "data", "tar", [0, 700, 30, 0, 250, 410]) if case == "shards" else "files"
    return Job("tests.jobs.streamed:job", ("--job.source", source))


class Chaos:
    """One run, with a method for each fault. Each starts with rank 0 paused at `step`, and releases it."""

    def __init__(
        self, injector: FaultInjector, job: Job, flags: tuple[object, ...], rng: random.Random
    ) -> None:
        self.step = 1
        self._injector, self._job, self._rng = injector, job, rng
        self._hosts = [self._start_host(injector.address()) for _ in range(2)]
        addresses = ",".join(host.address for host in self._hosts)
        self._flags = *job.flags, *flags, *DEADLINES, "--loaders.local", 2, "--loaders.connect", addresses
        self._clean_up: Callable[[], object] = lambda: None
        self._fault_time = 0.0
        injector.arm(pause_point(self.step))
        self._run = injector.start(*self._flags, job=job.name, ranks=RANKS)
        injector.held(pause_point(self.step))

    def inject(self, fault: Callable[["Chaos"], None]) -> float:
        """Returns the seconds from the fault until the run is `STEPS_PER_FAULT` steps further."""
        self._injector.arm(target := pause_point(self.step + STEPS_PER_FAULT))
        fault(self)
        wait_until(lambda: self._injector.holder(target) or any(self._run.codes), lambda: self._run.output)
        assert not any(self._run.codes), f"{fault.__name__} ended the run:\n{self._run.output}"
        seconds = time.perf_counter() - self._fault_time
        self._clean_up()
        self.step, self._clean_up = self.step + STEPS_PER_FAULT, lambda: None
        return seconds

    def finish(self) -> None:
        self._injector.release(pause_point(self.step))
        self._run.finish(check=True)
        for host in self._hosts:
            host.kill(0, signal.SIGTERM)
            host.finish(check=True)
        self._injector.await_empty()

    def no_fault(self) -> None:
        self._release_rank_0()

    def loader_killed(self) -> None:
        kill(self._busy_loader())

    def all_loaders_killed(self) -> None:
        self._release_rank_0()
        for loader in self._injector.processes("stoker-loader"):
            kill(loader)

    def loader_frozen_then_woken(self) -> None:
        self._freeze(self._busy_loader())
        self._injector.release("read-train")

    def loader_hung(self) -> None:
        self._busy_loader()

    def supervisor_killed(self) -> None:
        supervisors = wait_until(lambda: self._injector.processes("stoker-super"))
        self._release_rank_0()
        kill(supervisors[int(self._rng.random() * len(supervisors))])

    def loader_host_frozen_then_woken(self) -> None:
        self._release_rank_0()
        self._freeze(self._rng.choice(self._hosts).pids[0])

    def loader_host_killed(self) -> None:
        self._replace_host(signal.SIGKILL)

    def loader_host_drained(self) -> None:
        self._replace_host(signal.SIGTERM)

    def rank_killed(self) -> None:
        self._release_rank_0()
        self._run.kill(self._rng.randrange(RANKS))
        self._restart()

    def rank_0_killed_while_saving(self) -> None:
        self._kill_while_saving(rank=0)

    def other_rank_killed_while_saving(self) -> None:
        self._kill_while_saving(self._rng.randrange(1, RANKS))

    def rank_sent_sigterm(self) -> None:
        self._run.kill(self._rng.randrange(RANKS), signal.SIGTERM)
        self._release_rank_0()
        assert "stopped by SIGTERM" in self._run.finish().output, self._run.output
        self._restart()

    def _kill_while_saving(self, rank: int) -> None:
        self._injector.arm(save := f"save-{self.step + SAVE_EVERY - self.step % SAVE_EVERY}-rank-{rank}")
        self._release_rank_0()
        kill(self._injector.held(save))
        self._fault_time = time.perf_counter()
        self._restart()

    def _start_host(self, address: str) -> Started:
        return self._injector.host(*DEADLINES, *self._job.flags, job=self._job.name, bind=address)

    def _release_rank_0(self) -> None:
        """Release rank 0 and wait a random time, so that the fault can land anywhere in a step."""
        self._injector.release(pause_point(self.step))
        time.sleep(self._rng.uniform(0, 0.02))
        self._fault_time = time.perf_counter()

    def _busy_loader(self) -> int:
        """Release rank 0 until a loader is paused in the middle of a batch, and return its pid."""
        self._injector.release("read-train")
        loader = self._injector.catch_loader(pause_point(self.step))
        self._fault_time = time.perf_counter()
        return loader

    def _freeze(self, process: int) -> None:
        kill(process, signal.SIGSTOP)
        self._clean_up = lambda: kill(process, signal.SIGCONT)

    def _replace_host(self, number: int) -> None:
        self._release_rank_0()
        old = self._hosts.pop(self._rng.randrange(len(self._hosts)))
        old.kill(0, number)

        def replace() -> None:
            old.finish(check=number == signal.SIGTERM)
            wait_until(lambda: not self._injector.processes(session=old.pids[0]))
            self._hosts.append(self._start_host(old.address))

        self._clean_up = replace

    def _restart(self) -> None:
        self._run.finish()
        self._injector.release(target := pause_point(self.step + STEPS_PER_FAULT))
        self._injector.arm(target)
        self._run = self._injector.start(*self._flags, job=self._job.name, ranks=RANKS)


# How often each fault is drawn. Those that restart the run take longest, so they are the rarest.
FAULT_WEIGHTS = {
    Chaos.loader_killed: 20,
    Chaos.all_loaders_killed: 10,
    Chaos.loader_frozen_then_woken: 12,
    Chaos.loader_hung: 6,
    Chaos.supervisor_killed: 10,
    Chaos.loader_host_frozen_then_woken: 8,
    Chaos.loader_host_killed: 10,
    Chaos.loader_host_drained: 10,
    Chaos.rank_killed: 7,
    Chaos.rank_0_killed_while_saving: 3,
    Chaos.rank_sent_sigterm: 4,
}
SHARDED_FAULT_WEIGHTS = {
    Chaos.rank_killed: 3,
    Chaos.rank_0_killed_while_saving: 1,
    Chaos.other_rank_killed_while_saving: 1,
    Chaos.rank_sent_sigterm: 1,
}


def frozen_at_defaults(injector: FaultInjector, loaders: int) -> float:
    """The seconds that a frozen loader costs when no deadline has been shortened."""
    injector.arm(pause_point(1), pause_point(1 + STEPS_PER_FAULT))
    injector.start("--loaders.local", loaders)
    kill(injector.catch_loader(pause_point(1)), signal.SIGSTOP)
    start = time.perf_counter()
    injector.held(pause_point(1 + STEPS_PER_FAULT))
    return time.perf_counter() - start


def survives(case: str, count: int, seed: int) -> bool:
    rng, start = random.Random(seed), time.perf_counter()
    sharded = case == "sharded"
    chances = SHARDED_FAULT_WEIGHTS if sharded else FAULT_WEIGHTS
    faults = rng.choices(list(chances), list(chances.values()), k=count)
    faults += [Chaos.no_fault] * (count // 20)
    rng.shuffle(faults)
    steps = STEPS_PER_FAULT * len(faults) + 2
    flags = "--steps", steps, "--checkpoint.every", SAVE_EVERY, "--valid.every", 50, "--report.every", 100
    flags += "--queue.size", 4
    times = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        job = job_of(case, Path(folder))
        with closing(FaultInjector(Path(folder, "chaos"))) as disturbed:
            chaos = Chaos(disturbed, job, (*flags, "--checkpoint.sharded", sharded), rng)
            for fault in faults:
                name, step = fault.__name__.replace("_", " ").replace("sigterm", "SIGTERM"), chaos.step
                times[name].append(chaos.inject(fault))
                print(f"step {step}: {name}, {times[name][-1]:.2f} s", file=sys.stderr)
            chaos.finish()
        with closing(FaultInjector(Path(folder, "undisturbed"))) as undisturbed:
            undisturbed.train(
                *job.flags, *flags, "--checkpoint.every", 0, "--loaders.local", 0, job=job.name, ranks=RANKS
            )
        same = same_weights(find_checkpoint(disturbed.out).weights(), undisturbed.out)
        for loaders in (2, 1) if case == "indexed" else ():
            with closing(FaultInjector(Path(folder, f"defaults-{loaders}"))) as injector:
                name = f"loader frozen, 1 of {loaders}, default deadlines"
                times[name].append(frozen_at_defaults(injector, loaders))
    print(f"\n| fault, {case} | times | median, s | longest, s |\n| --- | --: | --: | --: |")
    for name, seconds in sorted(times.items(), key=lambda row: statistics.median(row[1])):
        print(f"| {name} | {len(seconds)} | {statistics.median(seconds):.2f} | {max(seconds):.2f} |")
    print(
        f"\n{count} faults in {steps} steps, {time.perf_counter() - start:.0f} s in all; "
        f"the weights {'equal' if same else 'DIFFER FROM'} the undisturbed run's"
    )
    return same


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    parser.add_argument("--case", choices=CASES, help="default: each in turn")
    parser.add_argument("--faults", type=int, help=f"default: {CASES}")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    cases = [options.case] if options.case else CASES
    return sum(not survives(case, options.faults or CASES[case], options.seed) for case in cases)
