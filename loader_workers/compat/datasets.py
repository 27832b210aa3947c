"""What Hugging Face's streams do with several workers, as their private chain of steps shows it."""

import inspect
import sys
from collections.abc import Iterator
from typing import Any

# How the names of the classes behind a stream's steps begin.
_CUTS, _SHUFFLES = ("Take", "Skip"), ("BufferShuffled", "RandomlyCycling")
_INTERLEAVES, _FILTERS = ("Cycling", "RandomlyCycling"), ("Filtered",)


def why_not_parallel(stream: Any) -> str:
    """Why several workers might not give the rows that one worker does."""
    steps = list(_steps(stream._ex_iterable))
    if any(_is_a(step, _CUTS + _INTERLEAVES) for step in steps):
        return "`take`, `skip` and `interleave_datasets` keep other rows when there are several workers"
    if any(getattr(step, key, False) for step in steps for key in ("with_indices", "drop_last_batch")):
        return "`with_indices` and `drop_last_batch` count each worker's rows on their own"
    # Each partition has its own copy of an object. A function that remembers rows shows in the probe.
    if any(_is_a(step, _FILTERS) and not inspect.isfunction(step.mask_function) for step in steps):
        return "its filter is an object, which may remember rows"
    return ""


def cuts_rows(stream: Any) -> bool:
    """Whether the stream has `take` or `skip`, which may keep other rows even in a lone worker."""
    return _includes(stream._ex_iterable, _CUTS)


def picks_rows_by_position(stream: Any) -> bool:
    """Whether `set_epoch` would give the stream other rows, such as the rows that were held out from it."""
    return any(
        getattr(step, "with_indices", False)
        or (_is_a(step, _CUTS) and _includes(step, _SHUFFLES))
        or (hasattr(step, "ex_iterables") and _includes(step, _CUTS))
        for step in _steps(stream._ex_iterable)
    )


def forget_loaded_state(source: Any) -> None:
    """A Hugging Face stream would start every later epoch at the state that was loaded into it."""
    if any(kind.__module__ == "datasets.iterable_dataset" for kind in type(source).__mro__):
        source.load_state_dict({})


def skip_exit_delays() -> None:
    """For a process that ends by being killed.

    A stream sleeps 5 s as it closes, so that PyArrow's threads do not outlive the interpreter. A loader
    would pay that for each of its partitions in turn.
    """
    if config := sys.modules.get("datasets.config"):
        config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # type: ignore[attr-defined]


def _is_a(step: Any, kinds: tuple[str, ...]) -> bool:
    return type(step).__name__.startswith(kinds)


def _includes(step: Any, kinds: tuple[str, ...]) -> bool:
    return any(_is_a(one, kinds) for one in _steps(step))


def _steps(step: Any) -> Iterator[Any]:
    """The step, and all the steps that it reads from."""
    yield step
    for inner in [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", []):
        yield from _steps(inner)
