"""Decides a stream's layout, from what the user has asked for and what its first rows show."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from loader_workers.client.feed import Feed
from loader_workers.errors import StokerError
from loader_workers.plan.partitioned import BatchId, Layout
from loader_workers.server.probing.traits import Traits
from loader_workers.sources.batches import UNCHECKED
from loader_workers.streaming.permits import PartitionPermits
from loader_workers.streams.resumable import SEED_CURE


class Findings(NamedTuple):
    layout: Layout
    note: str
    """Why the stream is not read in parallel, and how it could be."""
    warning: str
    """Empty if the stream repeats itself."""
    ends: bool
    """Whether an evaluation is sure to reach the stream's end."""


def probe(
    feed: Feed, permits: PartitionPermits, published: Mapping[str, float], split: str | None, is_given: bool
) -> Findings:
    """`permits.layout` has the partitions that are wanted. Unless they or `split` are given, any doubt that
    several would give each row once makes them 1.
    """
    name, partitions = permits.stream, permits.layout.partitions
    traits, library = _examine(feed, permits, published, split), feed.describe()[name]["library"]
    doubt = traits.doubt
    note = ""
    if not is_given and not split:
        doubt = "it declares no shards" if partitions == 1 else doubt or _doubt(traits, bool(library))
        if doubt and (partitions > 1 or not library):
            option = "--batch.partitions N, or " if name == "train" else ""
            note = (
                f"{name} is read by one loader, since {doubt}. To read it in parallel, make it right for "
                f"several workers (see `get_worker_info`), and give {option}partitions=N in its Stream or "
                "BatchQueue"
            )
        partitions = 1 if doubt else partitions
    if partitions > 1:
        split = split or ("source" if traits.splits else "stride")
        _require_independent_copies(name, traits, split, permits.strict)
        if split == "stride":
            note = (
                f"{name} does not split itself among workers, so it is split by stride: each of its "
                f"{partitions} partitions reads all of it. To read faster, split it by `get_worker_info()`"
            )
    layout = Layout(partitions, split or "source", traits.repeats, traits.jumps, permits.layout.keeps_rows)
    return Findings(layout, note, _warning(name, traits, permits.strict), library == "loader_workers")


def _examine(
    feed: Feed, permits: PartitionPermits, published: Mapping[str, float], split: str | None
) -> Traits:
    permits = replace(
        permits, layout=permits.layout._replace(split=split or "source", repeats=True, jumps=True)
    )
    permit = permits.permit(BatchId(0, 0, 0), published, reader=0, strict=False, probes=True)
    return Traits(*feed.call(permit._replace(task="probe")))


def _doubt(traits: Traits, is_from_a_library: bool) -> str:
    """A library is known to split before it shuffles. Of other code, the first rows cannot show that."""
    if traits.remembers or traits.interferes:
        return "its copies share some state, such as a set of the rows seen or an open file"
    if not traits.splits:
        return "it does not split itself among workers"
    if not is_from_a_library and (traits.draws or not traits.repeats):
        return "it draws random numbers, and may shuffle before it splits"
    return ""


def _require_independent_copies(name: str, traits: Traits, split: str, strict: bool) -> None:
    if traits.interferes or (traits.remembers and strict):
        raise StokerError(
            f"copies of the {name} data set disturb each other in one process, through a shared file, set "
            "or generator. Make that in `__iter__`, or give the stream one partition (--batch.partitions 1)"
        )
    if split == "stride" and not traits.repeats:
        raise StokerError(
            f"copies of the {name} data differ, so it cannot be split by stride. Give it one partition "
            f"(--batch.partitions 1), or split='source' if each copy may give all its rows; or {SEED_CURE}"
        )


def _warning(name: str, traits: Traits, strict: bool) -> str:
    if traits.repeats:
        return ""
    outcome = f"is refused unless you {UNCHECKED}" if strict else "may repeat or miss rows"
    cure = "have it keep nothing outside the data set from row to row" if traits.remembers else SEED_CURE
    return (
        f"the {name} data gave other rows when it was read again, so going on within an epoch after a resume "
        f"or a loader's death {outcome}; {cure}"
    )
