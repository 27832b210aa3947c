"""The positions of a sequence that have not been read: some early ones, and all from a point on."""

from collections.abc import Iterator
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np


class Unread(NamedTuple):
    """Stays small however far the sequence has been read, if it is read roughly in order."""

    start: int = 0
    """Every earlier position has been read."""
    bits: bytes = b""
    """A bit for each position from `start` on, which is set if it has been read. Later ones have not been."""

    @property
    def read_count(self) -> int:
        return self.start + int(self._flags().sum())

    def at(self, indices: np.ndarray) -> np.ndarray:
        """The unread positions that have these indices among all the unread positions."""
        flags = self._flags()
        early = np.flatnonzero(~flags)
        positions, is_early = indices + (len(flags) - len(early)), indices < len(early)
        positions[is_early] = early[indices[is_early]]
        return self.start + positions

    def position(self, index: int) -> int:
        return int(self.at(np.array([index]))[0])

    def flags_from(self, index: int) -> Iterator[bool]:
        """Whether each position is unread, from `position(index)` on and without end."""
        return chain((~self._flags()[self.position(index) - self.start :]).tolist(), repeat(True))

    def without(self, first: int, others: np.ndarray) -> "Unread":
        """After reading the `first` unread positions, and those with the indices `others`."""
        start, read = self.position(first), self.at(others)
        kept = self._flags()[start - self.start :]
        flags = np.zeros(max(len(kept), read.max(initial=-1) + 1 - start), bool)
        flags[: len(kept)] = kept
        flags[read - start] = True
        skipped = len(flags) if flags.all() else int(flags.argmin())
        return Unread(start + skipped, np.packbits(flags[skipped:]).tobytes().rstrip(b"\0"))

    def every(self, stride: int, first: int) -> "Unread":
        """Of the sequence that has only every `stride`-th position, from `first`."""
        start = len(range(first, self.start, stride))
        flags = self._flags()[first + start * stride - self.start :: stride]
        return Unread(start, np.packbits(flags).tobytes().rstrip(b"\0"))

    def _flags(self) -> np.ndarray:
        return np.unpackbits(np.frombuffer(self.bits, np.uint8)).view(bool)
