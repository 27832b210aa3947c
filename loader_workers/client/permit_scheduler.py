"""Which permit goes to which loader, and when one is overdue. No socket or clock is in here.

A rank sees only its own permits, so ranks that each chose freely would crowd some loaders and leave
others idle. Instead a hash of the batch's number picks a preferred loader, on which all ranks that
reach the same loaders agree. A rank chooses by load only if that loader already holds one of its
permits, or has been slow. The permits of a partition go to the loader that has it open.
"""

import bisect
import itertools
import math
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from loader_workers.client.affinity import Affinity
from loader_workers.plan import partitioned
from loader_workers.protocol.messages import SCANS, Answer, Permit

_TIMEOUT_FACTOR = 4
"""An attempt times out after this many times its expected duration."""
_LOST_AFTER = 8
"""After this many times its timeout an attempt counts as lost, and its loader may be asked again."""
_PARTITION_PATIENCE = 12
"""A partition's permit gets this many times as long, since another loader would have to open it first."""
_SHORTEST_SECONDS = 1e-3
"""Below this, build times say nothing about which loader will answer sooner."""
_MAX_BACKOFF = 32
"""Bounded, so that a loader gets its share again some time after a stall."""
_GOLDEN = 0x9E3779B97F4A7C15
"""2^64 over the golden ratio. Any run of its multiples, modulo 2^64, is spread evenly."""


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


@dataclass(eq=False, slots=True)
class Attempt:
    """One try at a request, on one loader."""

    number: int
    request: Request
    loader: "Peer"
    issued: float
    timeout_seconds: float
    overdue: bool = False
    slot: Any = None


@dataclass(eq=False, slots=True)
class Peer:
    """A local loader, or a whole loader host."""

    key: Any
    name: str
    """The same on every rank."""
    workers: int
    build_seconds: float
    measured: bool = False
    """Until it is, `build_seconds` is borrowed from the others."""
    late: bool = False
    """It missed a deadline and has not been heard from since."""
    backoff: int = 0
    """How many of the next permits that prefer it are placed by load instead, after a slow answer."""
    queued_seconds: float = 0.0
    """How long that answer's permit waited in the host's queue."""
    attempts: dict[int, Attempt] = field(default_factory=dict)
    lost: dict[int, Attempt] = field(default_factory=dict)
    """Attempts that were given up. Their slots may still be written to."""

    def work_seconds(self) -> float:
        """For this rank's permits and one more."""
        return (len(self.attempts) + 1) * max(self.build_seconds, _SHORTEST_SECONDS) / self.workers

    def finish_seconds(self) -> float:
        return self.work_seconds() + (self.queued_seconds if self.backoff else 0.0)


class PermitScheduler:
    """The open permits of one rank, and the loaders that work on them."""

    def __init__(self, reissue_seconds: float, tie_break: int = 0) -> None:
        """`tie_break` decides between equally good loaders, so that ranks do not all pick the same."""
        self.loaders: dict[Hashable, Peer] = {}
        self.waiting: deque[Request] = deque()
        self.reissued = 0
        self._reissue_seconds = reissue_seconds
        self._tie_break = tie_break
        self._numbers = itertools.count()
        self._answer_seconds = 0.0  # the recent mean over all loaders, with the wait in their queues
        self._sorted: list[Peer] = []
        self._worker_totals: list[int] = []  # running totals of their workers
        self._affinity = Affinity()

    def join(self, key: Hashable, workers: int, name: str = "", address: str = "") -> None:
        """Only a local loader has an `address`, which its replacement will have too."""
        self._affinity.join(key, workers, address or name, local=bool(address))
        usual = min((loader.build_seconds for loader in self.loaders.values()), default=0.0)
        self.loaders[key] = Peer(key, name, workers, usual)
        self._sorted = []

    def leave(self, key: Hashable) -> list[Attempt]:
        """Issue a dead loader's permits again. Returns its attempts, whose slots are now free."""
        loader = self.loaders.pop(key, None)
        if loader is None:
            return []
        self._sorted = []
        self._affinity.leave(key)
        for attempt in reversed(loader.attempts.values()):
            attempt.request.holders.remove(loader)
            if not attempt.request.holders or not attempt.overdue:
                self.reissued += self.retry(attempt.request)
        attempts = [*loader.attempts.values(), *loader.lost.values()]
        loader.attempts, loader.lost = {}, {}  # or the cycle would keep their slots until the next collection
        return attempts

    def release(self, permit: Permit) -> Request:
        request = Request(permit, waiting=True)
        self.waiting.append(request)
        return request

    def retry(self, request: Request) -> bool:
        """Put an open request at the front of the queue, unless it is queued already."""
        if not request.open or request.waiting:
            return False
        request.waiting = request.retried = True
        self.waiting.appendleft(request)
        return True

    def issue(self, now: float) -> list[Attempt]:
        """Give each waiting permit to its preferred loader, or else to the one that should finish first."""
        if not self.loaders or not self.waiting:
            return []
        everyone = list(self.loaders.values())
        self._tie_break = tie_break = (self._tie_break + 1) % len(everyone)
        everyone = everyone[tie_break:] + everyone[:tie_break]
        on_time = [loader for loader in everyone if not loader.late]
        late = [loader.key for loader in everyone if loader.late]
        attempts = []
        for _ in range(len(self.waiting)):
            request = self.waiting.popleft()
            if not request.open:
                continue
            in_partition = request.permit.plan == partitioned.KIND and not request.holders
            if in_partition or request.only is not None:
                key = self._affinity.loader_for(request.permit, late) if in_partition else request.only
                if loader := self.loaders.get(key):
                    attempts.append(self._attempt(request, loader, now))
                else:
                    self.waiting.append(request)
                continue
            if preferred := self._preferred_if_idle(request):
                attempts.append(self._attempt(request, preferred, now))
                continue
            # A second copy helps only on a loader that keeps up. If all are late, the batches are slow.
            candidates = (
                [one for one in on_time if one not in request.holders]
                if request.holders
                else on_time or everyone
            )
            if candidates:
                attempts.append(self._attempt(request, min(candidates, key=Peer.finish_seconds), now))
            else:
                self.waiting.append(request)
        return attempts

    def awaits(self, key: Hashable, number: int) -> bool:
        """Whether this attempt is still with this loader."""
        return key in self.loaders and number in self.loaders[key].attempts

    def answered(
        self, key: Hashable, number: int, build_seconds: float, queued_seconds: float = 0.0
    ) -> Attempt | None:
        """End an attempt. If its request is still open, this is the first answer. None if unknown."""
        loader = self.loaders.get(key)
        if loader is None:
            return None
        attempt = loader.attempts.pop(number, None)
        if attempt is None:
            return loader.lost.pop(number, None)
        attempt.request.holders.remove(loader)
        loader.late = False
        if (
            attempt.request.timeouts
            and attempt.request.open
            and attempt.request.permit.plan == partitioned.KIND
        ):
            self._affinity.move(attempt.request.permit, key)
        if build_seconds and attempt.request.only is None and attempt.request.permit.task == "batch":
            self._record(loader, build_seconds, queued_seconds)
        return attempt

    def expire(self, now: float) -> None:
        """Queue overdue permits again. Call it only after reading the answers that have come."""
        fastest = min((loader.build_seconds for loader in self.loaders.values()), default=0.0)
        for loader in self.loaders.values():
            if not loader.attempts:  # or one slow batch would keep it idle for good
                loader.build_seconds += 0.1 * (fastest - loader.build_seconds)
                loader.queued_seconds *= 0.9
            for attempt in reversed(list(loader.attempts.values())):
                request, age = attempt.request, now - attempt.issued
                if age > attempt.timeout_seconds and not attempt.overdue:
                    attempt.overdue = loader.late = True
                    request.timeouts += 1
                    self.reissued += self.retry(request)
                elif age > _LOST_AFTER * attempt.timeout_seconds:
                    loader.lost[attempt.number] = loader.attempts.pop(attempt.number)
                    loader.late = False
                    request.holders.remove(loader)
                    if not request.holders:
                        self.retry(request)

    def _preferred_if_idle(self, request: Request) -> Peer | None:
        """Each loader is preferred by a share of the batches in proportion to its workers."""
        if request.retried or request.permit.task != "batch":
            return None
        if not self._sorted:
            self._sorted = sorted(self.loaders.values(), key=lambda loader: loader.name)
            self._worker_totals = list(itertools.accumulate(loader.workers for loader in self._sorted))
        worker = (request.permit.number * _GOLDEN % 2**64) * self._worker_totals[-1] >> 64
        preferred = self._sorted[bisect.bisect(self._worker_totals, worker)]
        if preferred.backoff:
            preferred.backoff -= 1
            return None
        return None if preferred.attempts or preferred.late else preferred

    def _record(self, loader: Peer, build_seconds: float, queued_seconds: float) -> None:
        if not loader.build_seconds:  # the first answer: assume the same speed of the others
            for other in self.loaders.values():
                other.build_seconds = build_seconds
        weight = 0.2 if loader.measured else 1.0
        loader.build_seconds += weight * (build_seconds - loader.build_seconds)
        loader.measured, loader.queued_seconds = True, queued_seconds
        seconds = max(build_seconds + queued_seconds, _SHORTEST_SECONDS)
        usual = self._answer_seconds or seconds
        # No backoff for ordinary variation, and a long one for a loader whose every batch would stall a rank.
        loader.backoff = min(int((seconds / usual) ** 2 / 3), _MAX_BACKOFF)
        self._answer_seconds = usual + 0.1 * (seconds - usual)

    def _attempt(self, request: Request, loader: Peer, now: float) -> Attempt:
        in_partition = request.permit.plan == partitioned.KIND
        is_fixed = request.only is not None or (in_partition and self._affinity.is_local(loader.key))
        if is_fixed or request.permit.task in SCANS:  # only a death issues it again
            timeout_seconds = math.inf
        else:
            expected = loader.work_seconds() + loader.build_seconds
            backoff = 2 ** min(request.timeouts, 16) * (_PARTITION_PATIENCE if in_partition else 1)
            timeout_seconds = max(self._reissue_seconds, _TIMEOUT_FACTOR * expected) * backoff
        attempt = Attempt(next(self._numbers), request, loader, now, timeout_seconds)
        loader.attempts[attempt.number] = attempt
        request.holders.append(loader)
        request.waiting = False
        return attempt
