"""The HTTP server for `/metrics`, in ranks and loader hosts."""

import errno
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from loader_workers.client.feed import StreamStats
from loader_workers.errors import StokerError
from loader_workers.options import MetricsOptions


def family(
    name: str, text: str, value: Mapping[str, float] | float | None, label: str = "", **fixed: str
) -> Metric:
    """A counter if the name ends in `_total`, or else a gauge. With None it has no sample.

    A mapping gives a sample for each value of `label`. Every sample also has the `fixed` labels.
    """
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    metric = kind(name, text, labels=[*fixed, label] if label else [*fixed])
    if isinstance(value, Mapping):
        for key, each in value.items():
            metric.add_metric([*fixed.values(), key], float(each))
    elif value is not None:
        metric.add_metric([*fixed.values()], float(value))
    return metric


def cache_families(prefix: str, stats: Mapping[str, StreamStats], **fixed: str) -> Iterator[Metric]:
    """The metrics of `Cached` data sets. They have no sample until such a data set has been read."""
    used = {stream: one for stream, one in list(stats.items()) if one.cache_hits or one.cache_misses}
    hits = {stream: one.cache_hits for stream, one in used.items()}
    misses = {stream: one.cache_misses for stream, one in used.items()}
    size = max((one.cache_bytes for one in used.values()), default=None)
    yield family(f"{prefix}_cache_hits_total", "Examples read from a cache.", hits, "stream", **fixed)
    yield family(f"{prefix}_cache_misses_total", "Examples that a cache lacked.", misses, "stream", **fixed)
    yield family(f"{prefix}_cache_bytes", "The size of the caches on a loader's machine.", size, **fixed)


def serve_metrics(
    collector: Collector,
    options: MetricsOptions,
    default_port: int,
    offset: int = 0,
    status: Callable[[], bytes] | None = None,
    until: ExitStack | None = None,
) -> str:
    """Serve from a background thread, until the stack `until` closes or the process ends. Returns the URL.

    `status` gives JSON for `/status`: text and lists, which do not fit Prometheus labels.
    """
    registry = CollectorRegistry()
    registry.register(collector)
    ProcessCollector(registry=registry)
    ports = [default_port + offset, 0] if options.port is None else [options.port and options.port + offset]
    for port in ports:
        try:
            server, _ = start_http_server(port, options.host, registry)
            break
        except (OSError, OverflowError) as error:
            if port == ports[-1] or getattr(error, "errno", None) != errno.EADDRINUSE:
                raise StokerError(f"cannot serve metrics on {options.host}:{port}: {error}") from None
    if until:
        until.callback(server.server_close)
        until.callback(server.shutdown)
    metrics = server.get_app()

    def route(request: Any, respond: Any) -> Iterable[bytes]:
        if status and request["PATH_INFO"] == "/status":
            respond("200 OK", [("Content-Type", "application/json")])
            return [status()]
        assert metrics is not None
        return metrics(request, respond)

    server.set_app(route)
    host = socket.gethostname() if options.host in ("0.0.0.0", "::") else options.host
    return f"http://{f'[{host}]' if ':' in host else host}:{server.server_port}/metrics"
