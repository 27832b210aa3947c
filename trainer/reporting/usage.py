"""Measures what a rank did over a window of steps, for reports and for the diagnosis."""

from collections.abc import Mapping
from time import monotonic
from typing import Any

from loader_workers.client.feed import StreamStats
from trainer.data.inputs import Inputs
from trainer.ranks.rank import Rank
from trainer.ranks.timer import STEP_PHASES
from trainer.reporting.diagnosis import Usage

_FEED_STATS = (
    "batches",
    "build_seconds",
    "queued_seconds",
    "trip_seconds",
    "blocked_seconds",
    "received_bytes",
)


class UsageMeter:
    def __init__(self, rank: Rank, inputs: Inputs, could_use_graphs: bool) -> None:
        self._rank, self._inputs, self._could_use_graphs = rank, inputs, could_use_graphs

    def counters(self) -> dict[str, Any]:
        """Running totals: `step`, `examples`, each phase's seconds, and the feed's statistics."""
        self._rank.timer.update_totals()
        readers, stats = self._inputs.readers, self._training_stats()
        return {
            "step": self._rank.progress.step,
            "examples": sum(reader.examples for reader in readers),
            "clock": (now := monotonic()),
            "loader_seconds": self._inputs.loaders.loader_seconds(now),
            **self._rank.timer.seconds(),
            **{key: sum(getattr(one, key) for one in stats) for key in _FEED_STATS},
        }

    def usage(self, window: Mapping[str, Any]) -> Usage:
        stats, progress = self._inputs.loaders.feed.stats.values(), self._rank.progress
        training = self._training_stats()
        is_later_epoch = progress.epoch - progress.epoch_ended > 0
        return Usage(
            rank=self._rank.group.rank,
            steps=window["step"],
            seconds=sum(window[phase] for phase in STEP_PHASES),
            data_seconds=window["data"],
            compute_seconds=window["forward"] + window["backward"] + window["update"],
            peer_seconds=window["reduce"],
            queue_size=sum(one.queue_size() for one in self._inputs.readers if one.stream == "train"),
            loaders=self._inputs.loaders.per_rank,
            mean_loaders=window["loader_seconds"] / window["clock"],
            partitions=self._inputs.live_partitions,
            host_bound=self._rank.timer.host_bound,
            could_use_graphs=self._could_use_graphs,
            rereads=is_later_epoch and "train" not in self._inputs.streams.layouts,
            cached=any(one.cache_hits or one.cache_misses for one in training),
            cache_hits=sum(one.cache_hits for one in stats),
            cache_misses=sum(one.cache_misses for one in stats),
            cache_bytes=max((one.cache_bytes for one in stats), default=0),
            cache_full=any(one.cache_full for one in training),
            copied_bytes=max((one.copied_bytes for one in stats), default=0),
            **{key: window[key] for key in _FEED_STATS},
        )

    def _training_stats(self) -> list[StreamStats]:
        streams = {reader.stream for reader in self._inputs.readers}
        return [self._inputs.loaders.feed.stats[stream] for stream in streams]


def window_between(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    """The difference of two results of `UsageMeter.counters`."""
    return {key: after[key] - before[key] for key in before}
