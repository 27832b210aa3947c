"""The job API. Everything that a job needs is named here; see docs/jobs.md."""

from typing import TYPE_CHECKING, Any

from loader_workers import StokerError, Stream
from trainer.job import Data, Hook, Job, Lane, Loss, Run

if TYPE_CHECKING:
    from trainer.model.meta import MetaModel

__all__ = ["Data", "Hook", "Job", "Lane", "Loss", "MetaModel", "Run", "StokerError", "Stream"]


def __getattr__(name: str) -> Any:
    if name != "MetaModel":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from trainer.model.meta import MetaModel  # only now, since importing torch takes seconds

    return MetaModel
