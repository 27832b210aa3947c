"""Tells each rank how this host is doing for its run, whenever that changes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from loader_workers.protocol.messages import Status

_UNREAD_LIMIT = 64
"""A rank that sends nothing may not be reading, and statuses must not fill its socket's queue."""
_DRAINING = Status({}, draining=True)


@dataclass(slots=True)
class _Subscriber:
    run: str
    sent: Status | None = None
    unread: int = 0


class Subscribers:
    def __init__(self, send: Callable[[bytes, Status], object]) -> None:
        self._send = send
        self._ranks: dict[bytes, _Subscriber] = {}
        self._statuses: Mapping[str, Status] = {}
        self._draining = False

    def heard_from(self, peer: bytes, run: str) -> None:
        subscriber = self._ranks.get(peer) or self._ranks.setdefault(peer, _Subscriber(run))
        subscriber.unread = 0
        self._update(peer, subscriber)

    def publish(self, statuses: Mapping[str, Status]) -> None:
        """Send each rank its run's status if that has changed. Ranks of runs with no status are forgotten."""
        before, self._statuses = self._statuses, statuses
        if statuses != before:
            self._ranks = {peer: one for peer, one in self._ranks.items() if one.run in statuses}
            self._update_all()

    def announce_drain(self) -> None:
        self._draining = True
        self._update_all()

    def _update_all(self) -> None:
        for peer, subscriber in self._ranks.items():
            self._update(peer, subscriber)

    def _update(self, peer: bytes, subscriber: _Subscriber) -> None:
        status = _DRAINING if self._draining else self._statuses.get(subscriber.run)
        if status and status is not subscriber.sent and subscriber.unread < _UNREAD_LIMIT:
            subscriber.sent, subscriber.unread = status, subscriber.unread + 1
            self._send(peer, status)
