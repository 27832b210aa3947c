"""How the ranks that torchrun started find each other, and not the ranks of an earlier attempt."""

import os
import secrets
import time
from dataclasses import dataclass
from datetime import timedelta
from functools import cache

import torch.distributed as dist

from loader_workers import StokerError
from trainer.compat.distributed import NCCL_DUMP_KEY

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
        self.watchdog_store: dist.Store = self.store
        if info.size == 1:
            return
        shared = _torchruns_store(timeout_seconds)
        self._names = dist.PrefixStore("stoker", shared)
        name = secrets.token_hex(8)
        self._names.set(f"name/{info.rank}", name)
        attempt = self._answer(name) if info.rank == 0 else self._confirm(name)
        if info.rank == 0:
            # This attempt would take the last attempt's error for its own. No rank has started NCCL yet.
            shared.delete_key(NCCL_DUMP_KEY)
        # The main thread gets a connection of its own, since its waits would block the watchdog.
        self.watchdog_store = dist.PrefixStore(attempt, self._names)
        self.store = self.watchdog_store.clone()  # type: ignore[attr-defined]
        self.store.set(f"name/{info.rank}", name)

    def restarted_neighbour(self) -> int | None:
        """The next rank, if a new process has taken its place. Its old peers must then end too."""
        rank = (self._info.rank + 1) % self._info.size
        key = f"name/{rank}"
        if (
            rank != self._info.rank
            and self.watchdog_store.check([key])
            and self.watchdog_store.get(key) != self._names.get(key)
        ):
            return rank
        return None

    def _answer(self, attempt: str) -> str:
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
