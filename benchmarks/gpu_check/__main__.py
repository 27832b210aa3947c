"""`python -m benchmarks.gpu_check [NAME...]`: check Stoker on one GPU, and print what held."""

import argparse
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks.gpu_check import ranks, recipes
from benchmarks.harness.settings import ROOT, Skipped
from tests import harness


def cuda_tests(folder: Path, device: str) -> str:
    if device == "cpu":
        raise Skipped("they need a GPU")
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", f"--basetemp={folder / 'tests'}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()[-1]


CHECKS: dict[str, Callable[[Path, str], str]] = {
    "tests": cuda_tests,
    **{name: partial(recipes.resumes_exactly, name) for name in recipes.OPTIONS},
    "jpeg": recipes.decodes_on_the_device,
    "ddp": partial(ranks.matches_plain_pytorch, "ddp", 3),
    "fsdp": partial(ranks.matches_plain_pytorch, "fsdp", 2),
    "sharded": ranks.resumes_from_shards,
    "exact": partial(ranks.exact_ignores_the_ranks, ranks.WITH_LENGTH),
    "stream": partial(ranks.exact_ignores_the_ranks, ranks.STREAM),
    "kill": ranks.recovers_from_a_kill,
    "flip": ranks.recovers_from_a_flipped_bit,
}
"""Each is given an empty folder and the device. It raises if it fails, and otherwise says what it saw."""


def run(name: str, device: str) -> tuple[str, str]:
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
        try:
            return "held", CHECKS[name](Path(folder), device)
        except Skipped as reason:
            return "skipped", str(reason)
        except Exception as error:
            traceback.print_exc()
            return "FAILED", f"{error}".strip().partition("\n")[0][:100]
        finally:
            while harness.running:
                harness.running.pop().end()


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CHECKS))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu uses gloo for NCCL")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.names if name not in CHECKS]:
        parser.error(f"there is no check {unknown[0]}; choose from {', '.join(CHECKS)}")
    if options.device == "cuda" and not torch.cuda.device_count():
        parser.error("torch finds no GPU; --device cpu runs the same checks without one")
    where = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    print(f"{where}, torch {torch.__version__}\n")
    print("| check | result | seconds | seen |\n| --- | --- | --: | --- |")
    results = []
    for name in options.names or CHECKS:
        start = time.monotonic()
        result, seen = run(name, options.device)
        print(f"| {name} | {result} | {time.monotonic() - start:.0f} | {seen} |", flush=True)
        results.append(result)
    return int("FAILED" in results)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
