"""What torchrun runs: `torchrun --nproc_per_node=4 -m trainer.main [JOB] [options]`."""

import importlib
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from loader_workers.server.processes import die_with_parent

_PRELOADED = "trainer.startup.train", "trainer.recovery.parent", "torch._dynamo"  # which optimizers import
_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"


def main(arguments: Sequence[str] | None = None) -> int:
    """Train as one of torchrun's ranks, or alone. Returns the exit status."""
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # until there is something to save
    if under_torchrun := "TORCHELASTIC_RUN_ID" in os.environ:
        die_with_parent(launcher := os.getppid())  # torchrun leaves its ranks behind if it is killed
        if _adopted_by(launcher):
            print("error: torchrun ended while this rank was starting", file=sys.stderr)
            return 1
        preload()
    # Only now, since importing torch takes seconds.
    from loader_workers.command_line.user_options import UserOptions
    from trainer.ranks.parent_link import NONE, ParentLink
    from trainer.ranks.rendezvous import RankInfo
    from trainer.recovery.parent import Parent
    from trainer.startup.process import run_as_rank
    from trainer.startup.train import train_command

    words = sys.argv[1:] if arguments is None else arguments
    parent = Parent(RankInfo.from_environment()).fork_rank() if under_torchrun else ParentLink()
    try:
        return run_as_rank(lambda process: train_command(process, UserOptions(words)), parent)
    finally:
        if parent.cells.status == NONE and not parent.cells.wants_restart:
            parent.cells.status = 1  # whatever its status is, this rank has not crashed


def preload() -> None:
    """What a parent does once, so that no rank that it forks has to. None of it may touch CUDA."""
    # With this variable, `torch.cuda.is_available()` leaves the driver alone, whichever module calls it.
    before, os.environ[_ASK_NVML] = os.environ.get(_ASK_NVML), "1"
    for module in _PRELOADED:
        importlib.import_module(module)
    if before is None:
        del os.environ[_ASK_NVML]
    else:
        os.environ[_ASK_NVML] = before
    from trainer.config.resolve import shared_parser

    shared_parser().parse({})


def _adopted_by(parent: int) -> bool:
    """Whether torchrun died before this rank had set its parent-death signal.

    torchrun gives each rank a session, so a parent in this session is a wrapper, such as a profiler. Any
    other parent is torchrun, which has torch loaded, or else the process that adopts orphans.
    """
    if os.getsid(parent) == os.getsid(0):
        return False
    try:
        return b"libtorch" not in Path(f"/proc/{parent}/maps").read_bytes()
    except PermissionError:
        return True


def leave(status: int) -> NoReturn:
    if status and os.environ.get("WORLD_SIZE", "1") != "1":
        # torch's destructors would wait for collectives with ranks that may be gone.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)


if __name__ == "__main__":
    leave(main())
