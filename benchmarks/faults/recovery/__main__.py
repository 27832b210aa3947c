"""`python -m benchmarks.faults.recovery`: what a SIGKILL of one of four CPU ranks costs a run.

A pause lasts from a kill until every rank has begun a step again. A standstill lasts until the weights have
had a new update: longer if steps are taken again, and shorter if the other ranks go on alone. Goodput is the
new steps, or their examples, over what the same run does in that time at the rate of its calm stretches.
"""

import argparse
import itertools
import signal
import sys
from functools import partial

from benchmarks.faults.recovery.goodput import goodput
from benchmarks.faults.recovery.pause import pause
from benchmarks.faults.recovery.stoker_run import Setup, StokerRun
from benchmarks.faults.recovery.torchft_run import TorchftRun

MODES, FORMS, TRAINERS = ["ddp", "exact", "fsdp"], ["indexed", "stream"], ["stoker", "torchft"]
_FEWEST_STEPS = 100
_ENDLESS_STEPS = 10**9


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faults.recovery", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    in_turn = commands.add_parser("pause", help="kill each rank once, and compare with an undisturbed run")
    in_turn.add_argument(
        "--steps", type=int, default=1250, help="a kill comes after about every fifth of them"
    )
    timed = commands.add_parser("goodput", help="kill a random rank at a fixed interval")
    timed.add_argument("--every", type=float, default=60, help="seconds between kills")
    timed.add_argument("--minutes", type=float, default=10, help="for each row; rounded to whole intervals")
    timed.add_argument("--trainers", nargs="+", choices=TRAINERS, default=TRAINERS)
    for command, modes, forms in (in_turn, MODES, FORMS), (timed, MODES[:1], FORMS[:1]):
        command.add_argument("--parallel", nargs="+", choices=MODES, default=modes, help="Stoker's modes")
        command.add_argument("--data", nargs="+", choices=FORMS, default=forms, help="Stoker's forms of data")
        command.add_argument("--seed", type=int, default=0, help="chooses the kills")
        command.add_argument(
            "--launcher",
            action="append",
            metavar="OPTIONS",
            help="torchrun's options, and after a -- the trainer's, as in --launcher='--max-restarts=99 -- "
            "--checkpoint.every 100'. Each use gives rows of its own, and --launcher= gives the plain rows",
        )
    return parser


def main(arguments: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, to end the run's processes
    choices = itertools.product(options.launcher or [""], options.parallel, options.data)
    setups = [Setup(parallel, data, launcher) for launcher, parallel, data in choices]
    if options.command == "pause":
        if options.steps < _FEWEST_STEPS:
            parser.error(f"--steps must be at least {_FEWEST_STEPS}")
        return int(not pause(setups, options.steps, options.seed))
    if not 0 < options.every <= 60 * options.minutes:
        parser.error("--every must be above 0, and no longer than --minutes")
    trainers = {}
    if "stoker" in options.trainers:
        trainers |= {str(setup): partial(StokerRun, setup, _ENDLESS_STEPS) for setup in setups}
    if "torchft" in options.trainers:
        trainers["torchft"] = TorchftRun
    return int(
        not goodput(trainers, round(60 * options.minutes / options.every), options.every, options.seed)
    )


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
