"""What a `DataLoader` must know of Lightning and Accelerate. It imports neither."""

import sys
from collections.abc import Mapping
from typing import Any

_LIGHTNING_FRAMES = 8


def saving_lightning_trainer() -> Any:
    """The `Trainer` whose checkpoint the caller's state is for, or None.

    Lightning ends an epoch by counting batches, and never tells the loader. Only the trainer knows that a
    position is an epoch's end, and resuming there with no batch left would skip the next epoch.
    """
    frame: Any = sys._getframe()
    for _ in range(_LIGHTNING_FRAMES):
        if (frame := frame.f_back) is None:
            break
        if frame.f_code.co_name == "on_save_checkpoint" and frame.f_globals["__name__"].endswith(".fit_loop"):
            return frame.f_locals["self"].trainer
    return None


def accelerate_seed(parts: Mapping[str, Any]) -> tuple[int, int] | None:
    """The seed and the epoch of Accelerate's seedable sampler, which transformers' `Trainer` uses.

    That trainer resumes with no state of the loader's, so the examples' seeds must follow from these too.
    """
    sampler = parts.get("SeedableRandomSampler")
    return (sampler.initial_seed, sampler.epoch) if sampler is not None else None


def skipped_by_accelerate(parts: Mapping[str, Any]) -> int:
    """The batches that `skip_first_batches` leaves out."""
    return getattr(parts.get("SkipBatchSampler"), "skip_batches", 0)
