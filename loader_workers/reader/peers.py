"""The ranks that share a stream."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist

from loader_workers.errors import StokerError
from loader_workers.protocol import nest

Transfers = Sequence[tuple[int, torch.Tensor]]
"""Tensors, each with the other rank."""
_made: defaultdict[tuple[int, ...], itertools.count] = defaultdict(itertools.count)  # for each set of ranks


def start_transfers(gloo: Any, sends: Transfers, receives: Transfers) -> list[Any]:
    """Returns the operations to wait for."""
    works = [gloo.recv([tensor], rank, 0) for rank, tensor in receives]
    return works + [gloo.send([tensor], rank, 0) for rank, tensor in sends]


class Peers(Protocol):
    rank: int
    size: int

    def all_gather(self, data: Any) -> list[Any]: ...

    def transfer(self, sends: Transfers, receives: Transfers) -> None:
        """Two ranks list the tensors that pass between them in the same order."""


class Alone:
    rank, size = 0, 1

    def all_gather(self, data: Any) -> list[Any]:
        return [data]

    def transfer(self, sends: Transfers, receives: Transfers) -> None:
        assert not sends and not receives


class GlooPeers:
    """The ranks of a user's process group, on gloo connections of their own, which the first use makes.

    So no GPU waits for these collectives, and they cannot get between the user's.
    """

    def __init__(self, group: "dist.ProcessGroup | None", timeout_seconds: float) -> None:
        """All ranks of a group must make theirs in the same order."""
        group = group or dist.group.WORLD
        assert group is not None
        self.rank, self.size = group.rank(), group.size()
        ranks = tuple(dist.get_process_group_ranks(group))
        self._store = dist.PrefixStore(f"stoker/{next(_made[ranks])}", group.get_group_store())
        # The rank that waits for a batch must give up before those that wait for it.
        self._timeout = timedelta(seconds=min(timeout_seconds, 1e8)) + dist.default_pg_timeout
        self._gloo: Any = None

    def all_gather(self, data: Any) -> list[Any]:
        sent = bytearray(nest.dumps(data))
        longest = torch.tensor([len(sent)])
        self._wait([self._connected().allreduce(longest, dist.ReduceOp.MAX)])
        mine = torch.frombuffer(sent.ljust(int(longest), b"\0"), dtype=torch.uint8)
        blocks = [torch.empty_like(mine) for _ in range(self.size)]
        self._wait([self._gloo.allgather(blocks, mine)])
        return [nest.loads(block.numpy().data) for block in blocks]

    def transfer(self, sends: Transfers, receives: Transfers) -> None:
        self._wait(start_transfers(self._connected(), sends, receives))

    def _connected(self) -> Any:
        if self._gloo is None:
            self._gloo = dist.ProcessGroupGloo(self._store, self.rank, self.size, self._timeout)
        return self._gloo

    def _wait(self, works: Sequence[Any]) -> None:
        try:
            for work in works:
                work.wait()
        except RuntimeError as error:
            raise StokerError(
                f"lost contact with another rank; every rank must take the same batches of a stream: {error}"
            ) from None
