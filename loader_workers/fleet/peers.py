"""What a rank knows of its loaders, and of the permits that they hold."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from loader_workers.protocol.messages import NORMAL, Answer, Permit

SHORTEST_SECONDS = 1e-3
"""Below this, build times say nothing about which loader will answer sooner."""


@dataclass(eq=False, slots=True)
class Request:
    """A permit, from its release until its batch is taken."""

    permit: Permit
    open: bool = True
    """Neither answered nor cancelled."""
    waiting: bool = False
    """Queued, to be given to a loader."""
    retried: bool = False
    """A loader has failed it, so it has no preferred loader any more."""
    timeouts: int = 0
    holders: list["Peer"] = field(default_factory=list)
    answer: Answer | None = None
    memory: Any = None
    only: Hashable = None
    """The key of the one loader that may have it, as for a `DataLoader`'s worker. It then never times out."""
    priority: int = NORMAL
    issued: float | None = None
    """When it was first given to a loader."""
    hedged: "Peer | None" = None
    """The host that seemed too slow, for which a second host was asked."""


@dataclass(eq=False, slots=True)
class Attempt:
    """One try at a request, on one loader."""

    number: int
    request: Request
    loader: "Peer"
    issued: float
    timeout_seconds: float
    overdue: bool = False
    cancelled: bool = False
    slot: Any = None
    excused: float = 0.0
    """When its loader was last seen waiting for a store's rate limit. Its timeout counts from then."""


@dataclass(eq=False, slots=True)
class Peer:
    """A local loader, or a whole loader host."""

    key: Any
    name: str
    """The same on every rank."""
    workers: int
    build_seconds: float
    remote: bool = False
    measured: bool = False
    """Until it is, `build_seconds` is borrowed from the others."""
    late: bool = False
    """It missed a deadline and has not been heard from since."""
    backoff: int = 0
    """How many of the next permits that prefer it are placed by load instead, after a slow answer."""
    queued_seconds: float = 0.0
    """How long that answer's permit waited in the host's queue."""
    paces: dict[str, float] = field(default_factory=dict)
    wait_seconds: float = 0.0
    """This and `paces` are from a host's latest `Status`."""
    draining: bool = False
    """It gets no more permits."""
    next_probe: float = 0.0
    attempts: dict[int, Attempt] = field(default_factory=dict)
    lost: dict[int, Attempt] = field(default_factory=dict)
    """Attempts that were given up. Their slots may still be written to."""

    def work_seconds(self) -> float:
        """For this rank's permits and one more."""
        return (len(self.attempts) + 1) * max(self.build_seconds, SHORTEST_SECONDS) / self.workers

    def finish_seconds(self) -> float:
        return self.work_seconds() + (self.queued_seconds if self.backoff else 0.0)
