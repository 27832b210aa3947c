"""A `BatchQueue`'s epochs of a stream with no length."""

import logging
import secrets
import warnings
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from loader_workers.batch_queue.epochs import CURE, Setup, require_same, require_same_batch
from loader_workers.client.inline_feed import InlineFeed
from loader_workers.client.known_batches import KnownBatch
from loader_workers.errors import StokerError
from loader_workers.plan.partitioned import KIND, Layout, Position, cuttable_rows, default_partitions
from loader_workers.plan.seeds import derive
from loader_workers.streaming.cursor import StreamCursor
from loader_workers.streaming.peers import Peers
from loader_workers.streaming.permits import PartitionPermits, check_settings
from loader_workers.streaming.probe import probe
from loader_workers.streaming.queue import Dealing, StreamQueue
from loader_workers.streams.resumable import SEED_CURE

log = logging.getLogger("stoker")


class StreamedEpochs:
    def __init__(self, setup: Setup, peers: Peers, partitions: int | None, split: str | None) -> None:
        check_settings(setup.stream, partitions, split)
        self._setup, self._peers, self._partitions, self._split = setup, peers, partitions, split
        self._identity = {"plan": KIND, **{key: setup.description[key] for key in ("shards", "fingerprint")}}
        self._identity |= {"batch_size": setup.batch_size, "seed": setup.seed}
        self._identity |= {"drop_last": setup.drop_last, "ranks": setup.ranks}
        self._cursor = StreamCursor()
        self._layout: Layout | None = None
        self._digests: Mapping[str, str] = {}  # of the first batch, if it repeats
        self._permits: PartitionPermits | None = None  # once the ranks have agreed on them
        self._queue: StreamQueue | None = None

    @property
    def epoch(self) -> int:
        return self._cursor.position.epoch

    def __len__(self) -> int:
        raise TypeError("a BatchQueue of an IterableDataset has no length")

    def take(self) -> Any:
        queue = self._queue or self._start()
        try:
            queue.deal()
            if not queue.steps:
                raise StokerError(queue.failure)
            batch = queue.batch_of(queue.requests.popleft())
            step = queue.end_step()
        except BaseException:
            self.pause()
            raise
        self._cursor = self._cursor.moved(step.after, step.bookmarks)
        return batch

    def end_epoch(self) -> None:
        self.pause()
        self._cursor = StreamCursor(Position(self.epoch + 1))

    def pause(self) -> None:
        if self._queue:
            self._queue.close()
        self._queue = None

    def state_dict(self) -> dict[str, Any]:
        known = {"layout": self._layout and self._layout._asdict(), "first_batch": dict(self._digests)}
        return {**self._identity, **known, "cursor": self._cursor.dump()}

    def load_state_dict(self, state: Mapping[str, Any], is_open: bool) -> None:
        saved = {key: value for key, value in state.items() if key not in ("layout", "first_batch", "cursor")}
        require_same(self._identity, saved)
        if layout := state["layout"] and Layout(**state["layout"]):
            before = {"partitions": layout.partitions, "split": layout.split}
            given = {
                "partitions": self._partitions or layout.partitions,
                "split": self._split or layout.split,
            }
            require_same(given, before)
        self.pause()
        self._cursor, self._layout, self._permits = StreamCursor.load(state["cursor"]), layout, None
        self._digests = state["first_batch"] if self._setup.checks else {}

    def _start(self) -> StreamQueue:
        setup = self._setup
        self._permits = self._permits or self._agree()
        tail = "short" if setup.ranks == 1 else "dropped" if setup.drop_last else "even"
        dealing = Dealing(lambda _: setup.ranks, setup.ranks, tail)
        self._queue = StreamQueue(
            setup.feed, self._permits, setup.permits, setup.copier, self._peers, dealing, self._cursor
        )
        self._queue.fill()
        return self._queue

    def _agree(self) -> PartitionPermits:
        """Each rank reads the source's first rows, and all must find the same."""
        setup, error = self._setup, None
        try:
            permits, digests = self._examine()
            found: Any = secrets.randbits(48), tuple(permits.layout), dict(digests)
        except StokerError as failure:
            error, found = failure, str(failure)
        everyones = self._peers.all_gather(found)
        if error:
            raise error
        for rank, theirs in enumerate(everyones):
            if isinstance(theirs, str):
                raise StokerError(f"rank {rank} cannot read {setup.stream}: {theirs}")
            if setup.checks and theirs[1:] != everyones[0][1:]:
                raise StokerError(
                    f"rank {rank}'s {setup.stream} begins with other rows than rank 0's. Give every rank the "
                    "whole stream, with the same seeds and not split by rank: BatchQueue shares it out"
                )
        reader, layout, _ = everyones[0]
        self._layout, self._digests = Layout(*layout), digests
        if setup.checks and digests:
            setup.feed.require([KnownBatch(permits.first({}), digests)], CURE)
        setup.feed.wait_for_hosts()
        return replace(permits, layout=self._layout, reader=reader)

    def _examine(self) -> tuple[PartitionPermits, Mapping[str, str]]:
        setup, layout, feed = self._setup, self._layout, self._setup.feed
        partitions = self._partitions or default_partitions(
            setup.ranks, setup.description["shards"], self._split
        )
        permits = PartitionPermits(
            setup.stream,
            layout or Layout(partitions, "source", keeps_rows=True),
            setup.batch_size,
            setup.drop_last,
            derive(setup.seed, setup.stream),
            strict=setup.checks,
            kept_rows=cuttable_rows(setup.ranks) if setup.ranks > 1 and not setup.drop_last else 0,
        )
        feed.describe()
        if not layout or not setup.checks:
            split = layout.split if layout else self._split
            layout, note, warning, _ = probe(feed, permits, {}, split, bool(layout or self._partitions))
            permits = replace(permits, layout=layout)
            if note:
                log.info(note)
            if warning and setup.ranks > 1 and setup.checks:
                raise StokerError(
                    f"the {setup.stream} data gave other rows when it was read again, so it cannot be "
                    f"checked that every rank has the whole stream. If each has, give {CURE}; or {SEED_CURE}"
                )
            if warning:
                warnings.warn(warning, stacklevel=6)
        return permits, self._first_batch(permits) if layout.repeats else {}

    def _first_batch(self, permits: PartitionPermits) -> Mapping[str, str]:
        """Its digests. The data set here comes before the hosts'."""
        setup, saved, known = self._setup, self._digests, None
        if setup.has_hosts and setup.own_spec and setup.checks:
            with suppress(StokerError), closing(InlineFeed(setup.own_spec)) as here:
                known = here.known_batch(permits.first({}))
        known = known or setup.feed.known_batch(permits.first({}), may_fail=not saved)
        if saved:
            require_same_batch(known.digests if known else {}, saved)
        return known.digests if known else {}
