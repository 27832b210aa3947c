"""What is known of the streams of `Shards`, WebDataset and Hugging Face's `datasets`, without reading any."""

import inspect
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import IterableDataset

_SAME_IN_EVERY_WORKER = ("single_node_only", "split_by_node", "detshuffle")
"""WebDataset's stages that may come between its list of shards and `split_by_worker`."""
_CUTS, _SHUFFLES = ("Take", "Skip"), ("BufferShuffled", "RandomlyCycling")
_INTERLEAVES = ("Cycling", "RandomlyCycling")
"""How the names of the classes behind Hugging Face's steps begin."""
_MAY_REMEMBER = "its filter is an object, which may remember rows"


def library_of(source: Any) -> str:
    """The top-level package whose `__iter__` the source has, if it is one of the three."""
    return _library_with(type(source).__iter__)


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
        if not all(getattr(one, "f", one).__module__.startswith("webdataset.") for one in stages):
            return "it has a stage of your own, which may limit or split each worker's rows"
        if _has_objects(one.args[0] for one in stages if _is_select(one) and one.args):
            return _MAY_REMEMBER
    elif library == "datasets":
        steps = list(_hugging_face_steps(source._ex_iterable))
        if _includes(source._ex_iterable, _CUTS + _INTERLEAVES):
            return "`take`, `skip` and `interleave_datasets` keep other rows when there are several workers"
        if any(getattr(step, key, False) for step in steps for key in ("with_indices", "drop_last_batch")):
            return "`with_indices` and `drop_last_batch` count each worker's rows on their own"
        if _has_objects(step.mask_function for step in steps if _is_a(step, ("Filtered",))):
            return _MAY_REMEMBER
    elif not library and any(_library_with(getattr(base, "__iter__", None)) for base in type(source).__mro__):
        return "its shards are those of the class that it extends"
    elif not library and any(isinstance(one, IterableDataset) and shards_of(one) for one in _held_by(source)):
        return "its shards are those of a stream that it wraps"
    return ""


def cuts_rows(source: Any) -> bool:
    """Whether a Hugging Face stream has `take` or `skip`, which may keep other rows even in a lone worker."""
    return library_of(source) == "datasets" and _includes(source._ex_iterable, _CUTS)


def picks_rows_by_position(source: Any) -> bool:
    """Whether `set_epoch` would give a Hugging Face stream other rows, such as those held out from it."""
    return library_of(source) == "datasets" and any(
        getattr(step, "with_indices", False)
        or (_is_a(step, _CUTS) and _includes(step, _SHUFFLES))
        or (hasattr(step, "ex_iterables") and _includes(step, _CUTS))
        for step in _hugging_face_steps(source._ex_iterable)
    )


def webdataset_stages(source: Any) -> list[Any]:
    is_theirs = any(kind.__module__.startswith("webdataset.") for kind in type(source).__mro__)
    return getattr(source, "pipeline", []) if is_theirs else []


def _library_with(function: Any) -> str:
    package = (getattr(function, "__module__", None) or "").partition(".")[0]
    return package if package in ("loader_workers", "webdataset", "datasets") else ""


def _is_select(stage: Any) -> bool:
    return getattr(getattr(stage, "f", None), "__name__", "") == "_select"


def _has_objects(predicates: Iterable[Any]) -> bool:
    """Each partition has its own copy of an object. A function that remembers rows shows in the probe."""
    return not all(map(inspect.isfunction, predicates))


def _is_a(step: Any, kinds: tuple[str, ...]) -> bool:
    return type(step).__name__.startswith(kinds)


def _includes(step: Any, kinds: tuple[str, ...]) -> bool:
    return any(_is_a(one, kinds) for one in _hugging_face_steps(step))


def _hugging_face_steps(step: Any) -> Iterator[Any]:
    """The step, and all that it reads from."""
    yield step
    for inner in [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", []):
        yield from _hugging_face_steps(inner)


def _held_by(source: Any) -> Iterator[Any]:
    """Its attributes, and the first item of each that is a list or a dict."""
    for value in getattr(source, "__dict__", {}).values():
        items = (
            value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
        )
        yield next(iter(items), value)
