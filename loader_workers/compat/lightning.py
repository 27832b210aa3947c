"""What `DataLoader` and `BatchQueue` must know of Lightning to resume under it.

Lightning tells a loader nothing about its loop, and has no hook that a loader could use. So this module finds
the fit loop among the callers' stack frames. It does not import Lightning.
"""

import enum
import math
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from loader_workers.errors import StokerError

_LIGHTNING_FRAMES = 20
MAX_UNTRAINED = 4
"""A loader keeps this many earlier positions, for `LightningSave.untrained`."""


class Caller(enum.Enum):
    """The functions that are looked for on the stack: the end of each one's module name, and its own name."""

    SETUP = "loops.fit_loop", "setup_data"
    SAVE = "loops.fit_loop", "on_save_checkpoint"
    FETCHER = "loops.fetchers", "__iter__"
    ESTIMATE = "trainer.trainer", "estimated_stepping_batches"
    FABRIC_SETUP = "fabric.fabric", "_setup_dataloader"
    FABRIC_REBUILD = "fabric.utilities.data", "_update_dataloader"


class LightningSave(NamedTuple):
    ends_epoch: bool
    untrained: int
    """Batches that Lightning has taken from the loader, and will ask for again when it resumes."""


def lightning_save() -> LightningSave | None:
    """Where training is, if the caller's state is for a Lightning checkpoint.

    Lightning ends an epoch by counting batches, and never tells the loader. Only the trainer knows that a
    position is an epoch's end, and resuming there with no batch left would skip the next epoch.
    """
    if (loop := _on_stack(Caller.SAVE)) is None:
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
    """If so, Lightning only runs the hooks of the epoch's end, and then makes another iterator."""
    unloaded: Mapping[str, Any]
    """The loader's state, if the checkpoint has one that Lightning does not load."""
    ends_epoch: bool = False
    """Whether that state's epoch is over, wherever its position is."""


def lightning_setup() -> Any:
    """The fit loop, if Lightning is calling the loader while it sets up the training data."""
    return _on_stack(Caller.SETUP)


def finished_epochs(loop: Any) -> int:
    return loop.epoch_progress.current.processed


def restores_later(loop: Any) -> bool:
    """Whether a checkpoint may yet be read, as it is after `configure_optimizers` with FSDP or DeepSpeed."""
    is_early = _on_stack(Caller.ESTIMATE) is not None
    return is_early and loop.trainer.strategy.restore_checkpoint_after_setup


def begun_late(loop: Any, begin: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    """For `restores_later`. With no length, Lightning takes a batch at once, which is still too early."""
    was_restored = _is_restored(loop)
    for batch in begin():
        yield batch
        if not was_restored and _is_restored(loop):
            raise StokerError(
                "estimated_stepping_batches took this loader's first batch before the checkpoint was read, "
                "so the saved position is lost. Use trainer.max_steps, which is all that it gives for a "
                "loader with no length"
            )


def lightning_resume(loader: Any, loop: Any) -> LightningResume | None:
    """None, unless the fit loop resumes from a checkpoint."""
    loaders = [] if loop._combined_loader is None else loop._combined_loader.flattened
    stateful = [id(one) for one in loaders if hasattr(one, "load_state_dict")]
    if id(loader) not in stateful or (loop := _as_restored(loop)) is None:
        return None
    states = getattr(loop, "_combined_loader_states_to_load", [])
    unloaded = states[stateful.index(id(loader))] if len(states) == len(stateful) else {}
    epochs, batches = loop.epoch_progress.current, loop.epoch_loop.batch_progress
    if not loop.restarting:
        return LightningResume(epochs.processed, 0, False, unloaded, ends_epoch=True)
    if batches.is_last_batch and _at_batch_end(batches):
        if not hasattr(loop, "restarted_mid_epoch"):
            warnings.warn(
                "this version of Lightning trains one step too many after a checkpoint from an epoch's last "
                "batch, so the next epoch's order will not be that of an unbroken run; upgrade it",
                stacklevel=6,
            )
        return LightningResume(epochs.started, 0, False, unloaded)
    is_over = batches.is_last_batch and batches.current.ready == batches.current.completed
    trained = batches.current.completed + _at_batch_end(batches)
    return LightningResume(epochs.processed, trained, is_over, unloaded)


def lightning_iterates() -> bool:
    """Whether Lightning is calling `iter(loader)`."""
    return _on_stack(Caller.FETCHER) is not None


def with_late_refusal(begin: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    """Call `begin`. Lightning's teardown would hide an error from `iter`, so `next` raises it there."""
    try:
        return begin()
    except StokerError as error:
        if not lightning_iterates():
            raise
        return _raising(error)


def _raising(error: Exception) -> Iterator[Any]:
    yield from ()
    raise error


def replaced_by_fabric() -> Any:
    """The loader in whose place Fabric is building the caller, or None."""
    if _on_stack(Caller.FABRIC_SETUP) is None:
        return None
    return _on_stack(Caller.FABRIC_REBUILD, "dataloader")


def _is_restored(loop: Any) -> bool:
    states = getattr(loop, "_combined_loader_states_to_load", [])
    return bool(getattr(loop, "is_resuming", loop.restarting or states))  # older versions lack that flag


def _as_restored(loop: Any) -> Any:
    """The fit loop with the checkpoint's progress in it, or None if the run does not resume.

    `estimated_stepping_batches` sets up the data before Lightning restores its loop, and Lightning then never
    loads the loaders' states. A spare loop is restored for that case, so that the trainer sees no change.
    """
    if _is_restored(loop):
        return loop
    if not (saved := loop.trainer._checkpoint_connector._loaded_checkpoint.get("loops")):
        return None
    spare = type(loop)(loop.trainer)
    spare.load_state_dict(saved["fit_loop"])
    return spare


def set_epoch_as_lightning_does(loader: Any, epoch: int) -> None:
    samplers = (loader.sampler, getattr(loader.batch_sampler, "sampler", None))
    for sampler in {id(one): one for one in samplers}.values():
        if callable(set_epoch := getattr(sampler, "set_epoch", None)):
            set_epoch(epoch)


def _at_batch_end(progress: Any) -> bool:
    """Lightning's own test for a checkpoint from `on_train_batch_end`, whose batch it counts as done."""
    total = progress.total
    return total.ready == total.started == total.processed == total.completed + 1


def _on_stack(caller: Caller, variable: str = "self") -> Any:
    """A local variable of that function, if it is among the callers. Otherwise None."""
    module, method = caller.value
    frame: Any = sys._getframe()
    for _ in range(_LIGHTNING_FRAMES):
        if (frame := frame.f_back) is None:
            break
        if frame.f_code.co_name == method and frame.f_globals.get("__name__", "").endswith(module):
            return frame.f_locals.get(variable)
    return None
