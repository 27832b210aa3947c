"""Asks for the batches of one rank's partitions, before it is known which steps they will be in."""

import heapq
from collections.abc import Mapping, Sequence

from loader_workers.client.feed import Feed
from loader_workers.errors import Starved, StokerError
from loader_workers.fleet.peers import Request
from loader_workers.plan.partitioned import BatchId, PartitionedCursor
from loader_workers.protocol.messages import Answer, Report, decode_record
from loader_workers.protocol.nest import Malformed
from loader_workers.reader.permits import PartitionPermits

_Received = tuple[BatchId, bytes, int, int, str]
"""A batch with its `Report`, the sizes of its tree and its memory, and its error if it failed."""


class Prefetcher:
    def __init__(
        self,
        feed: Feed,
        permits: PartitionPermits,
        partitions: Mapping[int, int],
        cursor: PartitionedCursor,
    ) -> None:
        """`partitions` maps the plan's numbers of this rank's partitions to the source's."""
        self.requests: dict[BatchId, Request] = {}
        """The requests that are released, and not yet dealt into a step."""
        self._feed, self._permits, self._partitions = feed, permits, partitions
        self._awaited: dict[BatchId, Request] = {}
        self._arrivals: list[_Received] = []
        start, is_exact = cursor.position, permits.marks and permits.layout.order > 1
        self._bookmarks = {(start.epoch, partition): data for partition, data in cursor.bookmarks.items()}
        # A loader that reads up to the cursor again must arrive at the same rows.
        self._marks = {
            BatchId(start.epoch, start.next_number(partition), partition): mark
            for partition, mark in cursor.marks.items()
            if is_exact
        }
        self._epoch = start.epoch
        self._next = {  # for each partition that may have another batch
            (start.epoch, partition): start.next_number(partition)
            for partition in partitions
            if partition not in start.dry
        }
        self._order: list[BatchId] = []
        self._sort()

    def release_next(self, last_epoch: int, published: Mapping[str, float]) -> bool:
        """Ask for the next batch in the plan's order. False if there is none up to `last_epoch`."""
        while True:
            if not self._order:
                if self._epoch >= last_epoch or not self._partitions:
                    return False
                self._begin(self._epoch + 1)
            batch = heapq.heappop(self._order)
            if self._next.get((batch.epoch, batch.partition)) == batch.number:
                self._release(batch, published)
                return True

    def require(self, batches: Sequence[BatchId], published: Mapping[str, float]) -> None:
        """Ask for these, whatever the queue's size."""
        for batch in batches:
            if batch.epoch > self._epoch:
                self._begin(batch.epoch)
            if batch.rows and batch not in self.requests:
                permit = self.requests[batch._replace(rows=())].permit
                values = permit.values | {"reading": permit.reading._replace(rows=list(batch.rows))}
                self.requests[batch] = self._awaited[batch] = self._feed.release(
                    permit._replace(values=values)
                )
            elif self._next.get((batch.epoch, batch.partition)) == batch.number and not batch.rows:
                self._release(batch, published)
        if batches:
            self._sort()

    def wait(self, batch: BatchId) -> None:
        """Returns at once if the batch has turned out to be past its partition's end."""
        if request := self._awaited.get(batch):
            try:
                self._feed.wait(request)
            except Starved:
                raise
            except StokerError as error:  # with no loader processes, a batch's error comes this way
                request.answer = Answer(0, "error", error=str(error))
            self.collect()

    def collect(self) -> None:
        for batch in [batch for batch, request in self._awaited.items() if request.answer]:
            if request := self._awaited.pop(batch, None):
                self._arrived(batch, request)

    def arrivals(self) -> list[_Received]:
        """The batches that have arrived since the last call."""
        self.collect()
        arrivals, self._arrivals = self._arrivals, []
        return arrivals

    def forget(self, batch: BatchId) -> None:
        """Ask for a partition's latest batch again."""
        self.cancel(batch)
        self._next[batch.epoch, batch.partition] = batch.number
        self._sort()

    def cancel(self, batch: BatchId) -> None:
        """Free a batch that no step will take. It may be another rank's."""
        self._awaited.pop(batch, None)
        if request := self.requests.pop(batch, None):
            request.open, request.memory = False, None

    def end_epoch(self, epoch: int) -> None:
        for batch in [batch for batch in self.requests if batch.epoch == epoch]:
            self.cancel(batch)
        self._bookmarks = {key: data for key, data in self._bookmarks.items() if key[0] != epoch}

    def close(self) -> None:
        for batch in list(self.requests):
            self.cancel(batch)

    def _begin(self, epoch: int) -> None:
        self._epoch, self._next = epoch, {(epoch, partition): 0 for partition in self._partitions}
        self._sort()

    def _sort(self) -> None:
        self._order = sorted(BatchId(epoch, number, at) for (epoch, at), number in self._next.items())

    def _release(self, batch: BatchId, published: Mapping[str, float]) -> None:
        epoch, number, partition, _ = batch
        in_source = BatchId(epoch, number, self._partitions[partition])
        permit = self._permits.permit(
            in_source, published, bookmark=self._bookmarks.get((epoch, partition), b"")
        )
        if self._marks and (mark := self._marks.pop(batch, None)):
            permit.values["mark"] = mark
        self.requests[batch] = self._awaited[batch] = self._feed.release(permit)
        self._next[epoch, partition] = number + 1
        heapq.heappush(self._order, BatchId(epoch, number + 1, partition))

    def _arrived(self, batch: BatchId, request: Request) -> None:
        answer, key = request.answer, (batch.epoch, batch.partition)
        assert answer is not None
        if answer.outcome == "error":
            self._arrivals.append((batch, b"", 0, 0, answer.error))
            return
        try:
            report = decode_record(Report, answer.report)
        except Malformed as error:
            raise StokerError(f"a loader answered {request.permit} with {error}") from None
        self._arrivals.append((batch, answer.report, len(answer.tree), answer.size, ""))
        if report.bookmark:
            self._bookmarks[key] = report.bookmark
        if report.last and not batch.rows:
            self._next.pop(key, None)
            first_lacking = batch.number + bool(report.rows)
            for other in list(self.requests):
                if (other.epoch, other.partition) == key and other.number >= first_lacking:
                    self.cancel(other)
