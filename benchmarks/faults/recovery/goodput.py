"""The `goodput` command: kill a random rank at a fixed interval, and see how much training gets done."""

import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from benchmarks.faults.recovery import trace
from benchmarks.faults.recovery.costs import Cost, costs
from benchmarks.faults.recovery.run import Failed, Run
from benchmarks.faults.recovery.table import measure_or_report, print_head, print_row
from benchmarks.faults.recovery.trace import RANKS, MicroBatch
from benchmarks.faults.recovery.workload import BATCH_SIZE, STEP_SECONDS
from benchmarks.harness.tables import number

_COLUMNS = (
    "calm steps/s",
    "goodput, steps",
    "goodput, examples",
    "median pause, s",
    "median standstill, s",
    "examples lost",
    "trained twice",
)


def goodput(trainers: Mapping[str, Callable[[], Run]], kills: int, every: float, seed: int) -> bool:
    """Returns whether every run lasted."""
    print(f"{kills} kills, {every:g} s apart:\n")
    print_head(_COLUMNS)
    lasted = True
    for name, start in trainers.items():
        disturb = partial(_disturb, kills=kills, every=every, rng=random.Random(seed))
        if cells := measure_or_report(name, start(), disturb):
            print_row(name, *cells)
        lasted &= bool(cells)
    return lasted


def _disturb(run: Run, kills: int, every: float, rng: random.Random) -> list[object]:
    """The measured time starts at the first kill, and holds a whole interval after each kill."""
    run.wait_for_step(1)
    joined = time.monotonic()
    start = joined + every / 2
    for turn in range(kills):
        run.wait_for_time(start + turn * every)
        time.sleep(rng.uniform(0, STEP_SECONDS))
        run.kill(rng.randrange(RANKS))
    run.wait_for_time(start + kills * every)
    return _score(run, joined, time.monotonic(), every)


def _score(run: Run, joined: float, end: float, every: float) -> list[object]:
    """Examples that were dropped before all ranks had `joined` are not lost to a kill, and do not count."""
    begun = [one for one in trace.read(run.folder) if one.time < end]
    each, committed, start = costs(run, begun), run.committed(begun), run.kills[0].time
    rate = _calm_rate(run, begun, each, end, every)
    first = max(one.step for one in begun if one.time < start)
    new = [one for one in committed if one.step >= first]
    undisturbed_steps = rate * (end - start)
    uses = Counter(example for one in committed for example in run.examples(one))
    early = {example for one in begun if one.time < joined for example in run.examples(one)}
    return [
        number(rate),
        f"{len({one.step for one in new}) / undisturbed_steps:.1%}",
        f"{sum(len(one.ids) for one in new) / (undisturbed_steps * RANKS * BATCH_SIZE):.1%}",
        number(statistics.median(cost.pause_seconds for cost in each)),
        number(statistics.median(cost.standstill_seconds for cost in each)),
        len(run.passed(committed, begun) - uses.keys() - early),
        sum(count > 1 for count in uses.values()),
    ]


def _calm_rate(
    run: Run, begun: Sequence[MicroBatch], each: Sequence[Cost], end: float, every: float
) -> float:
    """Steps a second in the last third of each interval.

    A trainer may be slow for a while after its pause. Calling that time calm would flatter its goodput.
    """
    recovered = [0.0, *(kill.time + cost.pause_seconds for kill, cost in zip(run.kills, each, strict=True))]
    steps, seconds = 0, 0.0
    for since, until in zip(recovered, [*(kill.time for kill in run.kills), end], strict=True):
        calm = [one for one in begun if one.rank == 0 and max(since, until - every / 3) < one.time < until]
        if calm:
            steps, seconds = steps + calm[-1].step - calm[0].step, seconds + calm[-1].time - calm[0].time
    if not steps:
        raise Failed("the run had no calm stretch; raise --every")
    return steps / seconds
