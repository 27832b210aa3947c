"""An ordered queue whose batches come out unpacked, and on a device."""

from collections.abc import Callable, Iterator
from typing import Any

from loader_workers.client.device_copy import Copier
from loader_workers.client.feed import Feed
from loader_workers.client.ordered_queue import OrderedQueue
from loader_workers.fleet.peers import Request
from loader_workers.protocol.messages import Permit


class DeviceQueue(OrderedQueue):
    """The copy of a large batch to the GPU starts while the batch before it is in use."""

    def __init__(
        self, feed: Feed, permits: Iterator[Permit | None], size: Callable[[], int], copier: Copier | None
    ) -> None:
        """With no `copier`, batches stay on the CPU."""
        super().__init__(feed, permits, size)
        self.feed, self._copier = feed, copier
        if copier:
            feed.pin = copier.pin
        self._ahead: tuple[Request, Callable[[], Any]] | None = None  # a copy that was started early

    def batch_of(self, request: Request) -> Any:
        """The batch of the request that has just been taken from the queue."""
        copier = self._copier
        if not copier:
            return self.feed.unpack(request)
        ahead, self._ahead = self._ahead, None
        if ahead and ahead[0] is request:
            batch = ahead[1]()
        else:
            batch = copier.copy(self.feed.unpack(request), _size(request))
        if self.requests and copier.copies_ahead(_size(request)):
            upcoming = self.requests[0]
            if upcoming.answer is None:
                self.feed.flush(0)  # it may have arrived without having been read
            if upcoming.memory is not None:
                self._ahead = upcoming, copier.start(self.feed.unpack(upcoming))
        return batch

    def close(self) -> None:
        super().close()
        self._ahead = None


def _size(request: Request) -> int:
    return request.answer.size if request.answer else 0
