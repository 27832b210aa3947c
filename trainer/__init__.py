"""The job API, and `fit`. Everything that a job needs is named here; see docs/guide/job.md."""

import importlib
from typing import TYPE_CHECKING, Any

from loader_workers import Secret, StokerError, Stream
from trainer.job import Data, Hook, Job, Lane, Loss, Run

if TYPE_CHECKING:
    from trainer.commands.fit import FitResult, fit
    from trainer.model.meta import MetaModel

__all__ = [
    "Data",
    "FitResult",
    "Hook",
    "Job",
    "Lane",
    "Loss",
    "MetaModel",
    "Run",
    "Secret",
    "StokerError",
    "Stream",
    "fit",
]

_NEED_TORCH = {"FitResult": "commands.fit", "fit": "commands.fit", "MetaModel": "model.meta"}
"""Imported at their first use, since importing torch takes seconds."""


def __getattr__(name: str) -> Any:
    if name not in _NEED_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"trainer.{_NEED_TORCH[name]}"), name)
