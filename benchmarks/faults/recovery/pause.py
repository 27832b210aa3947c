"""The `pause` command: kill each rank in turn, and compare the run with an undisturbed one."""

import random
import statistics
import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from benchmarks.faults.recovery import trace
from benchmarks.faults.recovery.costs import Cost, costs
from benchmarks.faults.recovery.run import Failed
from benchmarks.faults.recovery.stoker_run import Setup, StokerRun
from benchmarks.faults.recovery.table import measure_or_report, print_head, print_row
from benchmarks.faults.recovery.trace import RANKS
from benchmarks.faults.recovery.workload import LEARNING_RATE, STEP_SECONDS
from benchmarks.harness.tables import number
from tests import harness

_COLUMNS = "step, ms", "median pause, s", "longest, s", "most steps again", "same weights", "processes left"


class Outcome(NamedTuple):
    weights: dict[str, Tensor]
    processes_left: int
    step_seconds: float
    costs: list[Cost]


def pause(setups: Sequence[Setup], steps: int, seed: int) -> bool:
    """Returns whether every run ended with the right weights and left no process."""
    print_head(_COLUMNS)
    sound = [_compare(setup, steps, seed) for setup in setups]
    return all(sound)


def _compare(setup: Setup, steps: int, seed: int) -> bool:
    calm = measure_or_report(f"{setup}, undisturbed", StokerRun(setup, steps), partial(_finish, steps=steps))
    if not calm:
        return False
    disturb = partial(
        _kill_each_rank, steps=steps, rng=random.Random(f"{seed} {setup.parallel} {setup.data}")
    )
    if not (disturbed := measure_or_report(setup, StokerRun(setup, steps), disturb)):
        return False
    pauses = [cost.pause_seconds for cost in disturbed.costs]
    same = harness.same_weights(calm.weights, disturbed.weights)
    left = calm.processes_left + disturbed.processes_left
    print_row(
        setup,
        *map(number, (1000 * calm.step_seconds, statistics.median(pauses), max(pauses))),
        max(cost.steps_again for cost in disturbed.costs),
        "yes" if same else "NO",
        left,
    )
    return same and not left


def _kill_each_rank(run: StokerRun, steps: int, rng: random.Random) -> Outcome:
    for rank in range(RANKS):
        run.wait_for_step(int(steps * (rank + rng.uniform(0.75, 1.25)) / (RANKS + 1)))
        time.sleep(rng.uniform(0, STEP_SECONDS))
        run.kill(rank)
    return _finish(run, steps)


def _finish(run: StokerRun, steps: int) -> Outcome:
    left = run.finish()
    weights = {name: tensor.clone() for name, tensor in harness.weights(run.injector.out).items()}
    if (updates := round(weights["clock"].item() / LEARNING_RATE)) != steps:
        raise Failed(f"the final weights have had {updates} updates, not {steps}")
    begun = trace.read(run.folder)
    step_seconds = (begun[-1].time - begun[0].time) / begun[-1].step
    return Outcome(weights, left, step_seconds, costs(run, begun) if run.kills else [])
