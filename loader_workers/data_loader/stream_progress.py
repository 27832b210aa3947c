"""The part of a `DataLoader`'s progress that only an `IterableDataset` has."""

from collections.abc import Mapping
from typing import Any

from loader_workers.compat import accelerate
from loader_workers.compat.lightning import lightning_setup
from loader_workers.data_loader.epoch import EpochPosition
from loader_workers.streams.loop import Loop, LoopSource, launched_rank_and_count, rank_and_count, sources_in


def loop_of(loader: Any, position: EpochPosition, reshuffles: bool) -> Loop:
    """What Stoker's sources in the data set are told for this epoch."""
    rank, ranks = launched_rank_and_count()
    is_accelerated = accelerate.loader_arguments() is not None
    sources = sources_in(loader.dataset)
    if is_accelerated and not any(source._split_by_rank for source in sources.values()):
        rank, ranks = 0, 1
    for source in sources.values():  # here too, since a worker's replay would take the error for a batch
        source._check_split(ranks)
    if not reshuffles:
        return Loop(rank=rank, ranks=ranks)
    set_epochs = {path: source._epoch for path, source in sources.items() if source._epoch is not None}
    # A worker's seed may differ between ranks, and between a run and one that resumes it by skipping batches.
    ignores_seed = ranks > 1 or is_accelerated
    return Loop(True, position.epoch, position.repeats, ignores_seed, rank, ranks, set_epochs)


def why_not_resumable(loader: Any, saved: Mapping[str, Any]) -> str:
    """Why a stream cannot go on from the middle of the saved epoch, even unchecked."""
    if loader._is_pipe():
        return "the position in a DataPipe is not saved"
    if not saved["stream"]:
        return "the state does not hold the position in the IterableDataset"
    if saved["workers"] != loader.num_workers:
        return (
            f"the position in the IterableDataset was saved with num_workers={saved['workers']}, and this "
            f"loader has {loader.num_workers}, which gives other batches"
        )
    if saved["ranks"] != (ranks := rank_and_count()[1]):
        return f"the position in the IterableDataset was saved with {saved['ranks']} ranks, not {ranks}"
    return ""


def why_not_provable(loader: Any, saved: Mapping[str, Any], reshuffles: bool) -> str:
    """Why some rank cannot tell that it would skip the batches that it had taken."""
    rank, ranks = rank_and_count()
    # In these cases all ranks share one seed, so the replay of the rank that saved proves every rank's.
    if accelerate.loader_arguments() is not None or (reshuffles and isinstance(loader.dataset, LoopSource)):
        return ""
    if ranks > 1 and lightning_setup():
        return "Lightning saves only rank 0's position in a stream, so no other can check its own"
    if saved["rank"] != rank:
        return (
            f"rank {rank} was given the state of rank {saved['rank']}, so it cannot check its position in "
            "the IterableDataset; have each rank save its own state"
        )
    return ""


def epoch_of(dataset: Any) -> int | None:
    """What was given to the data set's `set_epoch`, if it keeps that under a usual name."""
    if not hasattr(dataset, "set_epoch"):
        return None
    values = (getattr(dataset, name, None) for name in ("epoch", "_epoch"))
    return next((value for value in values if type(value) is int), None)
