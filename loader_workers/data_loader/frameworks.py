"""What a `DataLoader` must know of the frameworks that rebuild it or seed its workers. It imports none."""

import inspect
import sys
import warnings
from collections.abc import Mapping
from functools import wraps
from typing import Any

from loader_workers.errors import StokerError
from loader_workers.replay.loop import launched_rank_and_count, sources_in

_WORKER_SEEDERS = {
    ("lightning.fabric.utilities.seed", "pl_worker_init_function"),
    ("lightning_fabric.utilities.seed", "pl_worker_init_function"),
    ("transformers.trainer_utils", "seed_worker"),
}


def is_frameworks_seeder(worker_init_fn: Any) -> bool:
    """Whether Lightning or transformers has put it in, only to give each rank's workers seeds of their own.

    Seeding each batch by the rank does that too. It also resumes with no state of the rank's own workers,
    which neither framework saves.
    """
    function = getattr(worker_init_fn, "func", worker_init_fn)
    return (getattr(function, "__module__", ""), getattr(function, "__name__", "")) in _WORKER_SEEDERS


def accelerate_options() -> Mapping[str, Any] | None:
    """What `use_in_accelerate` was given, or None if it was not called."""
    return getattr(getattr(sys.modules.get("accelerate.data_loader"), "DataLoader", None), "keywords", None)


def correct_dispatchers_state(dispatcher: Any, loader_class: type[Any]) -> None:
    """Accelerate's dispatcher reads a batch ahead for each rank, and keeps the state from before the last.

    It steps torchdata's counters back for the others. Our loader's state is taken before the first instead.
    """
    fetch = inspect.unwrap(dispatcher._fetch_batches)

    @wraps(fetch)
    def fetch_batches(self: Any, iterator: Any) -> Any:
        if not isinstance(self.base_dataloader, loader_class):
            return fetch(self, iterator)
        state = self.base_dataloader.state_dict()
        batches = fetch(self, iterator)
        self.dl_state_dict = state
        return batches

    dispatcher._fetch_batches = fetch_batches


def shares_samplers_generator(parts: Mapping[str, Any]) -> bool:
    """Whether Accelerate gives every rank the state of rank 0's as each epoch begins."""
    return "BatchSamplerShard" in parts


def check_not_split(dataset: Any) -> None:
    """For a data set that Accelerate is about to share out."""
    if launched_rank_and_count()[1] > 1 and any(one._split_by_rank for one in sources_in(dataset).values()):
        raise StokerError(
            "Accelerate shares the rows among the ranks itself, so with split_by_rank=True most of them "
            "would be left out; give Shards split_by_rank=False"
        )


def check_before_accelerate(options: Mapping[str, Any]) -> None:
    """Say what `prepare` would lose of a loader that has these of Stoker's arguments."""
    if "hosts" in options:
        raise StokerError(
            "Accelerate's prepare would drop hosts=; give this DataLoader a DistributedSampler and device=, "
            "and leave it out of prepare"
        )
    kept = accelerate_options()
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
