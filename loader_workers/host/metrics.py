"""A loader host's Prometheus metrics."""

from collections.abc import Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from loader_workers.client.feed import Feed
from loader_workers.host.service import Host
from loader_workers.server import counters

DEFAULT_PORT = 9500


class HostCollector(Collector):
    """Reads counters that exist anyway, so metrics cost nothing between scrapes."""

    def __init__(self, host: Host, feed: Feed, worker_counters: Sequence[memoryview]) -> None:
        self._host, self._feed, self._worker_counters = host, feed, worker_counters

    def collect(self) -> Iterator[Metric]:
        batches = CounterMetricFamily("loader_batches", "Batches built.", labels=["worker"])
        seconds = CounterMetricFamily(
            "loader_build_seconds", "Time spent building batches.", labels=["worker"]
        )
        for worker, cells in enumerate(self._worker_counters):
            batches.add_metric([str(worker)], cells[counters.BATCHES])
            seconds.add_metric([str(worker)], cells[counters.BUILD_NS] / 1e9)
        yield from (batches, seconds)
        yield GaugeMetricFamily("loader_workers", "Loader processes that are up.", self._feed.loaders)
        host = self._host
        yield GaugeMetricFamily(
            "loader_queued_permits", "Permits that wait for a worker.", host.backlog.queued
        )
        yield GaugeMetricFamily("loader_draining", "1 while the host is shutting down.", host.draining)
        restarts = sum(cells[counters.RESTARTS] for cells in self._worker_counters)
        for name, text, value in (
            ("restarts", "Loader processes that were replaced.", restarts),
            ("io_retries", "I/O errors of the data set that were retried.", self._feed.retries),
            ("probes", "Batches built only to see whether this host is still slow.", host.backlog.probes),
            ("sent_bytes", "Bytes of batches sent to ranks.", host.sent_bytes),
            ("dropped_messages", "Malformed or oversized messages, and refused keys.", host.dropped),
            ("permits_reissued", "Permits given to a second process of this host.", self._feed.reissued),
        ):
            yield CounterMetricFamily(f"loader_{name}", text, value)
