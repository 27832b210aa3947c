"""A `BatchQueue`'s epochs of a data set with a length."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from typing import Any

from loader_workers.batch_queue.epochs import CURE, Setup, require_same, require_same_batch
from loader_workers.client.device_queue import DeviceQueue
from loader_workers.client.inline_feed import InlineFeed
from loader_workers.client.known_batches import KnownBatch
from loader_workers.errors import StokerError
from loader_workers.plan.base import Cursor
from loader_workers.plan.indexed import SizePlan
from loader_workers.plan.record import UNREPEATED_ORDER, sampler_changes
from loader_workers.plan.samplers import InOrder, Shuffle
from loader_workers.plan.seeds import derive
from loader_workers.protocol import nest
from loader_workers.protocol.digests import batch_digests
from loader_workers.protocol.messages import Permit
from loader_workers.stream import Sampler

_PLANNED_AT_ONCE = 64


class IndexedEpochs:
    def __init__(self, setup: Setup, sampler: Sampler, settings: Mapping[str, str]) -> None:
        """`settings` are the sampler's."""
        self._setup, self._feed = setup, setup.feed
        description, seed, size, ranks = setup.description, setup.seed, setup.batch_size, setup.ranks
        self._plan = SizePlan(
            description["parts"], sampler, derive(seed, setup.stream), size, setup.drop_last, ranks
        )
        # These two are saved as `shuffle` alone, so that it and they load each other's states.
        self._sampling = None if type(sampler) in (Shuffle, InOrder) else self._record(settings)
        self._identity = {
            "plan": self._plan.kind,
            "length": description["length"],
            "fingerprint": description["fingerprint"],
        }
        self._identity |= {"batch_size": size, "shuffle": type(sampler) is Shuffle, "seed": seed}
        self._identity |= {"drop_last": setup.drop_last, "ranks": ranks}
        if self._sampling:
            self._identity |= {"sampler": type(sampler).__name__, "examples": self._plan.examples}
        self._length = self._plan.batches_in(0) // ranks
        self._taken = 0  # this rank's batches before the next one, over all epochs
        self._queue: DeviceQueue | None = None
        self._first = next(_permits(self._plan, self._plan.start(), setup.stream, seed, 0, 1))
        self._digests: Mapping[str, str] | None = None  # of that batch; empty if it does not repeat
        self._hosts_checked = False

    @property
    def epoch(self) -> int:
        return self._taken // self._length

    def __len__(self) -> int:
        return self._length

    def take(self) -> Any:
        queue = self._queue or self._start()
        try:
            batch = queue.batch_of(queue.get())
        except BaseException:
            self.pause()  # the queue may be past a batch that was never delivered
            raise
        self._taken += 1
        return batch

    def end_epoch(self) -> None:
        self.pause()
        self._taken = (self.epoch + 1) * self._length

    def pause(self) -> None:
        if self._queue:
            self._queue.close()
        self._queue = None

    def state_dict(self) -> dict[str, Any]:
        known = {"first_batch": dict(self._digests)} if self._digests else {}
        sampling = {"sampling": copy.deepcopy(self._sampling)} if self._sampling else {}
        return {**self._identity, **sampling, **known, "taken": self._taken}

    def load_state_dict(self, state: Mapping[str, Any], is_open: bool) -> None:
        setup, others = self._setup, ("taken", "first_batch", "sampling")
        require_same(self._identity, {key: value for key, value in state.items() if key not in others})
        if self._sampling and (changes := "; ".join(sampler_changes(self._sampling, state["sampling"]))):
            if setup.checks:
                raise StokerError(f"{changes}. Change it back, or go on in the new order with {CURE}")
            warnings.warn(f"{changes}, so this epoch may repeat or miss some examples", stacklevel=3)
        if setup.checks and (digests := state.get("first_batch")):
            self._compare(digests, is_open)
        self.pause()
        self._taken = state["taken"]

    def _record(self, settings: Mapping[str, str]) -> dict[str, Any]:
        """What tells this sampler from another of its class. The order is left out if it does not repeat."""
        if (order := self._plan.order()) != self._plan.order():
            if self._setup.checks:
                raise StokerError(f"the sampler {UNREPEATED_ORDER} {CURE}")
            order = ""
        return {"settings": settings, "order": order}

    def _start(self) -> DeviceQueue:
        setup = self._setup
        # A lone process that starts from the beginning hashes its first batch as it passes, at no cost.
        in_passing = self._digests is None and setup.ranks == 1 and not self._taken and not setup.has_hosts
        if not in_passing:
            self._check_hosts()
        self._feed.describe()
        cursor = self._plan.cursor_at(self._taken * setup.ranks)
        permits = _permits(self._plan, cursor, setup.stream, setup.seed, setup.rank, setup.ranks)
        queue = DeviceQueue(self._feed, permits, setup.permits, setup.copier)
        if in_passing:
            self._hash_first_of(queue)
        self._queue = queue
        return queue

    def _hash_first_of(self, queue: DeviceQueue) -> None:
        try:
            queue.fill()
            queue.wait_for_next()
        except BaseException:
            queue.close()
            raise
        request = queue.requests[0]
        if request.answer and request.memory is not None:
            with suppress(nest.Malformed):
                self._digests = batch_digests(nest.unpack(request.answer.tree, request.memory))

    def _check_hosts(self) -> None:
        """Learn what the first batch is, and require it of every loader host."""
        if self._digests is None:
            self._digests = self._first_batch()
        if self._setup.checks and self._digests and not self._hosts_checked:
            self._feed.require([KnownBatch(self._first, self._digests)], CURE)
            self._hosts_checked = True

    def _first_batch(self) -> Mapping[str, str]:
        """Its digests, or none if it fails or does not repeat. The data set here comes before the hosts'."""
        if self._setup.has_hosts and self._setup.own_spec and self._setup.checks:
            # It fails if it is a stand-in that has only a length.
            with suppress(StokerError), closing(InlineFeed(self._setup.own_spec)) as here:
                known = here.known_batch(self._first)
                return known.digests if known else {}
        self._feed.describe()
        known = self._feed.known_batch(self._first, may_fail=True)  # the loop raises it, in its turn
        return known.digests if known else {}

    def _compare(self, saved: Mapping[str, str], is_open: bool) -> None:
        if saved == self._digests:
            return
        if not is_open:
            raise StokerError("this BatchQueue is closed")
        now = self._first_batch()
        if now:
            require_same_batch(now, saved)
        self._digests = now


def _permits(
    plan: SizePlan, cursor: Cursor, stream: str, seed: int, rank: int, ranks: int
) -> Iterator[Permit]:
    while True:  # into the next epoch, so that it starts with a full queue
        planned, cursor = plan.take(cursor, ranks * max(1, _PLANNED_AT_ONCE // ranks))
        for batch in planned[rank::ranks]:
            yield Permit.of(stream, batch, seed)
