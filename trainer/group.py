"""What ranks tell each other on the host: plain data over gloo, so no GPU waits and nothing is unpickled."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from loader_workers import StokerError, nest
from trainer.rendezvous import Seat

NO_TIMEOUT = timedelta(days=7)
"""For torch's own timeouts. The watch ends a stalled run long before, and says why."""
FEW_RANKS = 8


class RankLost(StokerError):
    """A collective failed because another rank is gone."""


@contextmanager
def talking(trouble: str = "lost contact with another rank") -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        text = str(error).partition("\nException raised from")[0]  # NCCL gives the cause last
        raise RankLost(f"{trouble}: {text.strip()}") from None


class Group:
    def __init__(self, seat: Seat, store: dist.Store) -> None:
        self.rank, self.size = seat.rank, seat.size
        self.seat, self.store = seat, store
        self.few = seat.size <= FEW_RANKS
        """Whether `exchange` takes one hop."""
        if seat.size > 1:
            with talking("cannot reach the other ranks (between hosts, GLOO_SOCKET_IFNAME may be needed)"):
                self._gloo: Any = dist.ProcessGroupGloo(
                    dist.PrefixStore("host", store), self.rank, self.size, NO_TIMEOUT
                )

    def broadcast(self, data: Any) -> Any:
        """Rank 0's data."""
        if self.size == 1:
            return data
        sent = bytearray(nest.dumps(data) if self.rank == 0 else 0)
        block = sent if (size := self.largest(len(sent))()) == len(sent) else bytearray(size)
        with talking():
            self._gloo.broadcast(torch.frombuffer(block, dtype=torch.uint8), 0).wait()
        return data if self.rank == 0 else nest.loads(memoryview(block))

    def gather(self, data: Any) -> list[Any]:
        """Every rank's data, on every rank."""
        if self.size == 1:
            return [data]
        sent = bytearray(nest.dumps(data))
        mine = torch.frombuffer(sent.ljust(self.largest(len(sent))(), b"\0"), dtype=torch.uint8)
        return [nest.loads(block.numpy().data) for block in self.exchange(mine)]

    def exchange(self, mine: torch.Tensor) -> list[torch.Tensor]:
        """Every rank's tensor of one shape. A few ranks send straight to each other: one hop, not a ring."""
        blocks = [mine if rank == self.rank else torch.empty_like(mine) for rank in range(self.size)]
        with talking():
            if not self.few:
                works = [self._gloo.allgather(blocks, mine)]
            else:
                others = [rank for rank in range(self.size) if rank != self.rank]
                works = [self._gloo.recv([blocks[rank]], rank, 0) for rank in others]
                works += [self._gloo.send([mine], rank, 0) for rank in others]
            for work in works:
                work.wait()
        return blocks

    def largest(self, number: int) -> Callable[[], int]:
        """Start finding the largest of the ranks' numbers. The result waits for it."""
        if self.size == 1:
            return lambda: number
        value = torch.tensor([number])
        work = self._gloo.allreduce(value, dist.ReduceOp.MAX)

        def result() -> int:
            with talking():
                work.wait()
            return int(value)

        return result
