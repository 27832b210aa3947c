"""Which rows each partition reads. Checkpoints depend on it, so a change here needs a new `ORDER`.

Files are cut into pieces by their sizes alone, and the pieces are dealt to the partitions. A partition
divides its pieces, in file order, among a few strands, and shuffles each strand's pieces. No file is opened.
"""

import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from loader_workers.data.shards._base import Partition
from loader_workers.data.shards._reader import Grain
from loader_workers.plan.seeds import derive, scramble
from loader_workers.plan.unread import Unread

FILE, NUMBER, OF, FIRST, STRIDE, BEGUN = range(6)
"""The columns of a table of pieces. A piece is part `NUMBER` of the `OF` equal parts of a file, and has every
`STRIDE`-th row of that part from row `FIRST`. `BEGUN` is its index in `Leftover.begun`, or -1."""

FILES_PER_PARTITION = 3
"""A batch comes from one partition, which mixes sorted data only if it reads several files side by side."""
_MIN_STRANDS, _MAX_STRANDS, _MIN_STRANDS_IN_A_MIX = 4, 16, 2
_MIN_SHARE = 1 / 64
_UNEVEN = 0.06  # a partition of a mix may have this much more than its share of a source
_MAX_PIECES = 1 << 17  # dealing this many takes a tenth of a second


class Begun(NamedTuple):
    """A piece of which some rows had been given when the run was amended."""

    unread: Unread = Unread()
    cut: Mapping[int, int] = {}
    """For each unread row that `pack` had begun, the tokens that it had taken."""

    def every(self, stride: int, first: int) -> "Begun":
        cut = {row // stride: tokens for row, tokens in self.cut.items() if row % stride == first}
        return Begun(self.unread.every(stride, first), cut)


class Leftover(NamedTuple):
    """What an amendment has left of one pass over the files."""

    touched: np.ndarray
    """The files whose remaining rows `pieces` lists. Any other file is still to be read whole."""
    pieces: np.ndarray
    begun: list[Begun]

    @classmethod
    def of(cls, touched: np.ndarray, pieces: np.ndarray, begun: Sequence[Begun]) -> "Leftover":
        """Keeps only the pieces of the touched files, and only what these pieces use of `begun`."""
        pieces = pieces[np.isin(pieces[:, FILE], touched)]
        is_begun = pieces[:, BEGUN] >= 0
        used = [begun[at] for at in pieces[is_begun, BEGUN]]
        pieces[is_begun, BEGUN] = np.arange(len(used))
        return cls(touched, pieces, used)

    def of_files(self, numbers: Mapping[int, int]) -> "Leftover":
        """Only these files' part, under their new numbers."""
        kept = np.array([file for file in self.touched.tolist() if file in numbers], np.int64)
        touched, pieces, begun = Leftover.of(kept, self.pieces, self.begun)
        pieces[:, FILE] = [numbers[file] for file in pieces[:, FILE].tolist()]
        return Leftover(np.array([numbers[file] for file in touched.tolist()], np.int64), pieces, begun)

    def joined(self, other: "Leftover") -> "Leftover":
        """With the leftover of other files."""
        pieces = other.pieces.copy()
        pieces[pieces[:, BEGUN] >= 0, BEGUN] += len(self.begun)
        touched = np.concatenate([self.touched, other.touched])
        return Leftover(touched, np.concatenate([self.pieces, pieces]), self.begun + other.begun)


NOTHING_READ = Leftover(np.empty(0, np.int64), np.empty((0, BEGUN + 1), np.int64), [])


class Strand(NamedTuple):
    places: np.ndarray
    """Its pieces' indices in the table, in the order in which they are read."""
    window_bytes: int


@dataclass(frozen=True, eq=False)
class PieceLayout:
    sizes: np.ndarray
    is_compressed: np.ndarray
    grain: Grain
    full_window_bytes: int
    shuffle: bool
    share: float = 1.0
    """Of the window and the strands. The sources of a mix share them by weight."""
    of_rank: np.ndarray | None = field(default=None, repr=False)
    """The only pieces to read, if the ranks divide the rows."""

    def for_pass(self, partition: Partition) -> Self:
        is_shared = partition.order > 1 and partition.share
        return replace(self, share=max(partition.share, _MIN_SHARE)) if is_shared else self

    def for_rank(self, rank: int, ranks: int) -> Self:
        """A rank has the same rows in every epoch.

        So no row is repeated or lost if ranks differ in their seeds or their workers, or if one rank has
        begun an extra loop, say to look at a batch.
        """
        if self.shards() < ranks:
            pieces = self._cut(1)
            pieces[:, [FIRST, STRIDE]] = rank, ranks
            return replace(self, of_rank=pieces)
        pieces = self._cut(ranks)
        return replace(self, of_rank=pieces[self.owners(pieces, Partition(rank, ranks, 0)) == rank])

    @cached_property
    def _strands(self) -> int:
        if not self.shuffle:
            return 1
        # Resuming reads each strand's compressed file or row group again, so large units get fewer strands.
        compressed = self.sizes[self.is_compressed]
        unit = max(self.grain.unit_bytes, int(compressed.sum()) // max(len(compressed), 1), 1)
        alone = min(max(2 * self.full_window_bytes // unit, _MIN_STRANDS), _MAX_STRANDS)
        return max(round(alone * self.share), _MIN_STRANDS_IN_A_MIX)

    @property
    def _window_bytes(self) -> int:
        return int(self.full_window_bytes * self.share) // (1 if self.shuffle else _MIN_STRANDS)

    @property
    def _full_piece_bytes(self) -> int:
        """A piece lasts two windows: a request costs as much processor time as parsing a megabyte."""
        return 2 * self._window_bytes // self._strands

    @property
    def request_bytes(self) -> int:
        return min(max(self._full_piece_bytes, 1 << 20), 4 << 20)

    def piece_bytes(self, partitions: int) -> int:
        total = int(self.sizes.sum())
        enough = total // (partitions * max(self._strands, _MIN_STRANDS))
        wanted = min(enough, self._full_piece_bytes)
        # A single partition gets all the data however it is cut, so its pieces can be larger.
        grain = self.grain.piece_bytes * (self.grain.shard_pieces if partitions == 1 else 1)
        return max((max(wanted, total // _MAX_PIECES) + grain // 2) // grain, 1) * grain

    def shards(self) -> int:
        """The most partitions that are worth having."""
        counts = self._counts(partitions=1 << 40)
        return max(int(np.maximum(counts // self.grain.shard_pieces, counts > 0).sum()), 1)

    def pieces(self, partition: Partition) -> tuple[np.ndarray, list[Begun]]:
        """The table of a pass's pieces, in file order. All the partitions of the pass get the same table."""
        pieces, begun = self._cut(partition.of) if self.of_rank is None else self.of_rank, list[Begun]()
        if partition.order == 1 or not len(pieces):
            return pieces, begun
        pieces = _strided(pieces, self._readers_to_mix(pieces, partition), begun)
        if leftover := partition.leftover:
            untouched = pieces[~np.isin(pieces[:, FILE], leftover.touched)]
            pieces, begun = np.concatenate([untouched, leftover.pieces]), list(leftover.begun)
            pieces = pieces[np.argsort(pieces[:, FILE], kind="stable")]
        if partition.share and not partition.evaluates:
            while len(pieces) and (readers := self._readers_to_even_out(pieces, partition)).max() > 1:
                pieces = _strided(pieces, readers, begun)
        return pieces, begun

    def owners(self, pieces: np.ndarray, partition: Partition) -> np.ndarray:
        """The partition of each piece: largest first, each goes to the partition with the fewest bytes."""
        seed, sizes = partition.seed if self.shuffle else 0, self._sizes_of(pieces)
        # Sizes within a few percent count as equal, so that each epoch deals differently. Among equal pieces,
        # neighbours are dealt one after another, which gives every partition some of each part of the data.
        # Strides of the same bytes stay together too, and so go to different partitions.
        fraction, exponent = np.frexp(sizes)
        rough = exponent * 32 + (fraction * 32).astype(np.int64)
        parts = np.cumsum(np.diff(pieces[:, : NUMBER + 1], axis=0, prepend=-1).any(axis=1)) - 1
        neighbours = scramble(parts // partition.of, derive(seed, "neighbours"))
        strides = scramble(np.arange(len(pieces)), derive(seed, "strides"))
        order = np.lexsort((strides, scramble(parts, derive(seed, "pieces")), neighbours, -rough))
        loads, dealt = [(0, number) for number in range(partition.of)], []
        for size in sizes[order].tolist():
            load, number = loads[0]
            heapq.heapreplace(loads, (load + size, number))
            dealt.append(number)
        owners = np.empty_like(order)
        owners[order] = dealt
        return owners

    def strands(self, pieces: np.ndarray, owners: np.ndarray, partition: Partition) -> list[Strand]:
        mine = np.flatnonzero(owners == partition.number)
        sizes = self._sizes_of(pieces[mine])
        total = int(sizes.sum())
        strand_of = (np.cumsum(sizes) - (sizes + 1) // 2) * self._strands // max(total, 1)
        strands = []
        for strand in np.unique(strand_of).tolist():
            chosen = np.flatnonzero(strand_of == strand)
            if self.shuffle:
                seed = derive(partition.seed, "strand", partition.number, strand)
                chosen = chosen[shuffled(len(chosen), seed)]
            # In proportion to its size, so that the strands end together.
            strands.append(Strand(mine[chosen], self._window_bytes * int(sizes[chosen].sum()) // total))
        return strands

    def _counts(self, partitions: int) -> np.ndarray:
        """The number of parts in each file."""
        piece_bytes = self.piece_bytes(partitions)
        nearest = np.maximum((self.sizes + piece_bytes // 2) // piece_bytes, self.sizes > 0)
        return np.where(self.is_compressed, 1, nearest)

    def _cut(self, partitions: int) -> np.ndarray:
        counts = self._counts(partitions)
        files = np.repeat(np.arange(len(counts)), counts)
        numbers = np.arange(len(files)) - (np.cumsum(counts) - counts)[files]
        return np.stack(np.broadcast_arrays(files, numbers, counts[files], 0, 1, -1), 1)

    def _readers_to_mix(self, pieces: np.ndarray, partition: Partition) -> np.ndarray:
        """How many partitions read each piece, so that each has several compressed files."""
        files = min(round((FILES_PER_PARTITION + 1) * self.share), FILES_PER_PARTITION)
        readers = min(math.ceil(files * partition.of / len(pieces)), files, partition.of, len(pieces))
        mixes = self.is_compressed[pieces[:, FILE]] & self.shuffle & (not partition.evaluates)
        return np.where(mixes, max(readers, 1), 1)

    def _readers_to_even_out(self, pieces: np.ndarray, partition: Partition) -> np.ndarray:
        """In a mix, a partition with a small share would repeat rows while the others have unread ones."""
        sizes = self._sizes_of(pieces)
        fair, readers = sizes.sum() / partition.of, np.ones(len(pieces), np.int64)
        if sizes.max() > fair * (1 + _UNEVEN):
            readers = np.ceil(sizes / (fair * (1 + _UNEVEN))).astype(np.int64)
        elif sizes.max() > fair * _UNEVEN:  # a partition that has too much shares its smallest piece
            owners, by_size = self.owners(pieces, partition), np.argsort(sizes, kind="stable")
            found, first = np.unique(owners[by_size], return_index=True)
            readers[by_size[first[np.bincount(owners, sizes)[found] > fair * (1 + _UNEVEN)]]] = 2
        return np.where(pieces[:, STRIDE] < 2 * partition.of, np.minimum(readers, partition.of), 1)

    def _sizes_of(self, pieces: np.ndarray) -> np.ndarray:
        return np.maximum(self.sizes[pieces[:, FILE]] // (pieces[:, OF] * pieces[:, STRIDE]), 1)


def shuffled(count: int, seed: int) -> np.ndarray:
    return np.argsort(scramble(np.arange(count), seed), kind="stable")


def _strided(pieces: np.ndarray, readers: np.ndarray, begun: list[Begun]) -> np.ndarray:
    """Each piece as so many pieces, which take its rows in turn. The begun ones among them join `begun`."""
    pieces, turns = pieces.repeat(readers, axis=0), np.arange(readers.sum())
    turns -= (np.cumsum(readers) - readers).repeat(readers)
    readers = readers.repeat(readers)
    pieces[:, FIRST] += turns * pieces[:, STRIDE]
    pieces[:, STRIDE] *= readers
    for at in np.flatnonzero((readers > 1) & (pieces[:, BEGUN] >= 0)).tolist():
        begun.append(begun[pieces[at, BEGUN]].every(int(readers[at]), int(turns[at])))
        pieces[at, BEGUN] = len(begun) - 1
    return pieces
