"""Loader processes and the bounded queue that they fill. Useful without the trainer."""

from typing import TYPE_CHECKING, Any

from loader_workers.context import current
from loader_workers.errors import StokerError, require
from loader_workers.plan.samplers import Bootstrap, InOrder, Mix, Replacement, Shuffle
from loader_workers.stream import Sampler, Stream

if TYPE_CHECKING:
    from loader_workers.batch_queue import BatchQueue

__all__ = [
    "BatchQueue",
    "Bootstrap",
    "InOrder",
    "Mix",
    "Replacement",
    "Sampler",
    "Shuffle",
    "StokerError",
    "Stream",
    "current",
    "require",
]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, and a rank must set its parent-death signal before that.
    if name == "BatchQueue":
        from loader_workers.batch_queue import BatchQueue

        return BatchQueue
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
