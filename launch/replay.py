"""The arguments of `stoker replay`."""

import argparse
from typing import Any

from launch.arguments import path


def add_replay(commands: Any) -> None:
    text = "take a run to one step again, and print what happened in it; the run is not changed"
    epilog = "--job.* options, and the trainer's such as --device or --precision, replace the run's."
    sub = commands.add_parser("replay", help=text, description=text, epilog=epilog, allow_abbrev=False)
    sub.add_argument("run", type=path, help="a run's folder, or the checkpoint to start from")
    sub.add_argument("--step", type=int, required=True, help="as numbered in metrics.jsonl")
    sub.add_argument("--job", help="module:function, for a job that is not installed")
    sub.add_argument(
        "--save_batches", type=path, metavar="DIR", help="write the step's batches, for torch.load"
    )
    sub.add_argument(
        "--debug",
        type=int,
        nargs="*",
        metavar="BATCH",
        help="enter the debugger before the loss of these micro-batches, which count from 0 (default: each)",
    )
    sub.set_defaults(command=_replay, takes_options=True)


def _replay(arguments: argparse.Namespace, options: list[str]) -> int:
    from loader_workers.config.user_options import UserOptions
    from trainer.replay.command import replay
    from trainer.startup.process import run_as_rank

    return run_as_rank(
        lambda process: replay(
            process,
            arguments.run,
            arguments.step,
            UserOptions(options),
            arguments.job,
            save_to=arguments.save_batches,
            debug=arguments.debug,
        )
    )
