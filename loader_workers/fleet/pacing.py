"""How fast each loader is, and whether a batch will still come in time.

There are two signs of slowness. A host reports its time for a batch, from which `slowdowns` follows. And the
rank times every loader's answers, from which `Peer.build_seconds` and `Peer.backoff` follow.
To hedge is to give a permit to a second host before the permit is overdue.
"""

from collections.abc import Hashable, Iterable, Mapping

from loader_workers.fleet.peers import SHORTEST_SECONDS, Attempt, Peer, Request

_SLOW = 1.5
"""A host that takes this many times as long as the usual host gets fewer permits."""
_NOTICEABLE_SECONDS = 0.02
"""A host that answers within this is never slow, since such times vary with what else a machine does."""
_MARGIN = 2
"""A slow host gets a permit only if the batch is not needed for this many times its answer time."""
_HEDGE_AFTER, _LEAST_HEDGE_SECONDS = 1.75, 0.1
"""A second host may be asked after this many times the usual round trip, and no sooner than this."""
_HEDGE_ALL = 2
"""From this slowdown on, every permit that a host would answer too late is hedged."""
_MAX_HEDGES, _HEDGES_PER_ANSWER = 8.0, 0.02
"""The budget for hedges that the first host wins anyway, as it does if the batch is slow on every host."""
_MAX_BACKOFF = 32
"""The bound on `Peer.backoff`, so that a loader gets its share again some time after a stall."""


class Pacing:
    def __init__(self, loaders: Mapping[Hashable, Peer]) -> None:
        self._loaders = loaders
        self._slow: dict[tuple[str, bool], dict[Peer, float]] = {}
        self._leads: dict[str, float] = {}  # by stream: seconds from issuing a permit to taking its batch
        self._trips: dict[str, float] = {}  # by stream: seconds from issuing a permit to reading its answer
        self._answer_seconds = 0.0  # the recent mean over all loaders, with the wait in their queues
        self._hedges = _MAX_HEDGES

    def forget(self) -> None:
        """Clear the cache of `slow`. Call this after a change to the loaders, or to their reports."""
        self._slow.clear()

    def slow(self, stream: str, waits: bool = True) -> dict[Peer, float]:
        """The result of `slowdowns`, cached until the next `forget`."""
        if (stream, waits) not in self._slow:
            self._slow[stream, waits] = self.slowdowns(stream, waits)
        return self._slow[stream, waits]

    def slowdowns(self, stream: str, waits: bool = False) -> dict[Peer, float]:
        """Each slow host, and how many times as long as the usual host it takes for a batch.

        With `waits`, the time that a permit waits in the host's queue counts too.
        """
        peers = [one for one in list(self._loaders.values()) if not one.draining]
        reported = {one: one.paces[stream] + waits * one.wait_seconds for one in peers if stream in one.paces}
        if not reported:
            return {}
        measured = {one: one.build_seconds for one in peers if one.measured and not one.paces}
        usual = max(_lower_quartile((measured | reported).items()), _NOTICEABLE_SECONDS / _SLOW)
        return {one: seconds / usual for one, seconds in reported.items() if seconds >= _SLOW * usual}

    def too_slow(self, stream: str) -> list[Peer]:
        """The slow hosts whose batches would come after they are needed."""
        lead = self._leads.get(stream, 0.0)
        return [one for one in self.slow(stream) if _MARGIN * (one.paces[stream] + one.wait_seconds) > lead]

    def answered(self, attempt: Attempt, build_seconds: float, queued_seconds: float, now: float) -> None:
        """Learn from a batch that has come. Round trips and hedges count only a request's first answer."""
        self._time_loader(attempt.loader, build_seconds, queued_seconds)
        request, stream, hedged = attempt.request, attempt.request.permit.stream, attempt.request.hedged
        if not request.open:
            return
        trip, usual = now - attempt.issued, self._trips.get(stream)
        self._trips[stream] = trip if usual is None else usual + 0.1 * (min(trip, 3 * usual) - usual)
        refund = _HEDGES_PER_ANSWER if hedged in (None, attempt.loader) else 1
        self._hedges = min(_MAX_HEDGES, self._hedges + refund)
        if hedged and hedged in request.holders:  # the second host has won
            hedged.late = True
            if hedged not in self.slow(stream):  # a host's report cannot show that its link is slow
                hedged.backoff = _MAX_BACKOFF // 4

    def forgive_idle_loaders(self) -> None:
        """Move idle loaders' times toward the fastest, or one slow batch would keep a loader idle."""
        fastest = min((loader.build_seconds for loader in self._loaders.values()), default=0.0)
        for loader in self._loaders.values():
            if not loader.attempts:
                loader.build_seconds += 0.1 * (fastest - loader.build_seconds)
                loader.queued_seconds *= 0.9

    def taken(self, request: Request, now: float) -> None:
        """Update the stream's lead. It may grow only slowly, since a pause or a late batch inflates it."""
        if request.issued is not None:
            lead, stream = now - request.issued, request.permit.stream
            before = self._leads.get(stream, 2 * self._trips.get(stream, 0.0))
            self._leads[stream] = min(lead, 1.05 * before + 1e-3)

    def should_hedge(self, attempt: Attempt, now: float) -> bool:
        """Whether to ask a second host now. Any later, and its batch might not come in time either."""
        stream, age, host = attempt.request.permit.stream, now - attempt.issued, attempt.loader
        lead = self._leads.get(stream, 0.0)
        is_very_slow = self.slow(stream, waits=False).get(host, 0) >= _HEDGE_ALL
        if is_very_slow and host.paces[stream] + host.wait_seconds > max(lead, age, _LEAST_HEDGE_SECONDS):
            return True
        trip = self._trips.get(stream)
        if trip is None or self._hedges < 1:
            return False
        expected = _HEDGE_AFTER * trip + (0.0 if host in self.slow(stream) else host.wait_seconds)
        if age < max(_LEAST_HEDGE_SECONDS, expected, lead - 3 * max(trip, _LEAST_HEDGE_SECONDS)):
            return False
        self._hedges -= 1
        return True

    def _time_loader(self, loader: Peer, build_seconds: float, queued_seconds: float) -> None:
        if not loader.build_seconds:  # the first answer of all: assume that the other loaders are as fast
            for other in self._loaders.values():
                other.build_seconds = build_seconds
        weight = 0.2 if loader.measured else 1.0
        loader.build_seconds += weight * (build_seconds - loader.build_seconds)
        loader.measured, loader.queued_seconds = True, queued_seconds
        seconds = max(build_seconds + queued_seconds, SHORTEST_SECONDS)
        usual = self._answer_seconds or seconds
        # No backoff for ordinary variation, and a long one for a loader whose every batch would stall a rank.
        loader.backoff = min(int((seconds / usual) ** 2 / 3), _MAX_BACKOFF)
        self._answer_seconds = usual + 0.1 * (seconds - usual)


def _lower_quartile(seconds: Iterable[tuple[Peer, float]]) -> float:
    """The lower quartile of the times, weighted by workers: a healthy host's time, even if most are slow."""
    ordered = sorted(seconds, key=lambda pair: pair[1])
    left = sum(peer.workers for peer, _ in ordered) / 4
    for peer, value in ordered:
        if (left := left - peer.workers) <= 0:
            return value
    raise AssertionError("there is no loader")
