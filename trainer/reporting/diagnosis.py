"""What holds a run back, and what to change. Pure: times go in, a cause and a number come out."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median_low

CAUSES = ("loaders", "permits", "network", "straggler", "host", "partitions", "compute")

# Shares of wall time that may be lost before a cause is named. Some reduction is always needed.
_DATA_WAIT = 0.05
_STRAGGLE = 0.10
_REDUCTION = 0.30

_COPIED_BYTES = 64 << 20  # Python's and torch's own objects account for less
_HOST_BOUND = 0.5  # of the backward passes
_SATURATED = 0.75  # loaders that build for this share of the time have no room to catch up
_HEADROOM = 1.15  # a fleet that only just matches demand never refills the queue
_UTILIZATION = 0.75  # that an autoscaler should aim for: build times vary, and a step waits for the slowest
_GROWTH, _LEAST_GROWTH = 3, 16
"""Advice adds at most this many times the loaders there are, or else this many loaders.

A starved run shows little of how fast it would be, and storage or the network may give out first.
"""


@dataclass(frozen=True)
class Usage:
    """One rank over one window of training steps. Validation and saving are left out."""

    rank: int
    steps: int
    seconds: float
    data_seconds: float
    """The time spent getting this rank's batches."""
    blocked_seconds: float
    """The time spent idle until a batch came. The rest of `data_seconds` is unpacking and copying."""
    compute_seconds: float
    """Forward, backward and update."""
    peer_seconds: float
    """Waiting for other ranks, and reduction."""
    batches: int
    build_seconds: float
    """What loaders spent building those batches."""
    queued_seconds: float
    """What their permits waited in a loader host before building began. Local loaders report 0."""
    trip_seconds: float
    """The time from sending each permit to reading its answer. It is meaningful only on a starved rank."""
    received_bytes: int
    queue_size: int
    loaders: float
    """This rank's share of the loader processes that it reaches. 0 when it builds batches itself."""
    mean_loaders: float = 0.0
    """That share on average over the window, in which loaders may have come or gone. 0 if not known."""
    host_bound: float = 0.0
    """On a GPU, the share of recent backward passes at whose end the GPU had no kernel left to run."""
    partitions: int = 0
    """The partitions of a training stream with no length that have rows left. One loader reads each."""
    could_use_graphs: bool = False
    """`--cuda_graphs` is off, and the job and the parallel mode allow it."""
    rereads: bool = False
    """The run is past its first epoch of a data set with a length."""
    cached: bool = False
    """The training data is read through `Cached`."""
    cache_full: bool = False
    """That cache has had no room for an example."""
    cache_hits: int = 0
    cache_misses: int = 0
    cache_bytes: int = 0
    copied_bytes: int = 0
    """This and the three before are as in `StreamStats`, over all streams and since the process started."""

    @property
    def starved_seconds(self) -> float:
        """A GPU keeps working while its host is blocked, so no more than `data_seconds` is lost."""
        return min(self.data_seconds, self.blocked_seconds)

    @property
    def work_seconds(self) -> float:
        """The time in which the rank waited for nothing."""
        return self.seconds - self.starved_seconds - self.peer_seconds


@dataclass(frozen=True)
class Diagnosis:
    cause: str
    """One of `CAUSES`."""
    message: str
    data_wait: float = 0.0
    """The largest share of its time that any rank waits for data."""
    more_loaders: int = 0
    """Loader processes to add, when the cause is `loaders`."""
    loaders_wanted: int | None = None
    """How many loader processes the run should have, with headroom. It may be fewer than there are."""


def diagnose(usages: Sequence[Usage]) -> Diagnosis:
    """Name whichever costs most: waiting for data, for one rank, reduction, or launching kernels."""
    usages = [usage for usage in usages if usage.seconds > 0]
    if not usages:
        return Diagnosis("compute", "no training step has been timed yet")
    found = _find_cause(usages)
    loaders = round(sum(usage.loaders for usage in usages))
    building = sum(usage.build_seconds for usage in usages)
    if found.cause == "loaders":
        wanted = math.ceil(building / _unstarved_seconds(usages) / _UTILIZATION)
        wanted = min(wanted, loaders + _most_to_add(loaders))
    else:
        wanted = math.ceil(building / max(usage.seconds for usage in usages) / _UTILIZATION)
    partitions = max(usage.partitions for usage in usages)
    message = ". ".join([found.message, *_memory_advice(usages, found.cause)])
    return replace(found, message=message, loaders_wanted=max(1, min(wanted, partitions or wanted)))


def _memory_advice(usages: Sequence[Usage], cause: str) -> Iterator[str]:
    if cause in ("loaders", "permits") and any(usage.rereads for usage in usages):
        if not any(usage.cached for usage in usages):
            yield (
                "The loaders also repeat their work in every epoch: loader_workers.Cached would decode each "
                "example once"
            )
        elif any(usage.cache_full for usage in usages):
            size = max(usage.cache_bytes for usage in usages)
            yield (
                f"Cached is full at {size / 1e6:,.0f} MB: raise its max_bytes, give it a folder on a fast "
                "disk, or cache smaller examples"
            )
    if (copied := max(usage.copied_bytes for usage in usages)) > _COPIED_BYTES:
        yield (
            f"A loader's private memory has grown by {copied / 1e6:,.0f} MB, as it does when it reads a "
            "large Python list: keep such a list in a loader_workers.SharedList"
        )


def _find_cause(usages: Sequence[Usage]) -> Diagnosis:
    # Ranks move in step, so the worst of them sets the pace and a mean would hide it.
    wait = max(usage.starved_seconds / usage.seconds for usage in usages)
    slowest = max(usages, key=lambda usage: usage.work_seconds)
    straggle = (slowest.work_seconds - median_low(usage.work_seconds for usage in usages)) / slowest.seconds
    reduction = min(usage.peer_seconds / usage.seconds for usage in usages) if len(usages) > 1 else 0.0

    if wait >= _DATA_WAIT and wait >= max(straggle, reduction - _REDUCTION):
        return _diagnose_starvation(usages, wait)
    if straggle >= _STRAGGLE and straggle >= reduction - _REDUCTION:
        return Diagnosis("straggler", _describe_straggler(usages, slowest, straggle), wait)
    if reduction >= _REDUCTION:
        return Diagnosis(
            "network",
            f"ranks spend {reduction:.0%} of the time combining gradients: their link is slow, or they "
            "share cores; a larger --batch.per_step would combine less often",
            wait,
        )
    idlest = max(usages, key=lambda usage: usage.host_bound)
    if idlest.host_bound >= _HOST_BOUND:
        return Diagnosis("host", _describe_slow_host(usages, idlest), wait)
    computing = fmean(usage.compute_seconds / usage.seconds for usage in usages)
    unpacking = fmean((usage.data_seconds - usage.starved_seconds) / usage.seconds for usage in usages)
    message = f"compute-bound: ranks compute {computing:.0%} of the time and wait for data {wait:.0%}"
    if unpacking >= _DATA_WAIT:
        message += f", and unpacking batches takes {unpacking:.0%}"
    return Diagnosis("compute", f"{message}; more loaders would not help", wait)


def _describe_slow_host(usages: Sequence[Usage], idlest: Usage) -> str:
    whose = "the GPU" if len(usages) == 1 else f"rank {idlest.rank}'s GPU"
    graphs = "--cuda_graphs true, " if idlest.could_use_graphs else ""
    return (
        f"host-bound: {whose} runs kernels faster than Python launches them, and had none left after "
        f"{idlest.host_bound:.0%} of the backward passes; use {graphs}"
        "larger micro-batches (--batch.size), --compile, or a faster CPU with a core free for each rank"
    )


def _transit_seconds(usage: Usage) -> float:
    """The seconds that a rank's batches spent on the network, at the least."""
    if not usage.queued_seconds:  # none came from a loader host
        return 0.0
    # A rank reads answers only between steps, so each answer may have lain unread for a step.
    unread = usage.batches * (usage.seconds - usage.starved_seconds) / max(1, usage.steps)
    return usage.trip_seconds - usage.build_seconds - usage.queued_seconds - unread


def _describe_straggler(usages: Sequence[Usage], slowest: Usage, straggle: float) -> str:
    opening = f"the other ranks wait for rank {slowest.rank} {straggle:.0%} of the time"
    usual = median_low(usage.batches for usage in usages)
    if slowest.batches > 1.1 * usual:
        return (
            f"{opening}; it runs more micro-batches, as when --batch.per_step, or an epoch's short last "
            f"step, is not a multiple of {len(usages)}"
        )
    return f"{opening}; check its device, and what else runs on its host"


def _most_to_add(loaders: float) -> int:
    return max(math.ceil(_GROWTH * loaders), _LEAST_GROWTH)


def _unstarved_seconds(usages: Sequence[Usage]) -> float:
    """How long the window would have taken with full queues."""
    most_starved = max(usages, key=lambda usage: usage.starved_seconds / usage.seconds)
    # Part of the time spent on peers is really their wait for data, so only the rest counts as reduction.
    reduction = max(0.0, min(usage.peer_seconds for usage in usages) - most_starved.starved_seconds)
    return max(max(usage.work_seconds for usage in usages) + reduction, most_starved.seconds / 1000)


def _diagnose_starvation(usages: Sequence[Usage], wait: float) -> Diagnosis:
    """Tell apart the three places where a permit spends its time: queued, in a loader, on the network."""
    most_starved = max(usages, key=lambda usage: usage.starved_seconds / usage.seconds)
    # Ranks that share saturated loaders are all short of loaders, even if one rank does all the waiting
    # while the others wait for it. All ranks share loader hosts, and one host's ranks share local loaders.
    starved = [
        usage
        for usage in usages
        if most_starved.queued_seconds
        or usage.starved_seconds / usage.seconds >= wait / 2
        or usage.build_seconds > _SATURATED * usage.loaders * usage.seconds
    ]
    who = "ranks wait" if len(starved) > 1 or len(usages) == 1 else f"rank {most_starved.rank} waits"
    opening = f"{who} for data {wait:.0%} of the time"

    unstarved_seconds = _unstarved_seconds(usages)
    loaders = sum(usage.loaders for usage in starved)
    building = sum(usage.build_seconds for usage in starved)
    queued = sum(usage.queued_seconds for usage in starved)
    transit = sum(map(_transit_seconds, starved))
    mean_loaders = sum(usage.mean_loaders for usage in starved) or loaders
    busy = building / (mean_loaders * most_starved.seconds) if loaders else 1.0

    partitions = max(usage.partitions for usage in usages)
    if 0 < partitions <= round(sum(usage.loaders for usage in usages)) and building > transit:
        return Diagnosis(
            "partitions",
            f"{opening}; the data has {partitions} partition{'s' * (partitions > 1)} left, each read by one "
            "loader, so more loaders would not help. A new run can have more: raise --batch.partitions, with "
            "a source that splits its rows by `get_worker_info()`",
            wait,
        )

    # Permits are queued even when this run uses little of a fleet, if other runs use the rest.
    if busy >= _SATURATED or queued > max(building, transit):
        more = max(1, math.ceil(_HEADROOM * building / unstarved_seconds - loaders * min(busy, 1.0) - 1e-9))
        if more > (most := _most_to_add(loaders)):
            advice = f"steps are far quicker than batches, so add {most} loaders and look again"
            return Diagnosis("loaders", f"{opening}; {advice}", wait, most)
        advice = "1 more loader" if more == 1 else f"about {more} more loaders"
        return Diagnosis("loaders", f"{opening}; {advice} would end that", wait, more)

    # By Little's law, this many of the rank's batches are in flight when it never waits.
    in_flight = (most_starved.build_seconds + most_starved.queued_seconds) / unstarved_seconds
    if most_starved.queue_size > in_flight and transit > building + queued:
        batches = max(1, sum(usage.batches for usage in starved))
        rate = sum(usage.received_bytes / usage.seconds for usage in starved) / 1e6
        return Diagnosis(
            "network",
            f"{opening}; a batch takes {1000 * building / batches:.0f} ms to build but "
            f"{1000 * transit / batches:.0f} ms to arrive, at {rate:.1f} MB/s in all; the link would have to "
            f"carry {rate * most_starved.seconds / unstarved_seconds:.1f} MB/s, and if it can, "
            "raise --queue.size",
            wait,
        )

    size = max(2 * most_starved.queue_size, math.ceil(_HEADROOM * in_flight) + 1)
    return Diagnosis(
        "permits",
        f"{opening} while loaders are idle {1 - busy:.0%} of theirs; "
        f"raise --queue.size from {most_starved.queue_size} to about {size}",
        wait,
    )
