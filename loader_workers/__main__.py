"""`python -m loader_workers JOB --bind tcp://HOST:PORT --workers N`: run a loader host."""

import logging
import math
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch

from loader_workers.client.admission import comparable
from loader_workers.client.open_feed import open_feed
from loader_workers.client.socket_feed import SocketFeed
from loader_workers.command_line.job_function import JobFunction
from loader_workers.command_line.parsing import OptionParser
from loader_workers.command_line.user_options import UserOptions
from loader_workers.credentials import HidingFormatter, hide
from loader_workers.errors import StokerError, explain
from loader_workers.fleet.waiting import Timeouts
from loader_workers.host.metrics import DEFAULT_PORT, HostCollector
from loader_workers.host.service import Host, endpoint_for
from loader_workers.metrics import serve_metrics
from loader_workers.options import HostOptions, LoaderOptions, MetricsOptions
from loader_workers.protocol import messages
from loader_workers.protocol.keys import Keys
from loader_workers.resources import cores
from loader_workers.server.collate import own_collate
from loader_workers.server.local import LocalLoaders
from loader_workers.spec import DataSpec, Stream

log = logging.getLogger("stoker")


def configure(arguments: Sequence[str]) -> tuple[DataSpec, HostOptions]:
    given = UserOptions(arguments)
    parser = OptionParser(prog="python -m loader_workers JOB [--config FILE]", description=str(__doc__))
    known = parser.add_dataclass(HostOptions)
    function = JobFunction(given.job_name("lm" if given.wants_help else None))
    if given.wants_help:
        function.add_to(parser)
        print(hide(parser.format_help()), end="")
        sys.exit(0)
    function.refuse_missing_secrets(job_options := given.values(function.keys))
    named = function.call(job_options)
    if hasattr(named.job, "all_streams"):
        spec, shared = named.data_spec(), named.job.option_names()
    else:
        spec, shared = DataSpec({"train": _stream_of(named.job)}, named.name), []
    given.refuse_unknown([*known, *function.keys], shared)
    if shared:  # a run's config file gives the ranks' metrics port, and they may be on this machine
        given.file.pop("metrics.port", None)
        (given.file.get("metrics") or {}).pop("port", None)
    values = parser.parse(given.values(known)).as_dict()
    sections = {"loaders": LoaderOptions(**values["loaders"]), "metrics": MetricsOptions(**values["metrics"])}
    options = HostOptions(**{**values, **sections})
    if options.workers is not None and options.workers < 1:
        raise StokerError(f"--workers must be at least 1, not {options.workers}")
    if not 0 <= options.data_port < 1 << 16:
        raise StokerError(f"--data_port must be from 0 to 65535, not {options.data_port}")
    return spec, options


def _stream_of(data: Any) -> Stream:
    """A host for `BatchQueue` or `DataLoader` is given a function that returns a data set or a loader."""
    if isinstance(data, torch.utils.data.DataLoader):
        return Stream(lambda: data.dataset, own_collate(data))
    return Stream(lambda: data)


def serve(spec: DataSpec, options: HostOptions) -> None:
    keys = Keys.read(options.keys.expanduser(), "loader") if options.keys else None
    endpoint = endpoint_for(options.bind, guarded=bool(keys) or options.insecure)
    workers = options.workers or cores()
    with ExitStack() as stack:
        feed = open_feed(
            stack, spec, Timeouts.of(options.loaders, stall_seconds=math.inf), workers=workers, keys=keys
        )
        assert isinstance(feed, SocketFeed) and isinstance(feed.local, LocalLoaders)
        streams = feed.describe()
        feed.expect(comparable(streams))  # a new supervisor opens the data again, and it may have changed
        hello = messages.Hello(messages.PROTOCOL, "", workers, spec.job, dict(spec.options), streams)
        host = Host(feed, hello, endpoint, keys, options.data_port)
        url = serve_metrics(
            HostCollector(host, feed, feed.local.worker_counters), options.metrics, DEFAULT_PORT
        )
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        for number in signal.SIGTERM, signal.SIGINT, *[signal.SIGHUP] * (not under_nohup):
            signal.signal(number, lambda *_: setattr(host, "draining", True))
        log.info(f"serving {spec.job} on {host.endpoint} with {workers} workers; metrics at {url}")
        host.serve()
        log.info("drained")


def main(arguments: Sequence[str]) -> int:
    (handler := logging.StreamHandler()).setFormatter(HidingFormatter())
    logging.basicConfig(handlers=[handler])
    log.setLevel(logging.INFO)
    try:
        serve(*configure(arguments))
    except Exception as error:
        log.error(f"error: {explain(error)}")
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return os.EX_OK


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
