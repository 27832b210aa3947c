"""How long a rank waits for loaders, and what it says meanwhile."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from loader_workers.errors import Starved
from loader_workers.options import LoaderOptions

log = logging.getLogger("stoker")

_REMIND_SECONDS = 30.0
_SUSPENDED_SECONDS = 10.0


@dataclass(frozen=True)
class Timeouts:
    wait_seconds: float = LoaderOptions.wait_seconds
    """How long to wait for a loader host to answer, when there is no loader at all."""
    reissue_seconds: float = LoaderOptions.reissue_seconds
    """The least time that a loader has for a permit before a second loader gets it too."""
    stall_seconds: float = 600.0
    """How long to wait for any one batch."""
    hang_seconds: float = LoaderOptions.hang_seconds
    """How long a local loader may be stuck before it is replaced."""
    quiet_seconds: float = 5.0
    """How long a wait lasts before it is logged."""
    hedge: bool = LoaderOptions.hedge
    """Whether a second host may be asked before `reissue_seconds`."""

    @classmethod
    def of(cls, options: LoaderOptions, stall_seconds: float) -> "Timeouts":
        return cls(
            options.wait_seconds,
            options.reissue_seconds,
            stall_seconds,
            options.hang_seconds,
            hedge=options.hedge,
        )


class Wait:
    """One wait for `what`."""

    def __init__(self, what: object, timeouts: Timeouts, now: float) -> None:
        self._what, self._timeouts = what, timeouts
        self._start = self._alone_since = self._now = now
        self._remind = now + timeouts.quiet_seconds
        self._throttled, self._throttled_seconds = False, 0.0

    def advance(self, now: float, throttled: bool = False) -> float:
        """Returns the seconds waited so far.

        `throttled` time, in which a loader waits for a store's rate limit, has its own deadline elsewhere.
        """
        if (gap := now - self._now) > _SUSPENDED_SECONDS:  # Ctrl-Z or a scheduler paused the whole job
            self._start, self._alone_since = self._start + gap, self._alone_since + gap
        elif throttled:
            self._throttled_seconds, self._alone_since = self._throttled_seconds + gap, now
        self._now, self._throttled = now, throttled
        return now - self._start

    def check(self, alone: bool, describe_loaders: Callable[[], str]) -> None:
        """Raise `Starved` if the wait has lasted too long. `alone` says that there is no loader at all."""
        now, seconds, limit = self._now, self._now - self._start, None
        if not alone:
            self._alone_since = now
        if now - self._alone_since > self._timeouts.wait_seconds:
            limit = "--loaders.wait_seconds"
        elif seconds - self._throttled_seconds > self._timeouts.stall_seconds and not alone:
            limit = "--stall_timeout_seconds"
        if limit:
            raise Starved(
                f"gave up waiting for {self._what} after {seconds:.0f} s ({limit}): {describe_loaders()}"
            )
        if now >= self._remind:
            self._remind = now + _REMIND_SECONDS
            cause = "a store limits the rate of requests" if self._throttled else describe_loaders()
            log.warning(f"waiting for {self._what} for {seconds:.0f} s: {cause}")
