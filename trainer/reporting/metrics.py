"""A rank's Prometheus metrics. They are computed at each scrape, so they cost nothing in between."""

from collections import Counter
from collections.abc import Iterator
from time import time
from typing import Any

import torch
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from loader_workers.metrics import cache_families, family
from trainer.data.inputs import Inputs
from trainer.ranks.rank import Rank
from trainer.reporting.diagnosis import CAUSES
from trainer.reporting.status import RunStatus
from trainer.step.update import Updaters

DEFAULT_PORT = 9400
MAX_REPORTED = 200
"""The most series of `trainer_reported`, so that a job cannot flood Prometheus with names."""


class RankCollector(Collector):
    def __init__(self, rank: Rank, updaters: Updaters, status: RunStatus, inputs: Inputs) -> None:
        self._rank, self._updaters, self._status, self._inputs = rank, updaters, status, inputs
        self._started, self._first_step = time(), rank.progress.step

    def collect(self) -> Iterator[Metric]:
        yield from self._training_metrics()
        yield from self._fault_metrics()
        yield from self._mirror_metrics()
        yield from self._data_metrics()

    def _training_metrics(self) -> Iterator[Metric]:
        progress, status, updater, one = self._rank.progress, self._status, self._updaters.first, self._family
        # The host reads an outcome one update late.
        known = updater.history.known_outcome if progress.step > 1 else None
        saved = status.latest_checkpoint
        yield one("steps_total", "Steps finished, over all restarts.", progress.step)
        yield one(
            "skipped_steps_total",
            "Updates with gradients that were not finite.",
            sum(u.history.skips for u in self._updaters.values()),
        )
        yield one("target_steps", "The step at which the run should end.", status.target_steps)
        yield one("epoch", "Epochs finished.", progress.epoch)
        yield one("loss", "The mean loss of a recent step, over all ranks.", known and known.loss)
        yield one(
            "gradient_norm", "That step's gradient norm, before clipping.", known and known.gradient_norm
        )
        yield one(
            "learning_rate",
            "The first parameter group's rate.",
            updater.learning_rate if progress.step > self._first_step else None,
        )
        yield one("start_timestamp_seconds", "When this process began to train.", self._started)
        yield one(
            "checkpoint_timestamp_seconds",
            "When the newest checkpoint was written.",
            saved[1] if saved else None,
        )
        reported = dict(list(status.reported.items())[:MAX_REPORTED])
        yield one("reported", "The latest value of each entry in metrics.jsonl.", reported, "name")
        causes = {cause: cause == status.diagnosis.cause for cause in CAUSES} if status.diagnosis else {}
        yield one("diagnosis", "1 for what held the run back in the last report.", causes, "cause")
        missing = status.diagnosis.more_loaders if status.diagnosis else None
        yield one("missing_loaders", "Loader processes that the last report advised adding.", missing)
        wanted = status.diagnosis.loaders_wanted if status.diagnosis and not self._rank.group.rank else None
        yield one("loaders_wanted", "Loader processes that would keep the run fed, with headroom.", wanted)
        yield one("mfu_ratio", "Model FLOPs over the GPUs' 16-bit peak.", status.reported.get("train/mfu"))
        memory = torch.cuda.memory_reserved(self._rank.device.torch) if self._rank.device.cuda else None
        yield one("device_memory_bytes", "GPU memory that torch holds.", memory)

    def _fault_metrics(self) -> Iterator[Metric]:
        setbacks, one = self._status.setbacks, self._family
        yield one("restarts_total", "Times that the run has resumed.", self._rank.progress.restarts)
        yield one("recoveries_total", "Those restarts that needed no launcher.", setbacks.recoveries)
        yield one("lost_steps_total", "Steps that faults have had the run take again.", setbacks.lost_steps)
        yield one(
            "lost_seconds_total", "Time from faults until the run had caught up.", setbacks.lost_seconds
        )
        yield one("goodput_ratio", "The share of the run's time that no fault has taken.", setbacks.goodput)
        yield one(
            "replica_differences_total",
            "Times that a rank's weights or optimizer state differed from the others'.",
            setbacks.differences,
            "differing_rank",
        )
        labels = ["rank", "frozen_rank", "host"]
        frozen = GaugeMetricFamily("trainer_frozen_rank", "1 for a rank that has gone silent.", labels=labels)
        for rank, host in self._status.frozen.items():
            frozen.add_metric([str(self._rank.group.rank), str(rank), host], 1)
        yield frozen

    def _mirror_metrics(self) -> Iterator[Metric]:
        mirror, one = self._status.mirror, self._family
        yield one(
            "mirror_step", "The step of the mirror's newest checkpoint.", mirror.step if mirror else None
        )
        yield one(
            "mirror_lag_seconds",
            "How long the run has had a newer checkpoint than its mirror.",
            mirror.lag_seconds if mirror else None,
        )
        yield one(
            "mirror_failing",
            "1 if the last try at the mirror failed.",
            bool(mirror.error) if mirror else None,
        )

    def _data_metrics(self) -> Iterator[Metric]:
        feed, one = self._inputs.loaders.feed, self._family
        readers, seconds = self._inputs.readers, self._rank.timer.seconds()
        ready, capacity = Counter[str](), Counter[str]()
        for reader in readers:
            ready[reader.stream] += reader.arrived()
            capacity[reader.stream] += reader.queue_size()
        received = sum(stats.received_bytes for stats in list(feed.stats.values()))
        yield one(
            "examples_total", "Examples that this rank has trained on.", sum(r.examples for r in readers)
        )
        yield one("phase_seconds_total", "Time by phase.", seconds, "phase")
        # On a GPU this is the device's idle time. The host runs ahead, so it waits far longer.
        yield one("data_wait_seconds_total", "Time lost to getting batches.", seconds["data"])
        yield one("queue_batches", "Batches that have arrived and are not yet taken.", ready, "stream")
        yield one("queue_capacity_batches", "Permits.", capacity, "stream")
        yield one("loaders", "Loader processes within reach.", feed.loaders)
        yield one("local_loaders", "Those of them on this machine.", feed.local_loaders)
        slow = feed.slow_hosts()
        yield one("slow_hosts", "Loader hosts that are slow.", len(slow))
        yield one("host_slowdown", "A slow host's time for a batch, over the usual host's.", slow, "host")
        yield one(
            "permits_hedged_total", "Permits given to a second host before they were overdue.", feed.hedged
        )
        yield one("permits_reissued_total", "Permits given to a second loader.", feed.reissued)
        yield one("io_retries_total", "I/O errors of the data set that were retried.", feed.retries)
        yield one("received_bytes_total", "Bytes of batches received.", received)
        yield from cache_families("trainer", feed.stats, rank=str(self._rank.group.rank))
        yield one("dropped_messages_total", "Malformed messages.", feed.dropped)
        yield one(
            "skipped_examples_total",
            "Failing examples that were left out.",
            len(self._inputs.skipped.examples),
        )

    def _family(self, name: str, text: str, value: Any, label: str = "") -> Metric:
        return family(f"trainer_{name}", text, value, label, rank=str(self._rank.group.rank))
