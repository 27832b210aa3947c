"""All that a rank trains on: a reader for each stream or lane, and the values published to loaders."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from loader_workers.plan.base import Cursor, Plan
from loader_workers.protocol.messages import Permit
from trainer.config.cadence import PerStep
from trainer.data.loaders import Loaders
from trainer.data.published import PublishedValues
from trainer.data.rank_queue import RankQueue
from trainer.data.reader import Reader
from trainer.data.shares import Share, lane_share, rank_share
from trainer.data.skipped import SkippedExamples
from trainer.data.streams import Streams
from trainer.ranks.device import Device
from trainer.ranks.group import Group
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
        *,
        per_step: PerStep,
        lockstep: bool,
        publish_delay: int | None,
    ) -> None:
        self.published = PublishedValues()
        self.lanes: list[RankLane] = []
        self.lockstep = lockstep
        self._loaders, self._streams, self._skipped = loaders, streams, skipped
        self._device, self._group = device, group
        self._per_step, self._publish_delay = per_step, publish_delay
        self.readers: list[Reader] = []
        """Replaced and never changed, since the metrics server's thread reads it."""
        self._stream_readers: dict[str, Reader] = {}
        self._lane_readers: dict[int, Reader] = {}
        self._has_lanes = False  # on any rank

    @property
    def epoch(self) -> int:
        """Epochs of `train` finished. Lanes do not count epochs."""
        return self._stream_readers["train"].epoch if "train" in self._stream_readers else 0

    def reader(self, stream: str) -> Reader:
        """This rank's reader of a stream, which is opened at its first use."""
        if stream not in self._stream_readers:
            per_step, rank, ranks = self._per_step, self._group.rank, self._group.size
            at_once = math.ceil(max(count for _, count in per_step.changes) / ranks)
            self._stream_readers[stream] = self._open_reader(
                stream,
                lambda plan, cursor, step: rank_share(
                    plan, cursor, per_step.at(step), rank, ranks, self.lockstep
                ),
                lambda: self._loaders.queue_size(stream, at_once),
            )
        return self._stream_readers[stream]

    def open_lanes(self, timer: PhaseTimer) -> None:
        """Give `train` a lane for each micro-batch of a step, and open those of this rank."""
        self._has_lanes, lanes = True, self._per_step.at(0)
        positions = range(self._group.rank, lanes, self._group.size)

        def open_lane(position: int) -> Reader:
            return self._open_reader(
                "train",
                lambda plan, cursor, _: lane_share(plan, cursor, position, lanes),
                lambda: max(1, self._loaders.queue_size("train", len(positions)) // len(positions)),
            )

        self._lane_readers = {position: open_lane(position) for position in positions}
        self.lanes = [RankLane(position, reader, timer) for position, reader in self._lane_readers.items()]

    def queue(self, permits: Iterator[Permit | None], size: Callable[[], int]) -> RankQueue:
        return RankQueue(self._loaders.feed, permits, size, self._device, self._skipped)

    def refill(self) -> None:
        for reader in self.readers:
            reader.refill()

    def are_ready(self) -> bool:
        return all(map(Reader.is_ready, self.readers))

    def wait_until_ready(self) -> None:
        for reader in self.readers:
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
        self, stream: str, split: Callable[[Plan, Cursor, int], Share], size: Callable[[], int]
    ) -> Reader:
        reader = Reader(
            self._streams,
            stream,
            split,
            lambda permits: self.queue(permits, size),
            self.published,
            self._publish_delay,
        )
        self.readers = [*self.readers, reader]
        return reader
