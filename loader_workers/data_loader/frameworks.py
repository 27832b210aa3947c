"""What a `DataLoader` must know of Lightning and Accelerate. It imports neither."""

import math
import sys
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from loader_workers.errors import StokerError

_LIGHTNING_FRAMES = 16


class LightningSave(NamedTuple):
    ends_epoch: bool
    untrained: int
    """Batches that Lightning has taken from the loader, and will ask for again when it resumes."""


def lightning_save() -> LightningSave | None:
    """Where training is, if the caller's state is for a Lightning checkpoint.

    Lightning ends an epoch by counting batches, and never tells the loader. Only the trainer knows that a
    position is an epoch's end, and resuming there with no batch left would skip the next epoch.
    """
    if (loop := _calling_fit_loop("on_save_checkpoint")) is None:
        return None
    progress = loop.epoch_loop.batch_progress
    untrained = progress.current.ready - progress.current.completed - _at_batch_end(progress)
    if progress.is_last_batch:
        return LightningSave(not untrained, untrained)
    # Without a length, Lightning holds one batch in advance. It drops its fetcher when `fit` ends.
    fetcher = loop._data_fetcher
    held = len(getattr(fetcher, "batches", ())) if fetcher else loop.max_batches == math.inf
    return LightningSave(False, untrained + held)


class LightningResume(NamedTuple):
    """What Lightning will do with the first iterator of a resumed run."""

    epoch: int
    trained: int
    """The batches of that epoch that it will not ask for."""
    epoch_is_over: bool
    """It only runs the hooks of the epoch's end, and makes another iterator for the next epoch."""
    unloaded: Mapping[str, Any]
    """The loader's state, if the checkpoint has one that Lightning does not load, as at an epoch's end."""


def lightning_resume(loader: Any) -> LightningResume | None:
    """None, unless Lightning is calling `iter(loader)` to resume from a checkpoint."""
    loop = _calling_fit_loop("setup_data")
    if loop is None or loop._combined_loader is None:
        return None
    states = getattr(loop, "_combined_loader_states_to_load", [])
    if not getattr(loop, "is_resuming", loop.restarting or states):  # older versions lack that flag
        return None
    stateful = [id(one) for one in loop._combined_loader.flattened if hasattr(one, "load_state_dict")]
    if id(loader) not in stateful:
        return None
    epochs, batches = loop.epoch_progress.current, loop.epoch_loop.batch_progress
    if not loop.restarting:
        unloaded = states[stateful.index(id(loader))] if len(states) == len(stateful) else {}
        return LightningResume(epochs.processed, 0, False, unloaded)
    if batches.is_last_batch and _at_batch_end(batches):
        if not hasattr(loop, "restarted_mid_epoch"):
            warnings.warn(
                "this version of Lightning trains one step too many after a checkpoint from an epoch's last "
                "batch, so the next epoch's order will not be that of an unbroken run; upgrade it",
                stacklevel=3,
            )
        return LightningResume(epochs.started, 0, False, {})
    is_over = batches.is_last_batch and batches.current.ready == batches.current.completed
    return LightningResume(epochs.processed, batches.current.completed + _at_batch_end(batches), is_over, {})


def lightning_is_loading() -> bool:
    """Whether the caller's state comes from a Lightning checkpoint, which holds only that of rank 0."""
    return _calling_fit_loop("_load_combined_loader_states") is not None


def set_epoch_as_lightning_does(loader: Any, epoch: int) -> None:
    samplers = (loader.sampler, getattr(loader.batch_sampler, "sampler", None))
    for sampler in {id(one): one for one in samplers}.values():
        if callable(set_epoch := getattr(sampler, "set_epoch", None)):
            set_epoch(epoch)


def _at_batch_end(progress: Any) -> bool:
    """Lightning's own test for a checkpoint from `on_train_batch_end`, whose batch it counts as done."""
    total = progress.total
    return total.ready == total.started == total.processed == total.completed + 1


def _calling_fit_loop(method: str) -> Any:
    frame: Any = sys._getframe()
    for _ in range(_LIGHTNING_FRAMES):
        if (frame := frame.f_back) is None:
            break
        if frame.f_code.co_name == method and frame.f_globals["__name__"].endswith(".loops.fit_loop"):
            return frame.f_locals["self"]
    return None


def check_before_accelerate(options: Mapping[str, Any]) -> None:
    """Say what `prepare` would lose of a loader that has these of Stoker's arguments."""
    if "hosts" in options:
        raise StokerError(
            "Accelerate's prepare would drop hosts=; give this DataLoader a DistributedSampler and device=, "
            "and leave it out of prepare"
        )
    kept = getattr(getattr(sys.modules.get("accelerate.data_loader"), "DataLoader", None), "keywords", None)
    if kept is None:
        message = "rebuilds this DataLoader as torch's own; call loader_workers.use_in_accelerate() before it"
    elif lost := [name for name, value in options.items() if kept.get(name) != value]:
        message = f"drops this DataLoader's {lost[0]}=; give it to loader_workers.use_in_accelerate"
    else:
        return
    warnings.warn(f"Accelerate's prepare {message}", stacklevel=3)


def accelerate_seed(parts: Mapping[str, Any]) -> tuple[int, int] | None:
    """The seed and the epoch of Accelerate's seedable sampler, which transformers' `Trainer` uses.

    That trainer resumes with no state of the loader's, so the examples' seeds must follow from these too.
    """
    sampler = parts.get("SeedableRandomSampler")
    return (sampler.initial_seed, sampler.epoch) if sampler is not None else None


def skipped_by_accelerate(parts: Mapping[str, Any]) -> int:
    """The batches that `skip_first_batches` leaves out."""
    return getattr(parts.get("SkipBatchSampler"), "skip_batches", 0)
