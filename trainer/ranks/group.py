"""The ranks' two groups: `Group` for plain data, and torch's default process group for gradients."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from loader_workers import StokerError
from loader_workers.protocol import nest
from loader_workers.reader.peers import Transfers, start_transfers
from trainer.compat.distributed import disconnect
from trainer.ranks.rendezvous import RankInfo

NO_TIMEOUT = timedelta(days=7)
"""The value for torch's own timeouts. The watchdog ends a stalled run long before, and says why."""
MAX_DIRECT_RANKS = 8
_NEVER_SENT = 1  # a tag that no message has
_FOR_EVER = timedelta(days=36_500)
_LOST_CONTACT = re.compile("/gloo/transport/|ncclRemoteError|NCCL communicator was aborted")
NCCL_DEFAULTS = {
    # After an error, ProcessGroupNCCL sleeps for four times this long before it ends the process, so that
    # flight recorder dumps can finish. torch's default makes that a minute.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "250",
    # Otherwise one rank's error makes every rank dump, and then sleep for eight minutes in a thread that
    # the process group's destructor waits for.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
}


class RankLost(StokerError):
    """A collective failed because another rank is gone."""


def is_lost_contact(error: BaseException) -> bool:
    """Whether a collective has failed. FSDP's and a job's own collectives raise torch's own errors."""
    is_torchs = isinstance(error, RuntimeError) and bool(_LOST_CONTACT.search(str(error)))
    return is_torchs or isinstance(error, RankLost | dist.DistNetworkError)


@contextmanager
def catch_lost_rank(trouble: str = "lost contact with another rank") -> Iterator[None]:
    """Turn the RuntimeError of a failed collective into `RankLost`."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        text = str(error).partition("\nException raised from")[0]  # NCCL gives the cause last
        # Leave out gloo's source line and its advice.
        text = re.sub(r"\[\S*gloo\S*\] |\. This is typically caused.*", "", text)
        raise RankLost(f"{trouble}: {text.strip()}") from None


class Group:
    """Its collectives run over gloo on the host, so no GPU waits, and nothing is unpickled."""

    def __init__(self, info: RankInfo, store: dist.Store) -> None:
        self.rank, self.size = info.rank, info.size
        self.info, self.store = info, store
        self.sends_directly = info.size <= MAX_DIRECT_RANKS
        """Whether `all_gather_tensor` takes one hop, and not a ring."""
        self.is_alone = info.size == 1
        """A survivor that saves the run sets this. Its collectives then involve no other rank."""
        if info.size > 1:
            with catch_lost_rank(
                "cannot reach the other ranks (between hosts, GLOO_SOCKET_IFNAME may be needed)"
            ):
                self._gloo: Any = dist.ProcessGroupGloo(
                    dist.PrefixStore("host", store), self.rank, self.size, NO_TIMEOUT
                )

    def barrier(self) -> None:
        self.max_async(0)()

    def wait_for_disconnect(self, rank: int) -> None:
        """Block until the connection to a rank closes. Another thread may use the group meanwhile."""
        with suppress(RuntimeError):
            self._gloo.recv([torch.zeros(1)], rank, _NEVER_SENT).wait(_FOR_EVER)

    def disconnect(self) -> None:
        if self.size > 1:
            disconnect(self._gloo)

    def broadcast(self, data: Any) -> Any:
        """Rank 0's data, on every rank."""
        if self.is_alone:
            return data
        sent = bytearray(nest.dumps(data) if self.rank == 0 else 0)
        block = sent if (size := self.max_async(len(sent))()) == len(sent) else bytearray(size)
        self.broadcast_into(torch.frombuffer(block, dtype=torch.uint8))
        return data if self.rank == 0 else nest.loads(memoryview(block))

    def broadcast_into(self, tensor: torch.Tensor) -> None:
        """Overwrite a tensor on the host with rank 0's."""
        if self.size > 1 and tensor.numel():
            with catch_lost_rank():
                self._gloo.broadcast(tensor, 0).wait()

    def all_gather(self, data: Any) -> list[Any]:
        """Every rank's data, on every rank."""
        if self.is_alone:
            return [data]
        sent = bytearray(nest.dumps(data))
        mine = torch.frombuffer(sent.ljust(self.max_async(len(sent))(), b"\0"), dtype=torch.uint8)
        return [nest.loads(block.numpy().data) for block in self.all_gather_tensor(mine)]

    def all_gather_tensor(self, mine: torch.Tensor) -> list[torch.Tensor]:
        """Every rank's tensor, which must all have one shape."""
        if self.is_alone:
            return [mine]
        blocks = [mine if rank == self.rank else torch.empty_like(mine) for rank in range(self.size)]
        if self.sends_directly:
            others = [rank for rank in range(self.size) if rank != self.rank]
            self.transfer([(rank, mine) for rank in others], [(rank, blocks[rank]) for rank in others])
        else:
            with catch_lost_rank():
                self._gloo.allgather(blocks, mine).wait()
        return blocks

    def transfer(self, sends: Transfers, receives: Transfers) -> None:
        """Send and receive tensors. Two ranks must list the tensors between them in the same order."""
        with catch_lost_rank():
            for work in start_transfers(self._gloo, sends, receives):
                work.wait()

    def max_async(self, number: int) -> Callable[[], int]:
        """Start an all-reduce for the largest of the ranks' numbers. Calling the result waits for it."""
        if self.is_alone:
            return lambda: number
        value = torch.tensor([number])
        work = self._gloo.allreduce(value, dist.ReduceOp.MAX)

        def result() -> int:
            with catch_lost_rank():
                work.wait()
            return int(value)

        return result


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
