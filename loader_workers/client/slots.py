"""A pool of reused batch buffers. Page faults on fresh memory would cost more than building most batches."""

import mmap
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

import numpy as np

from loader_workers.protocol.arena import Arena, Slot
from loader_workers.protocol.nest import aligned_copy

MAX_HELD = 16
"""Slots of one stream that the user may hold. Further batches are copied out."""
_FIRST_SLOT_BYTES = 1 << 20

Pin = Callable[[np.ndarray], Callable[[], None]]
"""Page-locks a slot, and returns the function that unlocks it."""


class _Lease(weakref.ref):
    """Refers to the array through which a slot is in use."""

    __slots__ = ("key", "slot")
    key: int
    slot: Slot


class Slots:
    """One stream's slots. They grow to fit its largest batch."""

    def __init__(self, arena: Arena) -> None:
        self.largest = 0
        self._arena = arena
        self._slot_bytes = _FIRST_SLOT_BYTES
        self._unused: list[Slot] = []
        self._pinned: set[Slot] = set()
        self._free: deque[Slot] = deque()  # the garbage collector may append from any thread
        self._leases: dict[int, _Lease] = {}  # by the id of the leased array
        self._held: set[int] = set()  # the leases that the user holds
        self._forks: dict[int, list[Any]] = {}  # batches that a child inherited, by a pipe that ends with it
        self._process = os.getpid()
        _open_slots.add(self)

    def fit(self, size: int) -> None:
        """From now on, slots hold a batch of this size."""
        self.largest = max(self.largest, size)
        if size > self._slot_bytes:
            self._slot_bytes = (size + size // 4 + _FIRST_SLOT_BYTES) // _FIRST_SLOT_BYTES * _FIRST_SLOT_BYTES
            self._unused = []

    def take(self, size: int = 0) -> Slot:
        if size:
            self.fit(size)
        if self._forks and not self._free:
            self._forget_ended_forks()
        while self._free:
            slot = self._free.pop()  # the most recently used is the likeliest to be in the CPU cache
            if slot.size == self._slot_bytes:
                return slot
            self._retire(slot)
        if not self._unused:
            self._unused = self._arena.extend(self._slot_bytes)
        return self._unused.pop()

    def free(self, slot: Slot) -> None:
        self._free.append(slot)

    def lease(self, slot: Slot, size: int) -> np.ndarray:
        """The slot's bytes. It is free again once they, and every view of them, are garbage."""
        if size > self.largest:
            self.largest = size
        memory = slot.view(size)
        lease = self._leases[id(memory)] = _Lease(memory, self._end_lease)
        lease.key, lease.slot = id(memory), slot
        return memory

    def page_lock(self, memory: np.ndarray, pin: Pin) -> None:
        """If these bytes are a slot's, have `pin` page-lock that slot, unless it has done so before."""
        if (lease := self._leases.get(id(memory))) is not None and (slot := lease.slot) not in self._pinned:
            slot.unpin = pin(slot.view(slot.size))
            self._pinned.add(slot)

    def hold(self, memory: np.ndarray) -> bool:
        """Count these bytes as the user's. False if they are a slot, and the user already has `MAX_HELD`."""
        if id(memory) not in self._leases:
            return True
        if self._forks and len(self._held) == MAX_HELD:
            self._forget_ended_forks()
        if len(self._held) < MAX_HELD:
            self._held.add(id(memory))
            return True
        return False

    def hand_over(self, memory: np.ndarray) -> np.ndarray:
        """Leased bytes for the user, or a copy if the user holds too many slots."""
        return memory if self.hold(memory) else aligned_copy(memory)

    def keep_for_fork(self) -> int | None:
        """A fork shares the batches that the user holds. Their slots stay until the returned pipe closes."""
        if not self._held or os.getpid() != self._process:
            return None
        reading, writing = os.pipe()
        self._forks[reading] = [lease() for key in tuple(self._held) if (lease := self._leases.get(key))]
        return writing

    def close(self) -> None:
        _open_slots.discard(self)
        while self._pinned:
            self._unpin(next(iter(self._pinned)))
        self._leases.clear()
        while self._free:  # or a batch that is kept, or a fork, would keep these slots' pages too
            self._retire(self._free.pop())
        self._unused = []
        while self._forks:
            os.close(self._forks.popitem()[0])

    def _forget_ended_forks(self) -> None:
        for pipe in wait(tuple(self._forks), 0):
            del self._forks[pipe]  # type: ignore[arg-type]
            os.close(pipe)  # type: ignore[arg-type]

    def _end_lease(self, lease: _Lease) -> None:
        self._held.discard(lease.key)
        self._leases.pop(lease.key, None)
        self._free.append(lease.slot)

    def _retire(self, slot: Slot) -> None:
        self._unpin(slot)
        if self._arena.address:
            # gVisor lacks MADV_REMOVE, and there the slot keeps its pages until the end.
            with suppress(OSError):
                slot.mapping.madvise(mmap.MADV_REMOVE, slot.start, slot.size)

    def _unpin(self, slot: Slot) -> None:
        if slot in self._pinned and slot.unpin:
            slot.unpin()
            self._pinned.discard(slot)


def _before_fork() -> None:
    _forking.pipes = [slots.keep_for_fork() for slots in tuple(_open_slots)]


def _after_fork_in_parent() -> None:
    for pipe in filter(None, vars(_forking).pop("pipes", ())):
        os.close(pipe)


_open_slots = weakref.WeakSet[Slots]()
_forking = threading.local()
os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent)
