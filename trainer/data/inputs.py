"""All that a rank trains on: a reader for each stream or lane, and the values published to loaders."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from loader_workers import StokerError
from loader_workers.plan.base import Plan
from loader_workers.plan.seeds import derive
from loader_workers.protocol.messages import Permit
from loader_workers.streaming.cursor import StreamCursor
from loader_workers.streaming.peers import Alone, Peers
from loader_workers.streaming.queue import Dealing, StreamQueue
from trainer.config.cadence import PerStep
from trainer.data.indexed_reader import IndexedReader
from trainer.data.loaders import Loaders
from trainer.data.lockstep import Lockstep
from trainer.data.partitioned_reader import PartitionedReader
from trainer.data.published import PublishedValues
from trainer.data.rank_queue import RankQueue
from trainer.data.reader import Reader
from trainer.data.shares import Split, lane_share, rank_share
from trainer.data.skipped import SkippedExamples
from trainer.data.streams import Streams
from trainer.ranks.device import Device
from trainer.ranks.group import Group
from trainer.ranks.stop import Stopper
from trainer.ranks.timer import PhaseTimer
from trainer.stateful import Stateful


class RankLane:
    """The `Lane` of the job API."""

    def __init__(self, position: int, reader: Reader, timer: PhaseTimer) -> None:
        self.position = position
        self.state: dict[str, Any] = {}
        self._reader, self._timer = reader, timer

    def take(self) -> Any:
        with self._timer.during("data"):
            return self._reader.take()[0]


class Inputs(Stateful):
    def __init__(
        self,
        loaders: Loaders,
        streams: Streams,
        skipped: SkippedExamples,
        device: Device,
        group: Group,
        stopper: Stopper,
        *,
        per_step: PerStep,
        lockstep: Lockstep | None,
        pads: bool,
        publish_delay: int | None,
        on_device: Callable[[Any], Any] | None,
    ) -> None:
        self.published = PublishedValues()
        self.lanes: list[RankLane] = []
        self.lockstep = lockstep
        self.pads = pads
        """A rank with too few micro-batches runs copies that count for nothing, as FSDP needs."""
        self._loaders, self._streams, self._skipped = loaders, streams, skipped
        self._device, self._group, self._stopper = device, group, stopper
        self._per_step, self._publish_delay = per_step, publish_delay
        self._on_device = on_device
        self.on_batch: Callable[[Any, Permit], None] | None = None
        """Is shown each batch that is taken, if it is set before any reader is opened."""
        self.readers: list[Reader] = []
        """Replaced and never changed, since the metrics server's thread reads it."""
        self._stream_readers: dict[str, Reader] = {}
        self._lane_readers: dict[int, Reader] = {}
        self._has_lanes = False  # on any rank

    @property
    def epoch(self) -> int:
        """Epochs of `train` finished. Lanes do not count epochs."""
        return self._stream_readers["train"].epoch if "train" in self._stream_readers else 0

    @property
    def live_partitions(self) -> int:
        """Of `train` on all ranks, and so the most loaders that it can keep busy. 0 if it has a length."""
        readers = [reader for reader in self.readers if reader.stream == "train"]
        return (
            readers[0].live_partitions() * (self._per_step.largest if self._has_lanes else 1)
            if readers
            else 0
        )

    def reader(self, stream: str) -> Reader:
        """This rank's reader of a stream, which is opened at its first use."""
        if stream not in self._stream_readers:
            per_step = self._per_step
            at_once = math.ceil(per_step.largest / self._group.size)
            self._stream_readers[stream] = self._open_reader(
                stream,
                partial(self.shares_of, stream, True, per_step.at),
                Dealing(per_step.at, per_step.largest, self.tail_of(stream, training=True)),
                self._group,
                lambda: self._loaders.queue_size(stream, at_once),
            )
        return self._stream_readers[stream]

    def shares_of(self, stream: str, training: bool, count: Callable[[int], int]) -> tuple[Plan, Split]:
        """The plan of a data set with a length, and this rank's shares of `count(step)` micro-batches."""
        rank, ranks = self._group.rank, self._group.size
        if self.lockstep:
            rounds = self.lockstep.rounds(stream, training)
            return rounds.plan, lambda cursor, step: rounds.share(cursor, count(step), rank)
        plan = self._streams.plan(stream, training)
        return plan, lambda cursor, step: rank_share(plan, cursor, count(step), rank, ranks, self.pads)

    def tail_of(self, stream: str, training: bool) -> str:
        """`Dealing.tail`, if the stream has no length."""
        if self.lockstep and stream in self._streams.layouts:
            return self.lockstep.tail(stream, training)
        return "padding" if self.pads else "short"

    def open_lanes(self, timer: PhaseTimer) -> None:
        """Give `train` a lane for each micro-batch of a step, and open those of this rank."""
        self._has_lanes, lanes = True, self._per_step.at(0)
        positions = range(self._group.rank, lanes, self._group.size)

        def shares_of(position: int) -> tuple[Plan, Split]:
            plan = self._streams.plan("train", training=True)
            return plan, lambda cursor, _: lane_share(plan, cursor, position, lanes)

        def open_lane(position: int) -> Reader:
            return self._open_reader(
                "train",
                partial(shares_of, position),
                Dealing(lambda _: 1, 1, lane=(position, lanes)),
                Alone(),
                lambda: max(1, self._loaders.queue_size("train", len(positions)) // len(positions)),
            )

        self._lane_readers = {position: open_lane(position) for position in positions}
        self.lanes = [RankLane(position, reader, timer) for position, reader in self._lane_readers.items()]

    def queue(self, permits: Iterator[Permit | None], size: Callable[[], int]) -> RankQueue:
        queue = RankQueue(self._loaders.feed, permits, size, self._device, self._skipped)
        queue.transform = self._transform
        return queue

    def stream_queue(
        self,
        stream: str,
        training: bool,
        peers: Peers,
        size: Callable[[], int],
        dealing: Dealing,
        cursor: StreamCursor,
    ) -> StreamQueue:
        permits = self._streams.partition_permits(stream, self.published.current, training)
        queue = StreamQueue(self._loaders.feed, permits, size, self._device.copier, peers, dealing, cursor)
        queue.transform = self._transform
        return queue

    def refill(self) -> None:
        for reader in self.readers:
            reader.refill()

    def are_ready(self) -> bool:
        return all(reader.is_ready() for reader in self.readers)

    def wait_until_ready(self) -> None:
        # A rank that failed alone first would leave the others in a collective.
        for reader in sorted(self.readers, key=lambda reader: not reader.is_collective):
            reader.wait_until_ready()

    def state_dict(self) -> dict[str, Any]:
        mine = {
            lane.position: {"state": lane.state, "reader": self._lane_readers[lane.position].state_dict()}
            for lane in self.lanes
        }
        per_rank = self._group.all_gather(mine) if self._has_lanes else []
        return {
            **self.published.state_dict(),
            "streams": {name: reader.state_dict() for name, reader in self._stream_readers.items()},
            "lanes": dict(sorted(item for lanes in per_rank for item in lanes.items())),
        }

    def check(self, saved: Mapping[str, Any]) -> None:
        for reader, state in self._readers_with_state(saved):
            reader.check(state)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.published.load_state_dict(saved)
        for reader, state in self._readers_with_state(saved):
            reader.load_state_dict(state)
        for lane in self.lanes:
            lane.state = self._device.move(saved["lanes"][lane.position]["state"])

    def _readers_with_state(self, saved: Mapping[str, Any]) -> Iterator[tuple[Reader, Any]]:
        for name, state in saved["streams"].items():
            yield self.reader(name), state
        for position, reader in self._lane_readers.items():
            yield reader, saved["lanes"][position]["reader"]

    def _open_reader(
        self,
        stream: str,
        shares: Callable[[], tuple[Plan, Split]],
        dealing: Dealing,
        peers: Peers,
        size: Callable[[], int],
    ) -> Reader:
        """`shares` is for a data set with a length, and `dealing` and `peers` for a stream with none."""
        reader: Reader
        published, delay = self.published, self._publish_delay
        if stream in self._streams.layouts:
            dealing = replace(dealing, interrupt=self._stopper.check)
            make_queue = partial(self.stream_queue, stream, True, peers, size)
            reader = PartitionedReader(
                stream, dealing, make_queue, self._skipped, published, delay, peers.size > 1
            )
        else:
            reader = IndexedReader(
                self._streams, stream, *shares(), partial(self.queue, size=size), published, delay
            )
        self.readers = [*self.readers, reader]
        return reader

    @property
    def _transform(self) -> Callable[[Any, Permit], Any] | None:
        return self._finish_batch if self._on_device or self.on_batch else None

    def _finish_batch(self, batch: Any, permit: Permit) -> Any:
        if self._on_device:
            with self._device.seeded(derive(permit.seed, "on_device")):
                batch = self._on_device(batch)
            if batch is None:
                raise StokerError("the job's `on_device` must return the batch, but returned None")
        if self.on_batch:
            self.on_batch(batch, permit)
        return batch
