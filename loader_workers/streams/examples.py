"""Says which rows a stream has given: in one batch for the task `examples`, and before it for `mark`."""

from collections.abc import Mapping
from typing import Any

from loader_workers.credentials import without_credentials
from loader_workers.protocol.messages import Bookmark, Permit, Report
from loader_workers.protocol.nest import Packed
from loader_workers.streams.partition_batches import Key, NoWayBack, OtherRows, PartitionBatches
from loader_workers.streams.source import Origin


class PartitionExamples(PartitionBatches):
    """In place of a batch, it builds a list with a dict for each row, which says where the row is from."""

    def _build(self, key: Key, permit: Permit, learned: Any) -> tuple[Packed, Report]:
        batch, rows_after = self._take(self._seek(key, permit, learned).partition, permit)
        wanted = range(len(batch.rows))[slice(*permit.reading.rows or [None])]
        examples = [
            self._located(batch.origins[at]) if batch.origins else _numbered(permit, at, batch.rows[at])
            for at in wanted
        ]
        if permit.may_skip and wanted:  # only collating shows which rows it leaves out
            _, failing = self._collated(permit, [batch.rows[at] for at in wanted], learned)
            examples = [example for at, example in enumerate(examples) if at not in failing]
        return Packed(examples, strict=True), Report(len(wanted), not rows_after)

    def _located(self, origin: Origin) -> dict[str, Any]:
        if isinstance(origin, list):
            return {"documents": [self._located(document) for document in origin]}
        self._on_progress()  # each may have to count the lines of a remote file
        return origin()


class PartitionMarks(PartitionBatches):
    """In place of a batch, it gives the mark of the one before, or no bytes if the way there has changed."""

    def _build(self, key: Key, permit: Permit, learned: Any) -> tuple[Packed, Report]:
        try:
            return Packed(self._seek(key, permit, learned).partition.mark), Report(0, False)
        except (OtherRows, NoWayBack):
            return Packed(b""), Report(0, False)

    def _jump(self, key: Key, permit: Permit, learned: Any, bookmark: Bookmark) -> Any:
        """Reading from the epoch's start could take as long as the run has, and would only fail too."""
        if entry := super()._jump(key, permit, learned, bookmark):
            return entry
        raise OtherRows


def _numbered(permit: Permit, at: int, row: Any) -> dict[str, Any]:
    reading = permit.reading
    number = permit.number * reading.partitions + reading.partition if reading.stride else permit.number
    example = {"partition": reading.partition, "epoch": permit.epoch, "row": number * reading.size + at}
    # A source that does not repeat itself has now given other rows than the batch had.
    if reading.repeats and isinstance(row, Mapping):
        url, key = row.get("__url__"), row.get("__key__")
        if isinstance(key, str):
            return (
                example | ({"file": without_credentials(url)} if isinstance(url, str) else {}) | {"key": key}
            )
    return example
