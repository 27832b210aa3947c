"""Which permit goes to which loader, and when one is overdue. No socket or clock is in here.

A rank sees only its own permits, so ranks that each chose freely would crowd some loaders and leave
others idle. Instead a batch's number names its home, on which ranks that reach the same loaders
agree. A rank chooses only if the home already holds one of its permits, or has been slow.
"""

import bisect
import itertools
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from loader_workers.wire import Answer, Permit

_MARGIN = 4
"""An attempt is allowed this many times what its loader's record predicts."""
_WRITE_OFF = 8
"""After this many times its allowance an attempt counts as lost, and its loader may be asked again."""
_SHORTEST_SECONDS = 1e-3
"""Below this, build times say nothing about which loader will answer sooner."""
_MOST_PASSES = 32
"""So that a loader has its share again some time after a stall."""
_GOLDEN = 0x9E3779B97F4A7C15
"""2^64 over the golden ratio. Any run of its multiples, modulo 2^64, is spread evenly."""


@dataclass(eq=False, slots=True)
class Ticket:
    """A permit, from its release until its batch is taken."""

    permit: Permit
    open: bool = True
    waiting: bool = False
    """In line for a loader."""
    again: bool = False
    """A loader has failed it, so it has no home any more."""
    misses: int = 0
    holders: list["Loader"] = field(default_factory=list)
    answer: Answer | None = None
    memory: Any = None


@dataclass(eq=False, slots=True)
class Attempt:
    """One issue of a permit to one loader."""

    number: int
    ticket: Ticket
    loader: "Loader"
    issued: float
    allowance: float
    overdue: bool = False
    slot: Any = None


@dataclass(eq=False, slots=True)
class Loader:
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
    passes: int = 0
    """How many of its next permits are placed as if they had no home, because its last answer was slow."""
    queued_seconds: float = 0.0
    """How long that answer's permit waited in the host's line."""
    attempts: dict[int, Attempt] = field(default_factory=dict)
    lost: dict[int, Attempt] = field(default_factory=dict)
    """Written off, but their slots may still be written to."""

    def work_seconds(self) -> float:
        """For this rank's permits and one more."""
        return (len(self.attempts) + 1) * max(self.build_seconds, _SHORTEST_SECONDS) / self.workers

    def finish_seconds(self) -> float:
        return self.work_seconds() + (self.queued_seconds if self.passes else 0.0)


class Ledger:
    """The open permits of one rank, and the loaders that work on them."""

    def __init__(self, reissue_seconds: float, turn: int = 0) -> None:
        """`turn` decides between equally good loaders, so that ranks do not all pick the same."""
        self.loaders: dict[Hashable, Loader] = {}
        self.waiting: deque[Ticket] = deque()
        self.reissued = 0
        self._reissue_seconds = reissue_seconds
        self._turn = turn
        self._numbers = itertools.count()
        self._answer_seconds = 0.0  # the recent mean over all loaders, with the wait in their lines
        self._homes: list[Loader] = []
        self._home_ends: list[int] = []  # running totals of their workers

    def join(self, key: Hashable, workers: int, name: str = "") -> None:
        usual = min((loader.build_seconds for loader in self.loaders.values()), default=0.0)
        self.loaders[key] = Loader(key, name, workers, usual)
        self._homes = []

    def leave(self, key: Hashable) -> list[Attempt]:
        """Issue a dead loader's permits again. Returns its attempts, whose slots are now free."""
        loader = self.loaders.pop(key, None)
        if loader is None:
            return []
        self._homes = []
        for attempt in reversed(loader.attempts.values()):
            attempt.ticket.holders.remove(loader)
            if not attempt.ticket.holders or not attempt.overdue:
                self.reissued += self.retry(attempt.ticket)
        return [*loader.attempts.values(), *loader.lost.values()]

    def release(self, permit: Permit) -> Ticket:
        ticket = Ticket(permit, waiting=True)
        self.waiting.append(ticket)
        return ticket

    def retry(self, ticket: Ticket) -> bool:
        """Put an open ticket at the front of the line, unless it is in line already."""
        if not ticket.open or ticket.waiting:
            return False
        ticket.waiting = ticket.again = True
        self.waiting.appendleft(ticket)
        return True

    def issue(self, now: float) -> list[Attempt]:
        """Give each waiting permit to its home, or else to the loader that should finish it soonest."""
        if not self.loaders or not self.waiting:
            return []
        everyone = list(self.loaders.values())
        self._turn = turn = (self._turn + 1) % len(everyone)
        everyone = everyone[turn:] + everyone[:turn]
        prompt = [loader for loader in everyone if not loader.late]
        attempts = []
        for _ in range(len(self.waiting)):
            ticket = self.waiting.popleft()
            if not ticket.open:
                continue
            if home := self._free_home(ticket):
                attempts.append(self._attempt(ticket, home, now))
                continue
            # A second copy helps only on a loader that keeps up. If all are late, the batches are slow.
            able = (
                [one for one in prompt if one not in ticket.holders] if ticket.holders else prompt or everyone
            )
            if able:
                attempts.append(self._attempt(ticket, min(able, key=Loader.finish_seconds), now))
            else:
                self.waiting.append(ticket)
        return attempts

    def answered(
        self, key: Hashable, number: int, build_seconds: float, queued_seconds: float = 0.0
    ) -> Attempt | None:
        """End an attempt. If its ticket is still open, this is the first answer. None if unknown."""
        loader = self.loaders.get(key)
        if loader is None:
            return None
        attempt = loader.attempts.pop(number, None)
        if attempt is None:
            return loader.lost.pop(number, None)
        attempt.ticket.holders.remove(loader)
        loader.late = False
        if build_seconds and attempt.ticket.permit.task == "batch":
            self._record(loader, build_seconds, queued_seconds)
        return attempt

    def expire(self, now: float) -> None:
        """Put overdue permits back in line. Call it only after reading the answers that have come."""
        fastest = min((loader.build_seconds for loader in self.loaders.values()), default=0.0)
        for loader in self.loaders.values():
            if not loader.attempts:  # or one slow batch would keep it idle for good
                loader.build_seconds += 0.1 * (fastest - loader.build_seconds)
                loader.queued_seconds *= 0.9
            for attempt in reversed(list(loader.attempts.values())):
                ticket, age = attempt.ticket, now - attempt.issued
                if age > attempt.allowance and not attempt.overdue:
                    attempt.overdue = loader.late = True
                    ticket.misses += 1
                    self.reissued += self.retry(ticket)
                elif age > _WRITE_OFF * attempt.allowance:
                    loader.lost[attempt.number] = loader.attempts.pop(attempt.number)
                    loader.late = False
                    ticket.holders.remove(loader)
                    if not ticket.holders:
                        self.retry(ticket)

    def _free_home(self, ticket: Ticket) -> Loader | None:
        """Loaders are home to shares of the batches in proportion to their workers."""
        if ticket.again or ticket.permit.task != "batch":
            return None
        if not self._homes:
            self._homes = sorted(self.loaders.values(), key=lambda loader: loader.name)
            self._home_ends = list(itertools.accumulate(loader.workers for loader in self._homes))
        worker = (ticket.permit.number * _GOLDEN % 2**64) * self._home_ends[-1] >> 64
        home = self._homes[bisect.bisect(self._home_ends, worker)]
        if home.passes:
            home.passes -= 1
            return None
        return None if home.attempts or home.late else home

    def _record(self, loader: Loader, build_seconds: float, queued_seconds: float) -> None:
        if not loader.build_seconds:  # the first answer: the others are no faster for being silent
            for other in self.loaders.values():
                other.build_seconds = build_seconds
        weight = 0.2 if loader.measured else 1.0
        loader.build_seconds += weight * (build_seconds - loader.build_seconds)
        loader.measured, loader.queued_seconds = True, queued_seconds
        seconds = max(build_seconds + queued_seconds, _SHORTEST_SECONDS)
        usual = self._answer_seconds or seconds
        # No passes for ordinary variation, and many for a loader whose every batch would stall a rank.
        loader.passes = min(int((seconds / usual) ** 2 / 3), _MOST_PASSES)
        self._answer_seconds = usual + 0.1 * (seconds - usual)

    def _attempt(self, ticket: Ticket, loader: Loader, now: float) -> Attempt:
        expected = loader.work_seconds() + loader.build_seconds
        allowance = max(self._reissue_seconds, _MARGIN * expected) * 2 ** min(ticket.misses, 16)
        if ticket.permit.task != "batch":  # reads a whole data set, so only a death issues it again
            allowance = float("inf")
        attempt = Attempt(next(self._numbers), ticket, loader, now, allowance)
        loader.attempts[attempt.number] = attempt
        ticket.holders.append(loader)
        ticket.waiting = False
        return attempt
