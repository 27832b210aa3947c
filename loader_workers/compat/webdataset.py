"""What WebDataset's streams do with several workers and over epochs, as their stages show it."""

import inspect
import itertools
from typing import Any

_SAME_IN_EVERY_WORKER = ("single_node_only", "split_by_node", "detshuffle")
"""The stages that may come between the list of shards and `split_by_worker`."""


def stages_of(source: Any) -> list[Any]:
    """Empty unless the source is WebDataset's."""
    is_theirs = any(kind.__module__.startswith("webdataset.") for kind in type(source).__mro__)
    return getattr(source, "pipeline", []) if is_theirs else []


def shard_count(source: Any) -> int:
    """0 if the shards are resampled, or come from the user's own stage."""
    first = stages_of(source)[0]
    return len(first.urls) if type(first).__name__ == "SimpleShardList" else 0


def why_not_parallel(source: Any) -> str:
    """Why several workers might not give the rows that one worker does."""
    stages = stages_of(source)
    functions = [getattr(stage, "f", stage) for stage in stages]
    if source.nsamples > 0 or any(function is itertools.islice for function in functions):
        return "it limits each worker's rows"
    names = [getattr(stage, "__name__", type(stage).__name__) for stage in stages[1:]]
    if next((name for name in names if name not in _SAME_IN_EVERY_WORKER), "") != "split_by_worker":
        return "it does not begin by splitting its shards with `split_by_worker`"
    if not all(function.__module__.startswith("webdataset.") for function in functions):
        return "it has a stage of your own, which may limit or split each worker's rows"
    # Each partition has its own copy of an object. A function that remembers rows shows in the probe.
    if any(_is_select(stage) and stage.args and not inspect.isfunction(stage.args[0]) for stage in stages):
        return "its filter is an object, which may remember rows"
    return ""


def advance_epochs(source: Any, epochs: int) -> None:
    """The stages count their own passes, so a fresh copy of the source would shuffle alike in each epoch."""
    for stage in stages_of(source):
        if type(getattr(stage, "epoch", None)) is int:
            stage.epoch += epochs


def _is_select(stage: Any) -> bool:
    return getattr(getattr(stage, "f", None), "__name__", "") == "_select"
