"""Reused memory for batches. Fresh pages for each batch would cost more than building most batches."""

import mmap
import os
import secrets
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from loader_workers.nest import allocate

MAX_HELD = 16
"""Slots of one stream that the user may hold. Further batches are copied out."""
_FIRST_SLOT_BYTES = 1 << 20
_SLOTS_PER_MAPPING = 32  # each mapping costs a descriptor


def can_share() -> bool:
    return hasattr(os, "memfd_create")


@dataclass(eq=False)
class Slot:
    mapping: mmap.mmap
    start: int
    """In the mapping."""
    offset: int
    """In the arena."""
    size: int
    unpin: Callable[[], None] | None = None

    def view(self, size: int) -> np.ndarray:
        return np.ndarray(size, np.uint8, self.mapping, self.start)


class Arena:
    """One sparse file without a name, so nothing outlives the process or fills /dev/shm."""

    def __init__(self) -> None:
        self.address: list[int | str] = []
        self._size = 0
        self._descriptor: int | None = None
        if can_share():
            name = f"stoker-{secrets.token_hex(8)}"
            self._descriptor = os.memfd_create(name)
            self.address = [os.getpid(), self._descriptor, name]

    def extend(self, slot_bytes: int) -> list[Slot]:
        base, length = self._size, slot_bytes * _SLOTS_PER_MAPPING
        self._size += length
        if self._descriptor is None:
            mapping = mmap.mmap(-1, length)
        else:
            os.ftruncate(self._descriptor, self._size)
            mapping = mmap.mmap(self._descriptor, length, offset=base)
        return [Slot(mapping, start, base + start, slot_bytes) for start in range(0, length, slot_bytes)]

    def close(self) -> None:
        """Batches that are still alive keep their own mappings."""
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


class Slots:
    """One stream's slots. They grow to fit its largest batch."""

    def __init__(self, arena: Arena, pin: Callable[[np.ndarray], Callable[[], None]] | None = None) -> None:
        self.largest = 0
        self._arena, self._pin = arena, pin
        self._slot_bytes = _FIRST_SLOT_BYTES
        self._unused: list[Slot] = []
        self._pinned: set[Slot] = set()
        self._free: deque[Slot] = deque()  # the collector may append from any thread
        self._leases: dict[Slot, weakref.ref] = {}
        self._held = weakref.WeakValueDictionary[int, np.ndarray]()

    def fit(self, size: int) -> None:
        """From now on, slots hold a batch of this size."""
        self.largest = max(self.largest, size)
        if size > self._slot_bytes:
            self._slot_bytes = (size + size // 4 + _FIRST_SLOT_BYTES) // _FIRST_SLOT_BYTES * _FIRST_SLOT_BYTES
            self._unused = []

    def take(self, size: int = 0) -> Slot:
        self.fit(size)
        while self._free:
            slot = self._free.pop()  # the latest is the likeliest to be in the cache
            if slot.size == self._slot_bytes:
                return slot
            self._retire(slot)
        if not self._unused:
            self._unused = self._arena.extend(self._slot_bytes)
        slot = self._unused.pop()
        if self._pin:
            slot.unpin = self._pin(slot.view(slot.size))
            self._pinned.add(slot)
        return slot

    def give_back(self, slot: Slot) -> None:
        self._leases.pop(slot, None)
        self._free.append(slot)

    def lease(self, slot: Slot, size: int) -> np.ndarray:
        """The slot's bytes. It is free again once they, and every view of them, are dead."""
        self.largest = max(self.largest, size)
        memory = slot.view(size)
        self._leases[slot] = weakref.ref(memory, lambda _: self.give_back(slot))
        return memory

    def hand_over(self, memory: np.ndarray) -> np.ndarray:
        """Leased bytes for the user, or a copy if the user is hoarding them."""
        if len(self._held) < MAX_HELD:
            self._held[id(memory)] = memory
            return memory
        copy = allocate(len(memory))
        copy[:] = memory
        return copy

    def close(self) -> None:
        while self._pinned:
            self._unpin(next(iter(self._pinned)))
        self._leases.clear()
        self._free.clear()
        self._unused = []

    def _retire(self, slot: Slot) -> None:
        self._unpin(slot)
        if self._arena.address:
            slot.mapping.madvise(mmap.MADV_REMOVE, slot.start, slot.size)

    def _unpin(self, slot: Slot) -> None:
        if slot.unpin:
            slot.unpin()
            self._pinned.discard(slot)


class Windows:
    """A loader's view of the arenas of the ranks on its host."""

    def __init__(self) -> None:
        self._mappings: dict[str, mmap.mmap] = {}

    def view(self, address: list, offset: int, size: int) -> np.ndarray | None:
        """Bytes of an arena, or None if this process cannot reach them."""
        process, descriptor, name = address
        mapping = self._mappings.get(name)
        if mapping is None or offset + size > len(mapping):
            path = f"/proc/{process}/fd/{descriptor}"
            try:
                # Only whoever knows an arena's random name can have it written to, and no other file.
                if not name.startswith("stoker-") or os.readlink(path) != f"/memfd:{name} (deleted)":
                    return None
                with open(path, "r+b") as file:
                    mapping = self._mappings[name] = mmap.mmap(file.fileno(), 0)
            except (OSError, ValueError):
                return None
        return np.ndarray(size, np.uint8, mapping, offset) if offset + size <= len(mapping) else None
