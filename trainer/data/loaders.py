"""A rank's feed, and the local loaders that the ranks of one host share."""

from contextlib import ExitStack

from loader_workers.client.open_feed import open_feed
from loader_workers.client.socket_feed import Timeouts
from loader_workers.protocol.keys import Keys
from loader_workers.protocol.messages import MAX_PERMITS
from loader_workers.server.processes import cores
from loader_workers.stream import DataSpec
from trainer.config.options import Options
from trainer.ranks.group import Group

_MAX_DEFAULT_LOADERS = 8  # for each rank


class Loaders:
    """Each host's first rank forks its local loaders, so make this before anything initialises CUDA."""

    def __init__(self, stack: ExitStack, spec: DataSpec, options: Options, group: Group) -> None:
        self.spec = spec
        self.local = 0
        """How many loaders run on this host."""
        self._group, self._queue_size = group, options.queue.size
        self._owner_rank = group.rank - group.info.local_rank
        hosts, count = options.loaders.addresses, options.loaders.local
        if count is None:
            ranks = group.info.local_size
            count = 0 if hosts else max(1, min(cores() - ranks, _MAX_DEFAULT_LOADERS * ranks))
        self.feed = open_feed(
            stack,
            spec,
            Timeouts.of(options.loaders, options.stall_seconds),
            workers=count if group.rank == self._owner_rank else 0,
            hosts=hosts,
            keys=Keys.read(options.keys, "trainer") if options.keys and hosts else None,
            insecure=options.insecure,
            rank=group.rank,
            exchange=self._exchange_addresses,
        )

    @property
    def per_rank(self) -> float:
        """This rank's share of the loaders that it reaches."""
        local = min(self.local, self.feed.loaders)
        return local / self._group.info.local_size + (self.feed.loaders - local) / self._group.size

    def queue_size(self, stream: str, at_once: int = 1) -> int:
        """`at_once` micro-batches are taken together, and the next step's should be ready by then."""
        if self._queue_size:
            return self._queue_size
        return min(max(self.feed.default_queue_size(stream, self.per_rank), 2 * at_once), MAX_PERMITS)

    def _exchange_addresses(self, forked: list[str]) -> list[str]:
        addresses = self._group.all_gather(forked)[self._owner_rank]
        self.local = len(addresses)
        return addresses
