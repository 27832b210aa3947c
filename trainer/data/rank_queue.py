"""A rank's queue of one stream's batches."""

from collections.abc import Callable, Iterator
from typing import Any

from loader_workers.client.device_queue import DeviceQueue
from loader_workers.client.feed import Feed
from loader_workers.protocol.messages import Permit
from trainer.data.skipped import SkippedExamples
from trainer.ranks.device import Device


class RankQueue(DeviceQueue):
    """It also records the examples that loaders skipped."""

    def __init__(
        self,
        feed: Feed,
        permits: Iterator[Permit | None],
        size: Callable[[], int],
        device: Device,
        skipped: SkippedExamples,
    ) -> None:
        super().__init__(feed, permits, size, device.copier)
        self._skipped = skipped

    def take(self) -> tuple[Permit, Any]:
        """The next permit and its batch, which is None if all its examples were skipped."""
        request = self.get()
        batch = self.batch_of(request)
        if request.answer and request.answer.skipped:
            self._skipped.add((request.permit.stream, example) for example in request.answer.skipped)
        return request.permit, batch
