"""A queue whose batches come out on the device."""

from collections.abc import Callable, Iterator
from typing import Any

from loader_workers.client.feed import Feed
from loader_workers.client.ordered_queue import OrderedQueue
from loader_workers.client.permit_scheduler import Request
from loader_workers.protocol.messages import Permit
from trainer.data.skipped import SkippedExamples
from trainer.ranks.device import Device


class DeviceQueue(OrderedQueue):
    """On a GPU, it starts copying the next batch while the current one is in use."""

    def __init__(
        self,
        feed: Feed,
        permits: Iterator[Permit | None],
        size: Callable[[], int],
        device: Device,
        skipped: SkippedExamples,
    ) -> None:
        super().__init__(feed, permits, size)
        self.feed = feed
        self._device, self._skipped = device, skipped
        self._prefetched: dict[Request, Callable[[], Any]] = {}

    def wait_for_next(self) -> None:
        self.feed.wait(self.requests[0])

    def take(self) -> tuple[Permit, Any]:
        """The next permit and its batch, which is None if all its examples were skipped."""
        request = self.get()
        receive = self._prefetched.pop(request, None) or self._start_copy(request)
        assert request.answer is not None
        if request.answer.skipped:
            self._skipped.add((request.permit.stream, example) for example in request.answer.skipped)
        if self._device.cuda and self.requests and self.requests[0].memory is not None:
            self._prefetched[self.requests[0]] = self._start_copy(self.requests[0])
        return request.permit, receive()

    def _start_copy(self, request: Request) -> Callable[[], Any]:
        return self._device.send(self.feed.unpack(request))
