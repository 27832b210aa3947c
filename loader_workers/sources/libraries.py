"""What is known of the streams of `Shards`, WebDataset and Hugging Face's `datasets`, without reading any."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset

_SAME_IN_EVERY_WORKER = ("single_node_only", "split_by_node", "detshuffle")
"""WebDataset's stages that may come between its list of shards and `split_by_worker`."""
_COUNTS_FOR_EACH_WORKER = ("Take", "Skip", "Cycling", "RandomlyCycling")
"""How the classes behind Hugging Face's `take`, `skip` and `interleave_datasets` begin."""


def library_of(source: Any) -> str:
    """The top-level package whose `__iter__` the source has, if it is one of the three."""
    package = (getattr(type(source).__iter__, "__module__", None) or "").partition(".")[0]
    return package if package in ("loader_workers", "webdataset", "datasets") else ""


def shards_of(source: Any) -> int:
    """The most workers that the source can split itself among, or 0 if it does not tell."""
    if stages := webdataset_stages(source):
        return len(stages[0].urls) if type(stages[0]).__name__ == "SimpleShardList" else 0
    shards = getattr(source, "num_shards", None)  # Hugging Face's name
    return shards if type(shards) is int and shards > 0 else 0


def doubt_about_shards(source: Any) -> str:
    """Why several workers might not give the rows that one does, whatever shards the source declares."""
    library = library_of(source)
    if library == "webdataset" and (stages := webdataset_stages(source)):
        if source.nsamples > 0 or any(getattr(stage, "f", None) is itertools.islice for stage in stages):
            return "it limits each worker's rows"
        names = [getattr(stage, "__name__", type(stage).__name__) for stage in stages[1:]]
        if next((name for name in names if name not in _SAME_IN_EVERY_WORKER), "") != "split_by_worker":
            return "it does not begin by splitting its shards with `split_by_worker`"
    elif library == "datasets":
        if any(name.startswith(_COUNTS_FOR_EACH_WORKER) for name in _hugging_face_steps(source._ex_iterable)):
            return "`take`, `skip` and `interleave_datasets` keep other rows when there are several workers"
    elif not library and any(isinstance(one, IterableDataset) and shards_of(one) for one in _held_by(source)):
        return "its shards are those of a stream that it wraps"
    return ""


def webdataset_stages(source: Any) -> list[Any]:
    is_theirs = any(kind.__module__.startswith("webdataset.") for kind in type(source).__mro__)
    return getattr(source, "pipeline", []) if is_theirs else []


def _hugging_face_steps(step: Any) -> Iterator[str]:
    yield type(step).__name__
    for inner in [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", []):
        yield from _hugging_face_steps(inner)


def _held_by(source: Any) -> Iterator[Any]:
    """Its attributes, and the first item of each that is a list or a dict."""
    for value in getattr(source, "__dict__", {}).values():
        items = (
            value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
        )
        yield next(iter(items), value)
