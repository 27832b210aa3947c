"""A step's micro-batches, for a queue that may be too small to hold them all."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True)
class LazyBatches:
    """Each batch is taken from the queue only when it is needed. It can be iterated once."""

    batches: Iterator[Any]
    length: int

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        return self.batches
