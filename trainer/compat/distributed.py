"""Counting and aborting the collectives of torch's process groups."""

from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _abort_process_group, _world

NCCL_DUMP_KEY = "exception_dump"
"""ProcessGroupNCCL sets this key of the store on an error, outside any prefix."""
_UNUSED_TAG = 2


def collectives_so_far() -> int:
    """How many collectives this rank has begun on the default group."""
    return _world.default_pg._get_sequence_number_for_group()  # type: ignore[union-attr]


def disconnect(gloo: Any) -> None:
    """gloo has no call for this, but it closes all its connections when a wait times out."""
    with suppress(RuntimeError):
        other = (gloo.rank() - 1) % gloo.size()
        gloo.recv([torch.zeros(1)], other, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def abort_process_groups() -> None:
    """Make every collective fail, here and on the ranks that wait for this rank. Any thread may call it."""
    for group in list(_world.pg_map):
        if group.size() > 1 and "gloo" in dist.get_backend_config(group):
            disconnect(group._get_backend(torch.device("cpu")))
    if dist.is_initialized() and "nccl" in dist.get_backend_config():
        _abort_process_group()
