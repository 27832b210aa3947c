"""The source that reads tar, Parquet and JSONL files as they are."""

import copy
import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from loader_workers.data.shards._base import Partition, Rows
from loader_workers.data.shards._cache import Cache
from loader_workers.data.shards._jsonl import JsonlReader
from loader_workers.data.shards._listing import File, at_start, list_files
from loader_workers.data.shards._parquet import ParquetReader
from loader_workers.data.shards._reader import FormatReader, Grain, StridedReader, check_compression
from loader_workers.data.shards._source import Source
from loader_workers.data.shards._tar import TarReader
from loader_workers.data.shards._windows import ORDER_VERSION, PieceLayout, WindowedRows
from loader_workers.errors import StokerError
from loader_workers.plan.seeds import derive, permute
from loader_workers.store.urls import PROTOCOL

_READERS: dict[str, type[FormatReader]] = {"tar": TarReader, "Parquet": ParquetReader, "JSONL": JsonlReader}
_HEAD_BYTES = 1 << 18


class Shards(Source):
    """A dict for each row of WebDataset tars, Parquet files or JSONL files, on disk or at a URL.

    Args:
        files: A file, folder, glob, brace pattern or fsspec URL, or a list of them.
        columns: The columns, JSON keys or tar suffixes to read. All by default.
        shuffle: Whether to shuffle, differently in each epoch. Otherwise rows come in file order.
        seed: Takes the place of the seed of the run, or of the DataLoader.
        split_by_rank: Whether each rank reads only a share of the rows. A `DataLoader` on several ranks
            needs to be told. Jobs and `BatchQueue` share the rows out themselves, and ignore it.
        window_bytes: How much data each partition shuffles at a time.
        max_row_bytes: A larger row is a `BadRow`.
        storage_options: For the fsspec file system, such as `endpoint_url`, `key` and `secret`.
        cache: A folder that keeps what was downloaded, for later epochs.
        cache_bytes: The most that the cache holds.
    """

    _stride: tuple[int, int] | None = None
    """The rank and the number of ranks, if the ranks take each piece's rows in turn."""

    def __init__(
        self,
        files: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        *,
        columns: Sequence[str] | None = None,
        shuffle: bool = True,
        seed: int | None = None,
        split_by_rank: bool | None = None,
        window_bytes: int = 16 << 20,
        max_row_bytes: int = 64 << 20,
        storage_options: Mapping[str, Any] | None = None,
        cache: str | os.PathLike[str] | None = None,
        cache_bytes: int = 10 << 30,
    ) -> None:
        super().__init__()
        sizes = {"window_bytes": window_bytes, "max_row_bytes": max_row_bytes, "cache_bytes": cache_bytes}
        for name, size in sizes.items():
            if not isinstance(size, int) or size < 1:
                raise StokerError(f"{name} must be a whole number above 0, not {size!r}")
        names = [columns] if isinstance(columns, str) else columns
        self._columns = None if names is None else tuple(dict.fromkeys(names))
        if self._columns == ():
            raise StokerError("columns is empty; name some, or leave it out to read them all")
        for name, flag in {"shuffle": shuffle, "split_by_rank": split_by_rank}.items():
            if isinstance(flag, str):  # "false" would count as true
                raise StokerError(f"{name} must be True or False, not {flag!r}")
        self._split_by_rank = None if split_by_rank is None else bool(split_by_rank)
        if cache is not None and (not os.fspath(cache) or PROTOCOL.match(os.fspath(cache))):
            raise StokerError(
                "cache must be a local folder, not an empty name or a URL; leave it out for none"
            )
        self._seed, self._max_row_bytes, self._cache_bytes = seed, max_row_bytes, cache_bytes
        self._cache = None if cache is None else Path(cache).expanduser().absolute()
        patterns = [files] if isinstance(files, str | os.PathLike) else files
        listed = list_files([os.fspath(pattern) for pattern in patterns], storage_options or {})

        first = next((file for file in listed if file.stat.size), listed[0])
        self._reader = _READERS[first.format]
        reader = self._reader(self._columns, max_row_bytes)
        head, grain = at_start([first.store], partial(_head_and_grain, reader, first))
        self._layout = PieceLayout(listed, grain, window_bytes, shuffle)

        options = ORDER_VERSION, self._columns, shuffle, seed, window_bytes, max_row_bytes, tuple(grain)
        contents = [(os.path.basename(file.name), file.stat.size) for file in listed]
        self._fingerprint = hashlib.blake2b(
            ascii((options, contents)).encode() + head, digest_size=16
        ).hexdigest()
        self._versions = derive(ascii([(file.url, *file.stat) for file in listed]))

    def open(self, partition: Partition, cursor: Any = None) -> Rows:
        layout, cache = self._layout, None
        if self._seed is not None:
            partition = partition._replace(seed=derive(partition.seed, self._seed))
        if self._cache:
            ranges = self._versions, self._columns, layout.piece_bytes(partition.of), layout.request_bytes
            cache = Cache(self._cache, self._cache_bytes, repr(ranges))
        reader = self._reader(self._columns, self._max_row_bytes, layout.request_bytes, cache)
        if self._stride:
            reader = StridedReader(reader, *self._stride)
        return WindowedRows(reader, layout, partition, cursor)

    def _share(self, rank: int, ranks: int) -> Self:
        share = copy.copy(self)
        if self._split_by_rank and self.num_shards < ranks:
            share._layout, share._stride = _RankLayout(self._layout, 0, 1), (rank, ranks)
        elif self._split_by_rank:
            share._layout = _RankLayout(self._layout, rank, ranks)
        return share

    def fingerprint(self) -> str:
        return self._fingerprint

    @property
    def num_shards(self) -> int:
        return self._layout.shards()

    def __repr__(self) -> str:
        first, *others = self._layout.files
        return f"Shards({first.url}{f' and {len(others):,} more' if others else ''})"


class _RankLayout(PieceLayout):
    """The pieces of one rank, which are the same in every epoch.

    So no row is repeated or lost if ranks differ in their seeds or their workers, or if one rank has begun
    an extra loop, say to look at a batch.
    """

    def __init__(self, whole: PieceLayout, rank: int, ranks: int) -> None:
        vars(self).update(vars(whole))
        self._own = [pieces for pieces, _ in whole.strands(Partition(rank, ranks, 0))]
        self._piece_bytes = whole.piece_bytes(ranks)
        self._shards = min(whole.shards() // ranks, sum(map(len, self._own)))

    def piece_bytes(self, partitions: int) -> int:
        return self._piece_bytes

    def shards(self) -> int:
        return self._shards

    def strands(self, partition: Partition) -> list[tuple[np.ndarray, int]]:
        """The rank's workers take its pieces in turn."""
        strands, dealt = [], 0
        for number, pieces in enumerate(self._own):
            order = np.arange(len(pieces))
            if self.shuffle:
                order = permute(order, len(order), derive(partition.seed, "strand", number))
            strands.append(pieces[order[(partition.number - dealt) % partition.of :: partition.of]])
            dealt += len(pieces)
        total = sum(map(len, strands))
        return [(pieces, self.window_bytes * len(pieces) // total) for pieces in strands if len(pieces)]


def _head_and_grain(reader: FormatReader, file: File) -> tuple[bytes, Grain]:
    head = reader.fetch(file, 0, min(file.stat.size, _HEAD_BYTES))
    if not file.compression:
        return head, reader.grain(file, head)
    check_compression(file, head)
    return head, Grain(1, 1 << 16)
