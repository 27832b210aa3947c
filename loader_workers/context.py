"""What a data set may know about the batch that it is being read for."""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from loader_workers.errors import StokerError


class Context(NamedTuple):
    seed: int
    """This batch's seed. `random`, `numpy.random` and `torch` have already been seeded with it."""
    epoch: int
    values: Mapping[str, Any]
    """What the job has published with `Run.publish`."""
    learned: Any
    """What `Job.learn` returned at the run's first start."""


active: ContextVar[Context | None] = ContextVar("batch")


def current() -> Context:
    """The context of the batch being built, for `__getitem__`, `collate` and `lengths`."""
    context = active.get(None)
    if context is None:
        raise StokerError(
            "loader_workers.current() works only while a loader is building a batch. Under Cached, only the "
            "transform may call it"
        )
    return context
