"""What torchrun runs: `torchrun --nproc_per_node=4 -m trainer.main [JOB] [options]`."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from loader_workers.server.processes import die_with_parent


def main(arguments: Sequence[str] | None = None) -> int:
    """Train as one of torchrun's ranks, or alone. Returns the exit status."""
    if "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun leaves its ranks behind if it is killed
        die_with_parent(parent := os.getppid())
        if _adopted_by(parent):
            print("error: torchrun ended while this rank was starting", file=sys.stderr)
            return 1
    # Only now, since importing torch takes seconds.
    from loader_workers.command_line.user_options import UserOptions
    from trainer.startup.process import run_as_rank
    from trainer.startup.train import train_command

    words = sys.argv[1:] if arguments is None else arguments
    return run_as_rank(lambda process: train_command(process, UserOptions(words)))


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
