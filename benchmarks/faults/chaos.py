"""`python -m benchmarks.faults.chaos`: random faults in runs that must end with the undisturbed weights.

A fault's recovery time is how long the next six steps take, which is more steps than the queue holds. A run
that ends is started again with the same command. Processes are forked with torch loaded, so no time
includes importing it. Each case has a network and a small disk of its own, where namespaces can be made.
"""

import argparse
import multiprocessing
import random
import signal
import statistics
import sys
import tempfile
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing
from multiprocessing import connection
from pathlib import Path

from benchmarks.faults import sandbox
from benchmarks.faults.cases import CASES, NEED_DISK, NEED_NETWORK, Case, Fault
from benchmarks.faults.disturbed_run import (
    SAVE_EVERY,
    STEPS_PER_FAULT,
    VALID_EVERY,
    DisturbedRun,
    Injector,
    Setup,
    pause_point,
)
from benchmarks.faults.loader_faults import require_use_of
from benchmarks.faults.rank_faults import no_fault
from loader_workers.protocol.keys import make_keys
from tests.faults.injector import kill, status_of
from tests.harness import reports, same_weights, wait_until
from trainer.storage.checkpoint_folder import find_checkpoint

_MAX_STEPS_PER_FAULT = 200  # the run is stopped after the last fault, wherever it is
_REPORT_EVERY = SAVE_EVERY  # so a report comes just before each save, and meets a full disk first
_MAX_MISSES_IN_A_ROW = 30
_OUTPUT_LINES = 60


def name_of(fault: Fault) -> str:
    return fault.__name__.replace("_", " ").replace("sigterm", "SIGTERM")


def setup_of(name: str, count: int, folder: Path) -> Setup:
    case, job_flags = CASES[name], ()
    if name == "shards":
        from tests.shard_files import write_shards  # every rank and host would import pyarrow too

        job_flags = "--job.source", write_shards(folder / "data", "tar", [0, 700, 30, 0, 250, 410])
    if name == "large":
        make_keys(folder / "keys")
        job_flags = "--keys", folder / "keys"
    flags = "--steps", 2000 + _MAX_STEPS_PER_FAULT * count, "--queue.size", 4, "--valid.every", VALID_EVERY
    flags += "--checkpoint.every", SAVE_EVERY, "--report.every", _REPORT_EVERY
    flags += ("--parallel", "exact") * case.exact
    is_stream = case.job == "stream"  # a host may have no partition, and reads many rows to open one
    return Setup(
        f"benchmarks.faults.jobs:{case.job}",
        job_flags,
        (*flags, *case.flags),
        case.ranks,
        case.hosts,
        host_seconds=0.00025 if is_stream else 0.001,
        host_point="sending" if name == "large" else "building",
        patience_seconds=0.3 if is_stream else 5.0,
    )


def draws(weights: dict[Fault, float], rng: random.Random) -> Iterator[Fault]:
    """Every kind once, so that none is left out by chance, and then by weight."""
    yield from rng.sample(list(weights), len(weights))
    weights = weights | {no_fault: sum(weights.values()) / 40}
    while True:
        yield from rng.choices(list(weights), list(weights.values()))


def disturb(name: str, run: DisturbedRun, faults: Iterator[Fault], count: int) -> dict[str, list[float]]:
    """Inject until `count` faults have happened. Returns the recovery times of each kind."""
    times, done, misses = defaultdict(list), 0, 0
    while done < count:
        fault, step = next(faults), run.step
        try:
            seconds = run.inject(fault)
        except Exception as error:
            error.add_note(f"in case {name}, at step {step}: {name_of(fault)}")
            raise
        outcome = "missed" if seconds is None else f"{seconds:.2f} s"
        print(f"{name} {done}/{count}, step {step}: {name_of(fault)}, {outcome}", file=sys.stderr)
        misses = misses + 1 if seconds is None else 0
        assert misses < _MAX_MISSES_IN_A_ROW, "the faults keep missing"
        if seconds is not None:
            times[name_of(fault)].append(seconds)
            done += fault is not no_fault
    if CASES[name].job != "stream":
        for host in run.live_hosts:
            run.inject(lambda run, host=host: require_use_of(run, host))
    return times


def undisturbed_weights(case: Case, setup: Setup, step: int, folder: Path) -> dict:
    flags = *setup.job_flags, *setup.flags, "--loaders.local", 0, "--checkpoint.sharded", False
    flags += "--checkpoint.every", step, "--report.every", 1000
    with closing(Injector(folder)) as injector:
        injector.arm(*(points := [pause_point(one) for one in (*range(500, step, 500), step)]))
        injector.start(*flags, job=setup.job, ranks=1 if case.exact else case.ranks)
        for point in points[:-1]:  # since one wait has a deadline
            injector.held(point)
            injector.release(point)
        injector.held(points[-1])
        saved = injector.out / "checkpoints" / f"step-{step:08}"
        wait_until(saved.exists, lambda: f"{saved}:\n{injector.output}")
        return find_checkpoint(saved).weights()


def frozen_at_defaults(folder: Path, loaders: int) -> float:
    """The seconds that a frozen loader costs when no deadline has been shortened."""
    with closing(Injector(folder)) as injector:
        injector.arm(pause_point(1), pause_point(1 + STEPS_PER_FAULT))
        injector.start("--loaders.local", loaders)
        kill(injector.catch_loader(pause_point(1)), signal.SIGSTOP)
        start = time.perf_counter()
        injector.held(pause_point(1 + STEPS_PER_FAULT))
        return time.perf_counter() - start


def isolate(name: str, disk: Path, stack: ExitStack) -> tuple[sandbox.Network | None, set[Fault]]:
    """Give this process its own network and disk. Also returns the faults that it must do without."""
    network, skipped = None, set()
    try:
        network = sandbox.Network()
    except sandbox.Unavailable as error:
        skipped |= NEED_NETWORK
        print(f"{name}: skipping network partitions and resets: {error}", flush=True)
    try:
        stack.enter_context(sandbox.small_disk(disk))
    except sandbox.Unavailable as error:
        skipped |= NEED_DISK
        print(f"{name}: skipping full disks: {error}", flush=True)
    return network, skipped


def survives(name: str, count: int, seed: int) -> bool:
    case, start = CASES[name], time.perf_counter()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory())).resolve()
        network, skipped = isolate(name, folder / "disk", stack)
        setup = setup_of(name, count, folder)
        weights = {fault: weight for fault, weight in case.weights.items() if fault not in skipped}
        with closing(Injector(folder / "chaos")) as injector:
            injector.out = folder / "disk" / "run"
            try:
                run = DisturbedRun(injector, setup, network, random.Random(f"{seed} {name} timing"))
                times = disturb(name, run, draws(weights, random.Random(f"{seed} {name}")), count)
                steps = run.finish()
            except Exception as error:
                error.add_note(injector.last_output(_OUTPUT_LINES))
                raise
        logged = Counter(one["step"] for one in reports(injector.out) if "train/loss" in one)
        wrong = [step for step in range(_REPORT_EVERY, steps, _REPORT_EVERY) if logged[step] != 1]
        status = status_of(injector.out)
        expected = undisturbed_weights(case, setup, steps, folder / "undisturbed")
        same = same_weights(find_checkpoint(injector.out).weights(), expected)
        for loaders in (2, 1) if name == "indexed" and count >= case.faults else ():
            seconds = frozen_at_defaults(folder / f"defaults-{loaders}", loaders)
            times[f"loader frozen, 1 of {loaders}, default deadlines"].append(seconds)
    lines = [f"\n| fault, {name} | times | median, s | longest, s |\n| --- | --: | --: | --: |"]
    for kind, seconds in sorted(times.items(), key=lambda row: statistics.median(row[1])):
        lines.append(f"| {kind} | {len(seconds)} | {statistics.median(seconds):.2f} | {max(seconds):.2f} |")
    lines.append(
        f"\n{count} faults in {steps} steps, {time.perf_counter() - start:.0f} s in all; "
        f"{status['recoveries']} recoveries among {status['restarts']} restarts "
        f"lost {status['lost_steps']} steps; "
        f"the weights {'equal' if same else 'DIFFER FROM'} the undisturbed run's"
    )
    if absent := [name_of(fault) for fault in weights if name_of(fault) not in times]:
        lines.append(f"Never injected: {', '.join(absent)}")
    if wrong:
        lines.append(f"metrics.jsonl LACKS OR REPEATS steps {wrong[:20]}")
    print("\n".join(lines), flush=True)
    return same and not wrong


def _exit_with_outcome(name: str, count: int, seed: int) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the case ends its processes
    try:
        sys.exit(0 if survives(name, count, seed) else 1)
    except Exception:
        traceback.print_exc()
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(1)


def failed_cases(counts: dict[str, int], seed: int, jobs: int) -> list[str]:
    """Each case runs in a process of its own, since it enters namespaces and cannot leave them."""
    started: dict[str, multiprocessing.process.BaseProcess] = {}
    for name, count in counts.items():
        while len(running := [one.sentinel for one in started.values() if one.is_alive()]) >= jobs:
            connection.wait(running, timeout=1)
        started[name] = multiprocessing.get_context("fork").Process(
            target=_exit_with_outcome, args=(name, count, seed)
        )
        started[name].start()
    for process in started.values():
        process.join()
    return [name for name, process in started.items() if process.exitcode]


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.faults.chaos",
        description=__doc__,
        epilog="\n".join(f"{name}: {case.faults} faults; {case.about}" for name, case in CASES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--case", choices=CASES, help="default: all")
    parser.add_argument("--faults", type=int, help="in each case; default: as listed below")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2, help="cases to run side by side; default: 2")
    options, start = parser.parse_args(arguments), time.perf_counter()
    if options.jobs < 1 or (options.faults is not None and options.faults < 1):
        parser.error("--faults and --jobs must be at least 1")
    names = [options.case] if options.case else CASES
    counts = {name: options.faults or CASES[name].faults for name in names}
    failed = failed_cases(counts, options.seed, options.jobs)
    survived = sum(count for name, count in counts.items() if name not in failed)
    print(
        f"\nTotal: {survived:,} of {sum(counts.values()):,} faults in cases that passed, "
        f"{time.perf_counter() - start:.0f} s" + f"; FAILED: {', '.join(failed)}" * bool(failed)
    )
    return len(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
