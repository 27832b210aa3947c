"""`python -m benchmarks.chaos`: seeded random faults in one run, which must end with the undisturbed weights.

Four ranks read from two local loaders and two loader hosts. Each fault has a stretch of steps longer than
the queue, and its recovery time is how long that stretch takes. A run that ends is started again with the
same command. Processes are forked with torch loaded, so no time includes importing it.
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

from tests.faults.scene import Scene, kill
from tests.harness import same_weights, wait_until

RANKS = 4
STRETCH = 6
SAVE_EVERY = 5
DEADLINES = "--loaders.reissue_seconds", 0.5, "--loaders.hang_seconds", 2


def point(step: int) -> str:
    return f"step-{step}-rank-0"


class Chaos:
    """A fault begins with rank 0 held at `step`, and lets it go."""

    def __init__(self, scene: Scene, words: tuple[object, ...], chance: random.Random) -> None:
        self.step = 1
        self._scene, self._chance = scene, chance
        self._hosts = [scene.host(*DEADLINES, bind=scene.address()) for _ in range(2)]
        addresses = ",".join(host.address for host in self._hosts)
        self._words = *words, *DEADLINES, "--loaders.local", 2, "--loaders.connect", addresses
        self._afterwards: Callable[[], object] = lambda: None
        self._struck = 0.0
        scene.arm(point(self.step))
        self._run = scene.start(*self._words, ranks=RANKS)
        scene.held(point(self.step))

    def suffer(self, fault: Callable[["Chaos"], None]) -> float:
        """Returns the seconds from the fault to the end of its stretch."""
        self._scene.arm(goal := point(self.step + STRETCH))
        fault(self)
        wait_until(lambda: self._scene.holder(goal) or any(self._run.codes), lambda: self._run.output)
        assert not any(self._run.codes), f"{fault.__name__} ended the run:\n{self._run.output}"
        seconds = time.perf_counter() - self._struck
        self._afterwards()
        self.step, self._afterwards = self.step + STRETCH, lambda: None
        return seconds

    def finish(self) -> None:
        self._scene.release(point(self.step))
        self._run.finish(check=True)
        for host in self._hosts:
            host.kill(0, signal.SIGTERM)
            host.finish(check=True)
        self._scene.await_empty()

    def no_fault(self) -> None:
        self._go_on()

    def loader_killed(self) -> None:
        kill(self._busy_loader())

    def all_loaders_killed(self) -> None:
        self._go_on()
        for loader in self._scene.processes("stoker-loader"):
            kill(loader)

    def loader_frozen_then_woken(self) -> None:
        self._freeze(self._busy_loader())
        self._scene.release("read-train")

    def loader_hung(self) -> None:
        self._busy_loader()

    def supervisor_killed(self) -> None:
        supervisors = wait_until(lambda: self._scene.processes("stoker-super"))
        self._go_on()
        kill(supervisors[int(self._chance.random() * len(supervisors))])

    def loader_host_frozen_then_woken(self) -> None:
        self._go_on()
        self._freeze(self._chance.choice(self._hosts).pids[0])

    def loader_host_killed(self) -> None:
        self._replace_host(signal.SIGKILL)

    def loader_host_drained(self) -> None:
        self._replace_host(signal.SIGTERM)

    def rank_killed(self) -> None:
        self._go_on()
        self._run.kill(self._chance.randrange(RANKS))
        self._start_again()

    def rank_0_killed_while_saving(self) -> None:
        self._scene.arm(save := f"save-{self.step + SAVE_EVERY - self.step % SAVE_EVERY}")
        self._go_on()
        kill(self._scene.held(save))
        self._struck = time.perf_counter()
        self._start_again()

    def rank_sent_sigterm(self) -> None:
        self._run.kill(self._chance.randrange(RANKS), signal.SIGTERM)
        self._go_on()
        assert "stopped by SIGTERM" in self._run.finish().output, self._run.output
        self._start_again()

    def _go_on(self) -> None:
        """The fault then lands anywhere in a step."""
        self._scene.release(point(self.step))
        time.sleep(self._chance.uniform(0, 0.02))
        self._struck = time.perf_counter()

    def _busy_loader(self) -> int:
        self._scene.release("read-train")
        loader = self._scene.catch_loader(point(self.step))
        self._struck = time.perf_counter()
        return loader

    def _freeze(self, process: int) -> None:
        kill(process, signal.SIGSTOP)
        self._afterwards = lambda: kill(process, signal.SIGCONT)

    def _replace_host(self, number: int) -> None:
        self._go_on()
        old = self._hosts.pop(self._chance.randrange(len(self._hosts)))
        old.kill(0, number)

        def replace() -> None:
            old.finish(check=number == signal.SIGTERM)
            wait_until(lambda: not self._scene.processes(session=old.pids[0]))
            self._hosts.append(self._scene.host(*DEADLINES, bind=old.address))

        self._afterwards = replace

    def _start_again(self) -> None:
        self._run.finish()
        self._scene.release(goal := point(self.step + STRETCH))
        self._scene.arm(goal)
        self._run = self._scene.start(*self._words, ranks=RANKS)


# Restarts are the slowest, so they are the rarest.
WEIGHTS = {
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


def frozen_at_defaults(scene: Scene, loaders: int) -> float:
    """The seconds that a frozen loader costs when no deadline has been shortened."""
    scene.arm(point(1), point(1 + STRETCH))
    scene.start("--loaders.local", loaders)
    kill(scene.catch_loader(point(1)), signal.SIGSTOP)
    start = time.perf_counter()
    scene.held(point(1 + STRETCH))
    return time.perf_counter() - start


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    chance, start = random.Random(options.seed), time.perf_counter()
    faults = chance.choices(list(WEIGHTS), list(WEIGHTS.values()), k=options.faults)
    faults += [Chaos.no_fault] * (options.faults // 20)
    chance.shuffle(faults)
    steps = STRETCH * len(faults) + 2
    words = "--steps", steps, "--checkpoint.every", SAVE_EVERY, "--valid.every", 50, "--report.every", 100
    times = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        with closing(Scene(Path(folder, "chaos"))) as disturbed:
            chaos = Chaos(disturbed, words, chance)
            for fault in faults:
                name, step = fault.__name__.replace("_", " ").replace("sigterm", "SIGTERM"), chaos.step
                times[name].append(chaos.suffer(fault))
                print(f"step {step}: {name}, {times[name][-1]:.2f} s", file=sys.stderr)
            chaos.finish()
        with closing(Scene(Path(folder, "calm"))) as calm:
            calm.train(*words, "--checkpoint.every", 0, "--loaders.local", 0, ranks=RANKS)
        same = same_weights(disturbed.out, calm.out)
        for loaders in 2, 1:
            with closing(Scene(Path(folder, f"defaults-{loaders}"))) as scene:
                name = f"loader frozen, 1 of {loaders}, default deadlines"
                times[name].append(frozen_at_defaults(scene, loaders))
    print("| fault | times | median, s | longest, s |\n| --- | --: | --: | --: |")
    for name, seconds in sorted(times.items(), key=lambda row: statistics.median(row[1])):
        print(f"| {name} | {len(seconds)} | {statistics.median(seconds):.2f} | {max(seconds):.2f} |")
    print(
        f"\n{options.faults} faults in {steps} steps, {time.perf_counter() - start:.0f} s in all; "
        f"the weights {'equal' if same else 'DIFFER FROM'} the undisturbed run's"
    )
    return int(not same)
