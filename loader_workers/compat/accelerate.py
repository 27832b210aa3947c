"""How Accelerate rebuilds a `DataLoader`, and what the samplers that it puts in do."""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any


def build_loaders_with(build: Callable[..., Any], arguments: Mapping[str, Any], kind: type[Any]) -> None:
    """Make `prepare` call `build`, with these further arguments, where it would make torch's loader."""
    import accelerate.data_loader

    accelerate.data_loader.DataLoader = partial(build, **arguments)
    _save_state_before_each_round(accelerate.data_loader.DataLoaderDispatcher, kind)


def loader_arguments() -> Mapping[str, Any] | None:
    """The arguments that `build_loaders_with` was given, or None if it was not called."""
    return getattr(getattr(sys.modules.get("accelerate.data_loader"), "DataLoader", None), "keywords", None)


def wraps_source(dataset: Any) -> bool:
    """Whether this is the wrapper by which Accelerate deals one order of rows out to the ranks."""
    return type(dataset).__module__.startswith("accelerate.")


def shares_samplers_generator(samplers: Mapping[str, Any]) -> bool:
    """Whether every rank's sampler gets the state of rank 0's generator as each epoch begins."""
    return "BatchSamplerShard" in samplers


def seed_and_epoch(samplers: Mapping[str, Any]) -> tuple[int, int] | None:
    """Of Accelerate's seedable sampler, which transformers' `Trainer` uses.

    That trainer resumes with no state of the loader's, so the examples' seeds must follow from these two.
    """
    sampler = samplers.get("SeedableRandomSampler")
    return (sampler.initial_seed, sampler.epoch) if sampler is not None else None


def skipped_batches(samplers: Mapping[str, Any]) -> int:
    """The batches that `skip_first_batches` leaves out."""
    return getattr(samplers.get("SkipBatchSampler"), "skip_batches", 0)


def _save_state_before_each_round(dispatcher: Any, kind: type[Any]) -> None:
    """The dispatcher reads a batch ahead for each rank, and keeps the state from before the last of them.

    It steps torchdata's counters back for the others. Our loader's state is taken before the first instead.
    """
    fetch = inspect.unwrap(dispatcher._fetch_batches)

    @wraps(fetch)
    def fetch_batches(self: Any, iterator: Any) -> Any:
        if not isinstance(self.base_dataloader, kind):
            return fetch(self, iterator)
        state = self.base_dataloader.state_dict()
        batches = fetch(self, iterator)
        self.dl_state_dict = state
        return batches

    dispatcher._fetch_batches = fetch_batches
