"""What every plan offers. A plan is the seeded, global sequence of micro-batches of one stream.

It does not depend on the number of ranks or loaders.
"""

from typing import Any, NamedTuple, NewType, Protocol

import numpy as np

Cursor = NewType("Cursor", object)
"""A position in a plan. It is immutable, and only the plan that made it can read it."""


class PlannedBatch(NamedTuple):
    """One micro-batch of a plan."""

    number: int
    """Its index in the plan, over all epochs."""
    epoch: int
    ids: np.ndarray
    """Its examples."""


class Plan(Protocol):
    kind: str
    """The plan's name and version. Any change to the order of batches needs a new version."""

    def start(self) -> Cursor:
        """The position before the first micro-batch."""

    def take(self, cursor: Cursor, count: int) -> tuple[list[PlannedBatch], Cursor]:
        """The next `count` micro-batches, or fewer where the epoch ends, and the position after them."""

    def epoch_at(self, cursor: Cursor) -> int:
        """The epochs finished before this position."""

    def batches_in(self, epoch: int) -> int:
        """Micro-batches in an epoch. It may be an estimate."""

    def dump_cursor(self, cursor: Cursor) -> Any:
        """A cursor as plain data, for a checkpoint."""

    def load_cursor(self, data: Any) -> Cursor:
        """The cursor that `dump_cursor` of a plan of this kind wrote."""
