"""torch's default process group, which gradients and a job's own collectives use."""

import os

import torch
import torch.distributed as dist

from loader_workers import StokerError
from trainer.ranks.group import NO_TIMEOUT, Group, catch_lost_rank

NCCL_DEFAULTS = {
    # After an error, ProcessGroupNCCL sleeps for four times this long before it ends the process, so that
    # flight recorder dumps can finish. torch's default makes that a minute.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "250",
    # Otherwise one rank's error makes every rank dump, and then sleep for eight minutes in a thread that
    # the process group's destructor waits for.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
}


def init_process_group(backend: str, device: torch.device, group: Group) -> None:
    # A user who sets either variable wants the flight recorder, which needs torch's default for the other.
    newer_names = [name.replace("_NCCL_", "_FR_") for name in NCCL_DEFAULTS]
    if os.environ.keys().isdisjoint([*NCCL_DEFAULTS, *newer_names]):
        os.environ.update(NCCL_DEFAULTS)
    with catch_lost_rank():
        dist.init_process_group(
            backend,
            store=dist.PrefixStore("device", group.store),
            rank=group.rank,
            world_size=group.size,
            timeout=NO_TIMEOUT,
            device_id=device if backend == "nccl" else None,
        )


def check_process_group(backend: str, group: Group) -> None:
    """Check a process group that the script which calls `fit` has made."""
    if (dist.get_rank(), dist.get_world_size()) != (group.rank, group.size):
        raise StokerError(
            f"this is rank {dist.get_rank()} of {dist.get_world_size()} in torch's process group, but "
            f"{group.rank} of {group.size} by RANK and WORLD_SIZE; start the script with torchrun"
        )
    if backend not in dist.get_backend_config():
        raise StokerError(
            f"torch's process group has {dist.get_backend_config()}, but the run needs {backend}"
        )
