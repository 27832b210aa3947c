"""The permits of a `DataLoader`'s epoch: what each asks for, of which worker, and how far ahead."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from loader_workers.client.feed import DEEP_QUEUE
from loader_workers.client.socket_feed import SocketFeed
from loader_workers.client.worker_feed import WorkerFeed
from loader_workers.compat.torch_data import index_sampler, is_batched
from loader_workers.data_loader.epoch import Epoch
from loader_workers.data_loader.samplers import batches_unobserved
from loader_workers.fleet.peers import Request
from loader_workers.plan.seeds import derive
from loader_workers.protocol import nest, pickled
from loader_workers.protocol.messages import KEYS, Permit
from loader_workers.streams.place import StreamPosition

_RESERVE_BATCHES, _RESERVE_BYTES = 32, 64 << 20  # for each worker


class DefaultPrefetch(int):
    """torch's default `prefetch_factor`. It stays recognisable in a loader that a framework has rebuilt."""


class KeyPermits(Iterator[Permit | None]):
    """Permits for the sampler's keys. An unknown sampler is drawn from exactly when torch would."""

    def __init__(
        self, loader: Any, epoch: Epoch, feed: SocketFeed, worker_states: Mapping[int, bytes]
    ) -> None:
        self.requests: deque[Request] = deque()
        """The requests in the queue that these permits fill."""
        self._epoch, self._feed, self._worker_states = epoch, feed, worker_states
        self._stream, self._batched = loader._options.stream, is_batched(loader)
        self._in_order, self._persistent = loader.in_order, loader.persistent_workers
        self._remote = not isinstance(feed, WorkerFeed)
        self._depth = (loader.prefetch_factor or 0) * loader.num_workers
        is_default = isinstance(loader.prefetch_factor, DefaultPrefetch)
        self._unobserved = batches_unobserved(index_sampler(loader)) if is_default else 0

    def queue_size(self) -> int:
        """Small, quick batches get a deep queue, in which many of them share one message."""
        if self._depth and not self._unobserved:
            return self._depth
        feed = self._feed
        usual = feed.default_queue_size(self._stream, feed.loaders)
        if not isinstance(feed, WorkerFeed):
            return max(usual, self._depth)
        # A persistent worker's own generators would go on from batches that a `break` has discarded.
        has_generators = bool(self._worker_states or feed.states())
        if has_generators and self._persistent:
            return self._depth
        return max(self._depth, usual if usual >= DEEP_QUEUE and not has_generators else self._reserve(feed))

    def _reserve(self, feed: WorkerFeed) -> int:
        """A queue size that lets workers with time to spare build a reserve, which outlasts a slow example.

        Few permits are unanswered at any time, since a persistent worker must finish them after a `break`.
        """
        if not (largest := feed.batch_bytes(self._stream)):
            return 0
        most = len(feed.workers) * min(_RESERVE_BATCHES, int(_RESERVE_BYTES / largest))
        if most <= 2 * self._depth:
            return most
        feed.poll(0)
        ready = sum(request.answer is not None for request in self.requests)
        return min(ready + 2 * self._depth, most, DEEP_QUEUE - 1)

    def __next__(self) -> Permit | None:
        epoch, position = self._epoch, self._epoch.position
        if position.drawn >= self._unobserved and not epoch.waiting and 0 < self._depth <= len(self.requests):
            return None
        if (work := epoch.next()) is None:
            return None
        permit = Permit("batch", self._stream, work.number, position.epoch, work.seed, work.ids)
        if not (work.ids and self._batched):
            keys = nest.dumps((self._batched, work.keys)) if self._remote else pickled.dumps(work.keys)
            permit = permit._replace(ids=b"", plan=KEYS, values={"data": keys})
        if not self._in_order and isinstance(self._feed, WorkerFeed):
            worker = self._feed.least_busy(_in_turn(work.number, len(self._feed.workers)), self.requests)
            permit = permit._replace(values=permit.values | {"worker": worker})
        return permit


class StreamPermits(Iterator[Permit | None]):
    """For an `IterableDataset`: the next batch of each worker in turn, but for those that have ended."""

    def __init__(self, loader: Any, position: StreamPosition, feed: WorkerFeed) -> None:
        self.requests: deque[Request] = deque()
        """The requests in the queue that these permits fill."""
        self._stream, self._in_order = loader._options.stream, loader.in_order
        self._epoch, self._feed, self._has_ended = position.epoch, feed, position.has_ended
        self._depth = loader.prefetch_factor * loader.num_workers
        self._asked, self._turn = position.asked, position.turn
        self._loop = position.loop

    def queue_size(self) -> int:
        return self._depth

    def __next__(self) -> Permit | None:
        workers = [worker for worker in _in_turn(self._turn, len(self._asked)) if not self._has_ended(worker)]
        if not workers:
            return None
        worker = workers[0] if self._in_order else self._feed.least_busy(workers, self.requests)
        number, self._turn = self._asked[worker], worker + 1
        self._asked[worker] += 1
        seed = derive(self._epoch, worker, number)  # it only tells one permit from another
        values = {"worker": worker} if number else {"worker": worker, "loop": self._loop}
        return Permit("batch", self._stream, number, self._epoch, seed, values=values)


def _in_turn(first: int, workers: int) -> Iterator[int]:
    return ((first + step) % workers for step in range(workers))
