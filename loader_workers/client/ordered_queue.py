"""The bounded, ordered queue: a semaphore whose permits each name their batch."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from loader_workers.client.device_copy import Copier
from loader_workers.client.feed import DEEP_QUEUE, Feed
from loader_workers.fleet.peers import Request
from loader_workers.protocol.messages import Permit


def refill_level(size: int) -> int:
    """A deep queue waits until it is a quarter empty. Permits cost far less in bulk."""
    return size - size // 4 if size >= DEEP_QUEUE else size


class OrderedQueue:
    """Hands over batches in the order of their permits, with at most `size()` asked for and not taken.

    `permits` gives None while its next permit is not known yet.
    """

    def __init__(
        self,
        feed: Feed,
        permits: Iterator[Permit | None],
        size: Callable[[], int],
        copier: Copier | None = None,
    ) -> None:
        """With no `copier`, batches stay on the CPU."""
        self.feed, self.size = feed, size
        self.capacity = 0
        """What `size` gave when the queue was last filled."""
        self.requests: deque[Request] = deque()
        self._permits, self._copier = permits, copier
        self._ahead: tuple[Request, Callable[[], Any]] | None = None  # a copy that was started early
        if copier:
            feed.pin = copier.pin
        self._refill_at = 0

    def fill(self) -> None:
        size = self.capacity = self.size()
        self._refill_at = refill_level(size)
        while len(self.requests) < size and (permit := next(self._permits, None)):
            self.requests.append(self.feed.release(permit))
        self.feed.flush(size // 2)

    def top_up(self) -> None:
        """Like `fill`, but only from the `refill_level` down."""
        if len(self.requests) <= self._refill_at:
            self.fill()

    def get(self) -> Request:
        """Wait for the next batch, take it, and release its permit."""
        if not self.requests:
            self.fill()
        if self.requests[0].answer is None:
            self.feed.wait(self.requests[0])
        request = self.requests.popleft()
        self.top_up()
        return request

    def batch_of(self, request: Request) -> Any:
        """The batch of the request that has just been taken. A large batch is copied one ahead."""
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

    def ready(self) -> int:
        """Batches that have arrived."""
        return sum(request.answer is not None for request in tuple(self.requests))

    def close(self) -> None:
        """Give up the batches that were asked for."""
        self._ahead = None
        while self.requests:
            request = self.requests.pop()
            request.open, request.memory = False, None


def _size(request: Request) -> int:
    return request.answer.size if request.answer else 0
