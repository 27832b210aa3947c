"""A feed turns permits into batches. This is the base of `SocketFeed` and `InlineFeed`."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loader_workers.client.admission import KnownBatch
from loader_workers.client.slots import Pin, Slots
from loader_workers.errors import StokerError
from loader_workers.fleet.peers import Request
from loader_workers.protocol import messages, nest
from loader_workers.protocol.arena import Arena
from loader_workers.protocol.learned import LearnedCache
from loader_workers.protocol.messages import Permit
from loader_workers.protocol.subclasses import forget_classes

log = logging.getLogger("stoker")

DEEP_QUEUE = 128
"""A queue of this size sends half of its permits at a time, so releasing them sooner would gain nothing."""
_LOGGED_RETRIES = 8
_SMALL_BATCH_BYTES = 256 << 10
_QUICK_BATCH_SECONDS = 1e-3


@dataclass
class StreamStats:
    """One stream's totals since the feed was opened."""

    batches: int = 0
    received_bytes: int = 0
    build_seconds: float = 0.0
    usual_seconds: float = 0.0
    """The build times again, but with none counted as very long, so that one pause does not outweigh them."""
    queued_seconds: float = 0.0
    trip_seconds: float = 0.0
    blocked_seconds: float = 0.0
    cache_hits: int = 0
    cache_misses: int = 0
    cache_bytes: int = 0
    """The most that the caches of one loader's machine hold."""
    cache_full: bool = False
    """The last report of a miss said that a cache had no room."""
    copied_bytes: int = 0
    """The most inherited memory that one loader has copied."""

    def add_batch(self, build_seconds: float) -> None:
        self.batches += 1
        self.build_seconds += build_seconds
        self.usual_seconds += min(build_seconds, 50 * _QUICK_BATCH_SECONDS)

    def add_footprint(self, data: bytes) -> None:
        footprint = messages.decode_record(messages.Footprint, data)
        self.cache_hits += footprint.cache_hits
        self.cache_misses += footprint.cache_misses
        self.cache_bytes = max(self.cache_bytes, footprint.cache_bytes)
        self.copied_bytes = max(self.copied_bytes, footprint.copied_bytes)
        if footprint.cache_misses:
            self.cache_full = footprint.cache_full


class Feed:
    reissued: int = 0
    """Permits that were given to a second loader."""
    hedged: int = 0
    """Permits that were given to a second host before they were overdue."""
    dropped: int = 0
    """Malformed messages."""
    retries: int = 0
    """I/O errors of the data set that loaders retried."""

    def __init__(self) -> None:
        self.stats: defaultdict[str, StreamStats] = defaultdict(StreamStats)
        self.learned_cache = LearnedCache()
        self.pin: Pin | None = None
        """Page-locks slots. A queue may set this late, since a slot is locked when it is claimed."""
        self.on_wait: list[Callable[[], None]] = []
        """Called now and then during a wait for loaders, which a callback may end by raising."""
        self._arena = Arena()
        self._slots: dict[str, Slots] = {}
        forget_classes()

    @property
    def loaders(self) -> int:
        """Loader processes within reach. A host outside the rank's subset counts as an average one."""
        return 0

    @property
    def local_loaders(self) -> int:
        """Loader processes on this machine."""
        return 0

    def slow_hosts(self) -> dict[str, float]:
        """By address, how many times as long as the usual host each slow one takes for a training batch."""
        return {}

    def describe(self) -> dict[str, Any]:
        """Wait for a loader, and return what it says of each stream."""
        raise NotImplementedError

    def wait_for_hosts(self) -> None:
        """As `describe`, and then for hosts that are joining, since partitions stay where they start."""

    def expect(self, streams: Mapping[str, Mapping[str, Any]]) -> None:
        """From now on, take batches only from loaders whose streams agree with these."""

    def require(self, known: Sequence[KnownBatch] | None, cure: str = "") -> None:
        """From now on, use a loader host only once it has built these batches; with None, use no host.

        `cure` says how the user turns the check off.
        """

    def release(self, permit: Permit) -> Request:
        """Release a permit to the loaders, as a semaphore's would be: ask for its batch, without waiting."""
        raise NotImplementedError

    def wait(self, request: Request) -> None:
        raise NotImplementedError

    def has(self, request: Request) -> bool:
        """Whether `wait` would return without waiting for another process."""
        return True

    def check(self) -> None:
        """Raises if there is a reason not to wait any longer, for loaders or for a store."""
        for callback in self.on_wait:
            callback()

    def flush(self, enough: int) -> None:
        """Send the unsent permits if there are `enough` of them, or if they have waited long enough."""

    def default_queue_size(self, stream: str, loaders: float) -> int:
        """A queue size that keeps this many loaders busy."""
        size = max(8, 2 * math.ceil(loaders) + 2)
        # Small batches take little memory, and with a deep queue many of them share one message.
        stats = self.stats[stream]
        if 0 < self.batch_bytes(stream) <= _SMALL_BATCH_BYTES:
            size = max(size, DEEP_QUEUE if stats.usual_seconds < stats.batches * _QUICK_BATCH_SECONDS else 32)
        return min(size, messages.MAX_PERMITS)

    def batch_bytes(self, stream: str) -> float:
        """The size of the largest batch so far, or of the mean one if batches have no tensors."""
        stats = self.stats[stream]
        return self.slots(stream).largest or stats.received_bytes / max(stats.batches, 1)

    def slots(self, stream: str) -> Slots:
        if stream not in self._slots:
            self._slots[stream] = Slots(self._arena)
        return self._slots[stream]

    def claim(self, request: Request) -> tuple[bytes, np.ndarray]:
        """An answered request's tree and memory, which now belong to the caller."""
        assert request.answer is not None
        if request.answer.outcome == "error":
            raise StokerError(request.answer.error)
        memory, request.memory = request.memory, None
        assert memory is not None, f"{request.permit} was claimed or cancelled before"
        if self.pin:
            self.slots(request.permit.stream).page_lock(memory, self.pin)
        return request.answer.tree, memory

    def unpack(self, request: Request) -> Any:
        tree, memory = self.claim(request)
        return nest.unpack(tree, self.slots(request.permit.stream).hand_over(memory))

    def call(self, permit: Permit) -> Any:
        """Release a permit, and wait for its result."""
        request = self.release(permit)
        self.wait(request)
        return self.unpack(request)

    def close(self) -> None:
        for slots in self._slots.values():
            slots.close()
        self._arena.close()

    def _count_retries(self, lines: str) -> None:
        for line in lines.splitlines():
            self.retries += 1
            if self.retries <= _LOGGED_RETRIES or self.retries.bit_count() == 1:
                log.warning(f"warning: retried {line} (I/O errors so far: {self.retries})")

    def memory_for(self, permit: Permit, size: int) -> np.ndarray:
        if permit.task != "batch":
            return nest.allocate(size)
        slots = self.slots(permit.stream)
        return slots.lease(slots.take(size), size)
