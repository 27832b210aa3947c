"""The one place where a feed is wired up, for ranks, `BatchQueue`, `DataLoader` and loader hosts."""

import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import Any

from loader_workers.client.connections import Connections
from loader_workers.client.feed import Feed
from loader_workers.client.inline_feed import InlineFeed
from loader_workers.client.socket_feed import SocketFeed
from loader_workers.client.worker_feed import StreamFeed, WorkerFeed
from loader_workers.fleet.waiting import Timeouts
from loader_workers.protocol.arena import Arena
from loader_workers.protocol.keys import Keys
from loader_workers.server import counters
from loader_workers.server.local import LocalLoaders, listen
from loader_workers.server.spawned import SpawnedLoaders
from loader_workers.spec import DataSpec


def open_feed(
    stack: ExitStack,
    spec: DataSpec,
    timeouts: Timeouts,
    *,
    workers: int = 0,
    hosts: Sequence[str] = (),
    keys: Keys | None = None,
    insecure: bool = False,
    rank: int = 0,
    ranks: int = 1,
    spare: int = 0,
    exchange: Callable[[list[Any]], list[Any]] | None = None,
) -> Feed:
    """Fork `workers` local loaders, and connect to them and to `hosts`. With neither, build in this process.

    Closing `stack` ends it all. `exchange` lets the processes of one machine use the same local loaders:
    it is given a list that describes those forked here, or an empty one, and returns their owner's list.
    There are `spare` more addresses, for loaders that may be started later.
    """
    local: LocalLoaders | SpawnedLoaders | None = None
    listeners = [listen() for _ in range(workers + spare if workers else 0)]
    arena = stack.enter_context(closing(Arena())) if exchange and workers else None
    cells: Sequence[memoryview] = ()
    if spec.workers and spec.workers.start_method != "fork":
        local = stack.enter_context(closing(SpawnedLoaders(spec.workers, listeners, timeouts.hang_seconds)))
    elif workers:
        forked = LocalLoaders(spec, listeners, timeouts.hang_seconds, workers, arena)
        local, cells = stack.enter_context(closing(forked)), forked.worker_counters
    addresses = local.addresses if local else []
    if exchange and (owners := exchange([addresses, arena.address] if arena else [])):
        addresses, arena_address = owners
        cells = cells or counters.mapped(arena_address, len(addresses))
    if not addresses and not hosts:
        return stack.enter_context(closing(InlineFeed(spec)))
    kind = (StreamFeed if spec.workers.iterable else WorkerFeed) if spec.workers else SocketFeed
    connections = Connections(addresses, hosts, keys, insecure, rank, ranks)
    connections.local_count -= spare
    feed = kind(spec, connections, timeouts, local, rank, dict(zip(addresses, cells, strict=False)))
    return stack.enter_context(closing(feed))


def close_with(owner: object, stack: ExitStack) -> weakref.finalize:
    """Take over `stack`, and close it when the result is called, `owner` is garbage, or the program exits."""
    return weakref.finalize(owner, _close_in, os.getpid(), stack.pop_all())


def _close_in(process: int, stack: ExitStack) -> None:
    if os.getpid() == process:  # a forked copy must not close its parent's loaders
        stack.close()
