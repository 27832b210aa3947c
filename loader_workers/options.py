"""The options of loaders and loader hosts. Their docstrings are `--help` and docs/reference/options.md."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class LoaderOptions:
    """The loaders.

    Args:
        local: Loader processes on each trainer host. Default: as many as keep the ranks fed, within the
            cores and the memory; or 0 when connecting. With 0 and nothing to connect to, each rank
            builds its batches itself.
        connect: Loader hosts, as tcp://HOST:PORT with commas between. A name means all its addresses.
        wait_seconds: With no loader left, save and give up after this long.
        reissue_seconds: The least time after which a batch is overdue, and another loader is asked.
        hang_seconds: A loader that is stopped, or stuck on one batch, is replaced after this long.
        skip_examples: How many failing examples to leave out before the run ends.
        check_batches: Refuse a resume or a loader host if a known batch comes out different. Give false,
            for one start, after a deliberate change to the data's code or to a sampler's settings.
        hedge: Ask a second loader host for a batch that seems about to be late, before it is overdue.
    """

    local: int | None = None
    connect: str | list[str] | None = None
    wait_seconds: float = 300.0
    reissue_seconds: float = 5.0
    hang_seconds: float = 30.0
    skip_examples: int = 0
    check_batches: bool = True
    hedge: bool = True

    @property
    def addresses(self) -> list[str]:
        listed = self.connect.split(",") if isinstance(self.connect, str) else self.connect or []
        return [address.strip() for address in listed if address.strip()]


@dataclass(frozen=True)
class MetricsOptions:
    """Prometheus metrics.

    Args:
        port: Serve /metrics here, plus the local rank; 0 takes any free port. Default: 9400 on
            ranks and 9500 on loader hosts, or any free port if that is taken.
        host: The address to listen on.
    """

    port: int | None = None
    host: str = "127.0.0.1"


@dataclass(frozen=True)
class HostOptions:
    """A loader host.

    Args:
        bind: Where ranks connect, as tcp://HOST:PORT. Port 0 takes any free one.
        workers: Loader processes. Default: one for each core, within a container's CPU quota.
        keys: The folder that `stoker keygen` made. Only ranks that hold the key are then served.
        insecure: Serve beyond loopback without keys.
        data_port: A second port, for large batches. The host tells it to the ranks. Default: any free port.
    """

    bind: str = "tcp://127.0.0.1:5555"
    workers: int | None = None
    keys: Path | None = None
    insecure: bool = False
    loaders: LoaderOptions = field(default_factory=LoaderOptions)
    metrics: MetricsOptions = field(default_factory=MetricsOptions)
    data_port: int = 0
