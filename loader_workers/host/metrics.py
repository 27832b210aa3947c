"""A loader host's Prometheus metrics."""

from collections.abc import Iterator, Sequence

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from loader_workers.client.feed import Feed
from loader_workers.host.service import Host
from loader_workers.metrics import cache_families, family
from loader_workers.server import counters

DEFAULT_PORT = 9500


class HostCollector(Collector):
    """Reads counters that exist anyway, so metrics cost nothing between scrapes."""

    def __init__(self, host: Host, feed: Feed, worker_counters: Sequence[memoryview]) -> None:
        self._host, self._feed, self._worker_counters = host, feed, worker_counters

    def collect(self) -> Iterator[Metric]:
        host, feed = self._host, self._feed
        workers = {str(number): cells for number, cells in enumerate(self._worker_counters)}
        batches = {worker: cells[counters.BATCHES] for worker, cells in workers.items()}
        seconds = {worker: cells[counters.BUILD_NS] / 1e9 for worker, cells in workers.items()}
        yield family("loader_batches_total", "Batches built.", batches, "worker")
        yield family("loader_build_seconds_total", "Time spent building batches.", seconds, "worker")
        yield from cache_families("loader", feed.stats)
        restarts = sum(cells[counters.RESTARTS] for cells in workers.values())
        for name, text, value in (
            ("workers", "Loader processes that are up.", feed.loaders),
            ("queued_permits", "Permits that wait for a worker.", host.backlog.queued),
            ("draining", "1 while the host is shutting down.", host.draining),
            ("restarts_total", "Loader processes that were replaced.", restarts),
            ("io_retries_total", "I/O errors of the data set that were retried.", feed.retries),
            ("probes_total", "Batches built to see whether this host is still slow.", host.backlog.probes),
            ("sent_bytes_total", "Bytes of batches sent to ranks.", host.sent_bytes),
            ("dropped_messages_total", "Malformed or oversized messages, and refused keys.", host.dropped),
            ("permits_reissued_total", "Permits given to a second process of this host.", feed.reissued),
        ):
            yield family(f"loader_{name}", text, value)
