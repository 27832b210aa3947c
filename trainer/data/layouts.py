"""How each of a run's streams with no length is cut into partitions."""

import logging
import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from loader_workers import StokerError, Stream
from loader_workers.client.feed import Feed
from loader_workers.errors import Starved, differences
from loader_workers.plan.partitioned import Layout, default_partitions
from loader_workers.plan.seeds import derive
from loader_workers.protocol.messages import Reading
from loader_workers.streaming.permits import PartitionPermits, check_settings
from loader_workers.streaming.probe import probe
from loader_workers.streams.resumable import SEED_CURE
from trainer.config.cadence import PerStep
from trainer.config.options import Options
from trainer.ranks.group import Group
from trainer.stateful import Mismatch

log = logging.getLogger("stoker")


class StreamLayout:
    """One stream's. A checkpoint holds it once the stream has been trained on."""

    def __init__(
        self,
        name: str,
        stream: Stream,
        shards: int,
        size: int,
        options: Options,
        group: Group,
        *,
        partitions: int | None,
        lanes: bool,
        exact: bool,
    ) -> None:
        """`size` is the rows in a batch, and `shards` is 0 if the source does not tell.

        `partitions` is `--batch.partitions`, if that is meant for this stream.
        """
        check_settings(name, stream.partitions, stream.split)
        if stream.sampler is not None:
            raise StokerError(
                f"{name} is an IterableDataset, which decides its own order; give it no sampler"
            )
        self._name, self._stream, self._options, self._group = name, stream, options, group
        self._batching = {"batch": size, "drop_last": bool(stream.drop_last)}
        self.layout: Layout | None = None
        """None until `settle` has found it."""
        self.is_known_to_end = False
        """When it is evaluated."""
        self._is_trained_on, self._keeps_rows, self._exact = False, True, exact
        self._reader = group.broadcast(secrets.randbits(48))
        per_step = PerStep(options.batch.per_step or 1).largest
        self._given = stream.partitions or partitions
        self._split: str | None = stream.split
        if not stream.partitions and self._given and name != "train":
            self._given = min(self._given, shards or self._given)
        self._partitions = self._given or default_partitions(per_step, shards, self._split)
        self._lanes = per_step if lanes else 1
        if lanes and (self._given or shards or self._split):  # each lane has partitions of its own
            self._partitions = self._given or per_step * max(1, self._partitions // per_step)
            self._split = self._split or ("stride" if 0 < shards < self._partitions else None)
            if self._partitions % per_step:
                raise StokerError(f"a job with {per_step} lanes needs a multiple of {per_step} partitions")

    def resume(self, saved: Mapping[str, Any]) -> None:
        layout, stream = Layout(**saved["layout"]), self._stream
        before = saved["batching"] | {"partitions": layout.partitions, "split": layout.split}
        now = self._batching | {"partitions": stream.partitions or layout.partitions}
        if found := differences(
            now | {"split": stream.split or layout.split}, before, "now", "in the checkpoint"
        ):
            raise Mismatch(
                f"the {self._name} Stream's {'; its '.join(found)}. Change it back, or start a new run from "
                "these weights with --init"
            )
        self._partitions, self._given, self._split = layout.partitions, layout.partitions, layout.split
        self._is_trained_on, self._keeps_rows = True, layout.keeps_rows
        # With `check_batches` off, the source may have other code, or have been given a seed.
        self.layout = layout if self._options.loaders.check_batches else None

    def keep_partitions_of(self, reading: Reading) -> None:
        """For a stream that is only evaluated. Its known batch is all that a checkpoint has of its layout."""
        self._given = self._partitions = self._given or reading.partitions

    def state_dict(self) -> dict[str, Any]:
        if not self._is_trained_on or not self.layout:
            return {}
        return {"partitioned": {"layout": self.layout._asdict(), "batching": self._batching}}

    def settle(
        self, feed: Feed, learned: str, published: Mapping[str, float], may_fail: bool = False
    ) -> None:
        """A collective, until it has succeeded. Rank 0 reads the source's first rows."""
        self.layout = self.layout or self._find(feed, learned, published, may_fail)
        if self.layout and not self.layout.repeats and self._exact:
            raise StokerError(
                f"the {self._name} data gave other rows when it was read again, which --parallel exact and "
                f"--deterministic do not allow; {SEED_CURE}"
            )

    def permits(self, learned: str, training: bool) -> PartitionPermits:
        assert self.layout is not None
        return self._permits(self.layout, learned, training)

    def mark_trained_on(self) -> None:
        self._is_trained_on = True

    def _find(
        self, feed: Feed, learned: str, published: Mapping[str, float], may_fail: bool
    ) -> Layout | None:
        found: Any = None
        error, starved = "", False
        if self._group.rank == 0:
            wanted = Layout(self._partitions, "source", keeps_rows=self._keeps_rows)
            permits = self._permits(wanted, learned, training=self._name == "train")
            try:
                layout, *rest = probe(feed, permits, dict(published), self._split, bool(self._given))
                found = tuple(layout), *rest
            except StokerError as failure:
                error, starved = str(failure), isinstance(failure, Starved)
        found, error, starved = self._group.broadcast((found, error, starved))
        if error and (starved or not may_fail):
            raise (Starved if starved else StokerError)(error)
        if not found:
            return None
        fields, note, warning, self.is_known_to_end = found
        if note:
            log.info(note)
        if (layout := Layout(*fields)).partitions % self._lanes:
            raise StokerError(
                f"each of the job's {self._lanes} lanes needs a partition, and {self._name} has only one by "
                f"default. Give --batch.partitions {self._lanes} or a multiple of it, if the source splits "
                "its rows by `get_worker_info()` or ignores that"
            )
        if warning and self._group.rank == 0 and not self._exact:
            log.warning(f"warning: {warning}")
        return layout

    def _permits(self, layout: Layout, learned: str, training: bool) -> PartitionPermits:
        options = self._options
        permits = PartitionPermits(
            self._name,
            layout,
            self._batching["batch"],
            self._stream.drop_last,
            derive(options.seed, self._name),
            self._reader,
            learned,
            may_skip=options.loaders.skip_examples > 0,
            strict=options.loaders.check_batches,
        )
        if training:
            return permits
        seed = derive(permits.seed, "evaluate")
        return replace(permits, drop_last=False, seed=seed, reader=self._reader + 1, evaluates=True)
