"""The `stoker` command. Each subcommand imports what it needs, since torch takes seconds to load."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from loader_workers.errors import StokerError, explain

_RUN = (
    "a run's folder or its mirror's URL (its best checkpoint, else its newest), or one checkpoint in either"
)


def _parser(words: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "stoker", description="To train: torchrun --nproc_per_node=4 -m trainer.main"
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command, text, add_arguments in (
        (_predict, "answer each line of standard input", _add_run),
        (_evaluate, "print validation and test results", _add_run),
        (
            _replay,
            "take a run to one step again, and print what happened in it; the run is not changed",
            _add_step,
        ),
    ):
        epilog = "--job.* options, and the trainer's such as --device or --precision, replace the run's."
        sub = commands.add_parser(
            command.__name__[1:], help=text, description=text, epilog=epilog, allow_abbrev=False
        )
        add_arguments(sub)
        sub.add_argument("--job", help="module:function, for a job that is not installed")
        sub.set_defaults(command=command, takes_options=True)
    text = "write the weights as safetensors, or with --to the job's own format, for use without Stoker"
    sub = commands.add_parser("export", help=text, description=text)
    _add_run(sub)
    if any(word.partition("=")[0] == "--to" for word in words):
        sub.set_defaults(takes_options=True)  # whose values must not be taken for the file
    else:
        sub.add_argument(
            "file",
            type=_path,
            nargs="?",
            help="the file to write (default: export.safetensors in the run, or for a URL in this folder)",
        )
    sub.add_argument("--to", type=_path, help="a new or empty folder; --job.* options then replace the run's")
    sub.add_argument("--job", help="with --to, module:function, for a job that is not installed")
    sub.add_argument("--raw", action="store_true", help="the raw weights, even if the run kept an average")
    sub.set_defaults(command=_export)
    sub = commands.add_parser("status", help="say how a run is doing, and what holds it back")
    sub.add_argument(
        "run",
        type=_path_or_url,
        nargs="?",
        help="a run's folder or a rank's metrics URL (default: the newest in runs/)",
    )
    sub.add_argument("--json", action="store_true", help="print the status as one JSON object")
    sub.set_defaults(command=_status)
    for request, text in (
        (_save, "have a live run write a checkpoint now, and wait for that"),
        (_stop, "have a live run save and exit, and wait for that; the same command resumes it"),
    ):
        sub = commands.add_parser(request.__name__[1:], help=text, description=text)
        sub.add_argument("run", type=_folder, help="the run's folder")
        sub.set_defaults(command=request)
    sub = commands.add_parser("keygen", help="make the keys that admit ranks to loader hosts")
    sub.add_argument("folder", type=_path, nargs="?", default=Path("keys"), help="default: keys")
    sub.set_defaults(command=_keygen)
    return parser


def _add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=_path_or_url, help=_RUN)


def _add_step(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=_path, help="a run's folder, or the checkpoint to start from")
    parser.add_argument("--step", type=int, required=True, help="as numbered in metrics.jsonl")
    parser.add_argument(
        "--save_batches", type=_path, metavar="DIR", help="write the step's batches, for torch.load"
    )
    parser.add_argument(
        "--debug",
        type=int,
        nargs="*",
        metavar="BATCH",
        help="enter the debugger before the loss of these micro-batches, which count from 0 (default: each)",
    )


def _path(text: str) -> Path:
    if not text:  # `Path` would take it for the working directory
        raise argparse.ArgumentTypeError("it is empty, as from a variable that is not set")
    return Path(text).expanduser()


def _path_or_url(text: str) -> Path | str:
    return text if "://" in text else _path(text)


def _folder(text: str) -> Path:
    if "://" in text:
        raise argparse.ArgumentTypeError("a run takes requests only through its folder, and not at a URL")
    return _path(text)


def _predict(arguments: argparse.Namespace, options: list[str]) -> int:
    from loader_workers.command_line.user_options import UserOptions
    from loader_workers.data.text import decode_lines
    from trainer.commands.predict import predict

    lines = decode_lines(sys.stdin.buffer, "standard input")
    for answer in predict(arguments.run, UserOptions(options), arguments.job, lines):
        line = str(answer).replace("\r", "\\r").replace("\n", "\\n")  # one line of output for each of input
        sys.stdout.buffer.write(line.encode(errors="replace") + b"\n")
        sys.stdout.buffer.flush()
    return 0


def _evaluate(arguments: argparse.Namespace, options: list[str]) -> int:
    from loader_workers.command_line.user_options import UserOptions
    from trainer.commands.evaluate import evaluate
    from trainer.startup.process import run_as_rank

    return run_as_rank(lambda process: evaluate(process, arguments.run, UserOptions(options), arguments.job))


def _replay(arguments: argparse.Namespace, options: list[str]) -> int:
    from loader_workers.command_line.user_options import UserOptions
    from trainer.debugger.command import replay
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


def _export(arguments: argparse.Namespace, options: list[str]) -> int:
    from loader_workers.command_line.user_options import UserOptions
    from trainer.commands.export import export_folder, export_weights

    if to := arguments.to:
        written = export_folder(arguments.run, to, arguments.raw, UserOptions(options), arguments.job)
    elif arguments.job:
        raise StokerError("--job would have no effect without --to")
    else:
        # Never inside a checkpoint, which may be pruned.
        run = arguments.run if isinstance(arguments.run, Path) else Path()
        run = next((one.parent for one in run.parents if one.name == "checkpoints"), run)
        to = arguments.file or run / "export.safetensors"
        written = export_weights(arguments.run, to, arguments.raw)
    print(f"wrote {written} to {to}")
    return 0


def _status(arguments: argparse.Namespace, _: list[str]) -> int:
    from launch.status import show_status

    return show_status(arguments.run and str(arguments.run), arguments.json)


def _save(arguments: argparse.Namespace, _: list[str]) -> int:
    from launch.requests import save

    print(save(arguments.run))
    return 0


def _stop(arguments: argparse.Namespace, _: list[str]) -> int:
    from launch.requests import stop

    print(stop(arguments.run))
    return 0


def _keygen(arguments: argparse.Namespace, _: list[str]) -> int:
    from loader_workers.protocol.keys import make_keys

    made = "made keys in" if make_keys(arguments.folder) else "kept the keys that were in"
    print(f"{made} {arguments.folder}; give both ranks and loader hosts --keys {arguments.folder}")
    return 0


def main(words: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if words is None else words
    arguments, options = _parser(words).parse_known_args(words)
    try:
        if options and not (hasattr(arguments, "takes_options") and options[0].startswith("--")):
            raise StokerError(f"unknown argument {options[0]}")
        return arguments.command(arguments, options)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        print(f"error: {explain(error)}", file=sys.stderr)
        return 1
