"""A rank's feed, and the local loaders that the ranks of one host share."""

from contextlib import ExitStack, closing
from time import monotonic

from loader_workers.client.open_feed import open_feed
from loader_workers.client.socket_feed import SocketFeed
from loader_workers.fleet.scaler import Scaler, SharedCount
from loader_workers.fleet.sizing import Sizer
from loader_workers.fleet.waiting import Timeouts
from loader_workers.protocol.arena import Arena
from loader_workers.protocol.keys import Keys
from loader_workers.protocol.messages import MAX_PERMITS
from loader_workers.resources import cores
from loader_workers.server.local import LocalLoaders
from loader_workers.spec import DataSpec
from trainer.options import RunOptions
from trainer.ranks.group import Group

_FIRST_LOADERS = 8  # for each rank, if there are cores for them
_MAX_LOADERS = 64  # unless there are more cores


class Loaders:
    """Each host's first rank forks its local loaders, so make this before anything initialises CUDA."""

    def __init__(self, stack: ExitStack, spec: DataSpec, options: RunOptions, group: Group) -> None:
        self.spec = spec
        self.local = False
        """Whether loaders run on this host."""
        self._group, self._queue_size = group, options.queue.size
        self._owner_rank = group.rank - group.info.local_rank
        hosts, count = options.loaders.addresses, options.loaders.local
        free_cores, most = max(1, cores() - group.info.local_size), max(_MAX_LOADERS, cores())
        resizes = count is None and not hosts
        if count is None:
            count = min(free_cores, _FIRST_LOADERS * group.info.local_size) if resizes else 0
        self.feed = open_feed(
            stack,
            spec,
            Timeouts.of(options.loaders, options.stall_seconds),
            workers=count if group.rank == self._owner_rank else 0,
            hosts=hosts,
            keys=Keys.read(options.keys, "trainer") if options.keys and hosts else None,
            insecure=options.insecure,
            rank=group.rank,
            ranks=group.size,
            spare=most - count if resizes else 0,
            exchange=self._exchange_addresses,
        )
        self._loader_seconds, self._counted_at = 0.0, monotonic()
        if isinstance(self.feed, SocketFeed):
            self.feed.on_tick.append(self.loader_seconds)
        if resizes:
            self._size_automatically(stack, Sizer(count, most, free_cores))

    @property
    def per_rank(self) -> float:
        """This rank's share of the loaders that it reaches."""
        local = self.feed.local_loaders
        return local / self._group.info.local_size + (self.feed.loaders - local) / self._group.size

    def loader_seconds(self, now: float) -> float:
        """The integral of `per_rank` over time, up to `now` by `time.monotonic`."""
        self._loader_seconds += self.per_rank * (now - self._counted_at)
        self._counted_at = now
        return self._loader_seconds

    def queue_size(self, stream: str, at_once: int = 1) -> int:
        """`at_once` micro-batches are taken together, and the next step's should be ready by then."""
        if self._queue_size:
            return self._queue_size
        return min(max(self.feed.default_queue_size(stream, self.per_rank), 2 * at_once), MAX_PERMITS)

    def _size_automatically(self, stack: ExitStack, sizer: Sizer) -> None:
        """The number of loaders stays fixed if some rank cannot map the memory of the rank that owns them."""
        feed, info, arena = self.feed, self._group.info, stack.enter_context(closing(Arena()))
        assert isinstance(feed, SocketFeed)
        if isinstance(feed.local, LocalLoaders):
            SharedCount.create(arena, info.local_size)
        shared = SharedCount.open(
            self._group.all_gather(arena.address)[self._owner_rank], info.local_rank, info.local_size
        )
        if shared and feed.local:
            shared.count = sizer.count
        if not all(self._group.all_gather(shared is not None)) or shared is None:
            return
        scaler = Scaler(feed.local, shared, sizer) if isinstance(feed.local, LocalLoaders) else None

        def tick(now: float) -> None:
            shared.publish_wait(feed.waited_seconds)
            if scaler:
                scaler.tick(now, feed.slots("train").largest, feed.has_costly_partitions)
            feed.connections.local_count = shared.count

        feed.on_tick.append(tick)

    def _exchange_addresses(self, forked: list[str]) -> list[str]:
        addresses = self._group.all_gather(forked)[self._owner_rank]
        self.local = bool(addresses)
        return addresses
