"""The permits of a stream with no length."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from loader_workers.plan.partitioned import KIND, BatchId, Layout
from loader_workers.protocol.messages import Permit, Reading, partition_seed


@dataclass(frozen=True)
class PartitionPermits:
    """All that one stream's permits have in common."""

    stream: str
    layout: Layout
    size: int
    drop_last: bool
    seed: int
    reader: int = 0
    learned: str = ""
    may_skip: bool = False
    strict: bool = True
    kept_rows: int = 0
    evaluates: bool = False
    """Each row must come once, so a `mix` repeats no source."""
    marks: bool = False
    """Each batch's report must say which rows its partition has given."""
    amended: tuple[int, str] | None = None
    """The epoch that an amendment has cut, and the hash of `learned` together with its leftover."""

    def permit(self, batch: BatchId, published: Mapping[str, float], **fields: Any) -> Permit:
        """`fields` are set in the permit's `Reading`."""
        reading = self._reading._replace(partition=batch.partition, **fields)
        values, learned = {"reading": reading, "published": published, **self._flags}, self.learned
        if self.amended and self.amended[0] == batch.epoch:
            values["amended"], learned = True, self.amended[1]
        return Permit(
            "batch",
            self.stream,
            batch.number,
            batch.epoch,
            partition_seed(reading, batch.epoch, batch.number),
            values=values,
            learned=learned,
            may_skip=self.may_skip,
            plan=KIND,
        )

    def first(self, published: Mapping[str, float]) -> Permit:
        """The permit of the stream's known batch, which disturbs no partition that is being read."""
        plain = replace(self, marks=False, amended=None)
        return plain.permit(BatchId(0, 0, 0), published, reader=0, then_close=True)

    @cached_property
    def _flags(self) -> dict[str, int]:
        """A permit carries only the flags that are true."""
        flags = {"evaluates": self.evaluates, "keeps_rows": self.layout.keeps_rows, "marks": self.marks}
        return {key: True for key in flags if flags[key]} | {"order": self.layout.order}

    @cached_property
    def _reading(self) -> Reading:
        layout = self.layout
        return Reading(
            self.reader,
            0,
            layout.partitions,
            layout.split == "stride",
            int(self.size),
            bool(self.drop_last),
            self.seed,
            layout.repeats,
            layout.jumps,
            strict=bool(self.strict),
            kept_rows=self.kept_rows,
        )


def has_length(description: Mapping[str, Any]) -> bool:
    return bool(description["parts"])
