"""How the ranks that torchrun started find each other, and not the ranks of an earlier attempt."""

import os
import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, partial

import torch.distributed as dist

from loader_workers import StokerError
from trainer.compat.distributed import NCCL_DUMP_KEY
from trainer.ranks.store_line import StoreLine

_POLL_SECONDS = 0.01


@dataclass(frozen=True)
class RankInfo:
    """This process's place among the ranks."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @classmethod
    def from_environment(cls) -> "RankInfo":
        rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        return cls(
            rank, size, int(os.environ.get("LOCAL_RANK", rank)), int(os.environ.get("LOCAL_WORLD_SIZE", size))
        )


@cache
def _torchruns_store(timeout_seconds: float) -> dist.Store:
    """The store stays open: rank 0 may host it, and a quicker rank's next `fit` may have joined it."""
    return next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout_seconds)))[0]


class Rendezvous:
    """Gives `store`, which holds nothing from an earlier attempt.

    torchrun's store outlives a restart, and its restart count differs between hosts. So each rank
    posts a random name, and rank 0 answers each name with the key prefix of this attempt, until every rank
    has written under that prefix. A stale name from a dead rank does no harm.
    """

    def __init__(self, info: RankInfo, timeout_seconds: float) -> None:
        self._info = info
        self._deadline = time.monotonic() + timeout_seconds
        self.store: dist.Store = dist.HashStore()
        self._attempt: dist.Store = self.store
        if info.size > 1:
            self._meet(_torchruns_store(timeout_seconds))
        self.line = StoreLine(self._attempt)
        """The watchdog's connection. The main thread's waits on `store` would block a shared one."""

    def replaced(self, ranks: Iterable[int]) -> list[int]:
        """Those of these ranks whose places new processes have taken."""

        def is_replaced(rank: int) -> bool:
            key = f"name/{rank}"
            return self._attempt.check([key]) and self._attempt.get(key) != self._names.get(key)

        return [
            rank for rank in ranks if rank != self._info.rank and self.line.call(partial(is_replaced, rank))
        ]

    def _meet(self, shared: dist.Store) -> None:
        info = self._info
        self._names = dist.PrefixStore("stoker", shared)
        name = secrets.token_hex(8)
        self._names.set(f"name/{info.rank}", name)
        attempt = self._answer(name) if info.rank == 0 else self._confirm(name)
        if info.rank == 0:
            # This attempt would take the last attempt's error for its own. No rank has started NCCL yet.
            shared.delete_key(NCCL_DUMP_KEY)
        self._attempt = dist.PrefixStore(attempt, self._names)
        self.store = self._attempt.clone()  # type: ignore[attr-defined]
        self.store.set(f"name/{info.rank}", name)

    def _answer(self, attempt: str) -> str:
        self._names.set(
            f"{attempt}/name/0", attempt
        )  # so that the first ranks to be answered notice a new rank 0
        missing = range(1, self._info.size)
        while absent := [rank for rank in missing if not self._names.check([f"{attempt}/name/{rank}"])]:
            for rank in absent:
                if self._names.check([f"name/{rank}"]):
                    self._names.set(f"answer/{self._names.get(f'name/{rank}').decode()}", attempt)
            self._pause(absent)
        return attempt

    def _confirm(self, name: str) -> str:
        while not self._names.check([f"answer/{name}"]):
            self._pause([0])
        return self._names.get(f"answer/{name}").decode()

    def _pause(self, absent: list[int]) -> None:
        if time.monotonic() > self._deadline:
            raise StokerError(f"gave up waiting for rank {', '.join(map(str, absent))} to start")
        time.sleep(_POLL_SECONDS)
