"""The source that reads tar, Parquet and JSONL files as they are."""

import copy
import hashlib
import heapq
import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Self

from loader_workers.data.shards._base import Partition, Rows
from loader_workers.data.shards._cache import Cache
from loader_workers.data.shards._jsonl import JsonlReader
from loader_workers.data.shards._layout import FILES_PER_PARTITION
from loader_workers.data.shards._listing import File, at_start, list_files
from loader_workers.data.shards._matching import follow_moves, matching_files, rewritten_files
from loader_workers.data.shards._outline import FileList, FilesOutline, Outline, leaves
from loader_workers.data.shards._parquet import ParquetReader
from loader_workers.data.shards._reader import FormatReader, Grain, check_compression
from loader_workers.data.shards._source import Source
from loader_workers.data.shards._stages import LabelledRows
from loader_workers.data.shards._tar import TarReader
from loader_workers.data.shards._windows import WindowedRows
from loader_workers.errors import StokerError
from loader_workers.plan.identity import hash_of
from loader_workers.plan.seeds import derive
from loader_workers.store.urls import PROTOCOL

_READERS: dict[str, type[FormatReader]] = {"tar": TarReader, "Parquet": ParquetReader, "JSONL": JsonlReader}
_HEAD_BYTES = 1 << 18
_FINGERPRINT_VERSION = 1
_SAMPLED_FILES, _SAMPLED_BYTES = 32, 1 << 16


class Shards(Source):
    """A dict for each row of WebDataset tars, Parquet files or JSONL files, on disk or at a URL.

    Args:
        files: A file, folder, glob, brace pattern or fsspec URL, or a list of them.
        columns: The columns, JSON keys or tar suffixes to read. All by default.
        shuffle: Whether to shuffle, differently in each epoch. Otherwise rows come in file order.
        seed: Takes the place of the seed of the run, or of the DataLoader.
        split_by_rank: Whether each rank reads only a share of the rows. A `DataLoader` on several ranks
            needs to be told. Jobs and `BatchQueue` share the rows out themselves, and ignore it.
        window_bytes: How much data each partition shuffles at a time. A mix shares that out by weight.
        file_field: Each row gets a field of this name, which holds the name of the row's file.
        max_row_bytes: A larger row is a `BadRow`.
        storage_options: For the fsspec file system, such as `endpoint_url`, `key` and `secret`.
        cache: A folder that keeps what was downloaded, for later epochs.
        cache_bytes: The most that the cache holds.
    """

    def __init__(
        self,
        files: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        *,
        columns: Sequence[str] | None = None,
        shuffle: bool = True,
        seed: int | None = None,
        split_by_rank: bool | None = None,
        window_bytes: int = 16 << 20,
        file_field: str | None = None,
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
        self._file_field = file_field
        options: dict[str, Any] = {"columns": self._columns, "shuffle": shuffle, "seed": seed}
        options |= {"window_bytes": window_bytes, "max_row_bytes": max_row_bytes}
        contents = [(os.path.basename(file.name), file.stat.size) for file in listed]
        text = ascii(((_FINGERPRINT_VERSION, *options.values(), tuple(grain)), contents))
        fingerprint = hashlib.blake2b(text.encode() + head, digest_size=16).hexdigest()
        urls = [f"{file.url} ({file.twin + 1})" if file.twin else file.url for file in listed]
        plain = FileList(urls, [file.stat.size for file in listed], {})
        is_compressed = [bool(file.compression) for file in listed]
        self._use(listed, FilesOutline([], plain, is_compressed, grain, options, fingerprint))

    def _use(self, files: list[File], outline: FilesOutline) -> None:
        self._files, self._files_outline, self._layout = files, outline, outline.layout()
        self._versions = derive(ascii([(file.url, *file.stat) for file in files]))

    def open(self, partition: Partition, cursor: Any = None) -> Rows:
        partition = self._files_outline.seeded(partition)
        layout, cache = self._layout.for_pass(partition), None
        if self._cache:
            ranges = self._versions, self._columns, layout.piece_bytes(partition.of), layout.request_bytes
            cache = Cache(self._cache, self._cache_bytes, repr(ranges))
        reader = self._reader(self._columns, self._max_row_bytes, layout.request_bytes, cache)
        rows = WindowedRows(reader, self._files, layout, partition, cursor)
        return LabelledRows(rows, self._file_field, lambda: rows.file.name) if self._file_field else rows

    def _share(self, rank: int, ranks: int) -> Self:
        share = copy.copy(self)
        if self._split_by_rank:
            share._layout = self._layout.for_rank(rank, ranks)
        return share

    def fingerprint(self) -> str:
        return self._files_outline.fingerprint

    @property
    def num_shards(self) -> int:
        layout = self._layout
        if layout.shuffle and layout.is_compressed.all():  # with more, partitions would read the same files
            return max(len(self._files) // FILES_PER_PARTITION, 1)
        return layout.shards()

    @property
    def _most_shards(self) -> int:
        return self._layout.shards()

    def _outline(self, with_heads: bool = False) -> Outline:
        outline = self._files_outline
        return outline._replace(files=outline.files._replace(heads=self._heads())) if with_heads else outline

    def _heads(self) -> dict[int, str]:
        """The sample goes by names and sizes, so that another listing of the same files has much the same."""
        files, reader = self._files, self._reader(self._columns, self._max_row_bytes)

        def turn(at: int) -> int:
            return zlib.crc32(ascii((os.path.basename(files[at].name), files[at].stat.size)).encode())

        def head(at: int) -> str:
            return hash_of(reader.fetch(files[at], 0, min(files[at].stat.size, _SAMPLED_BYTES)))

        sample = heapq.nsmallest(_SAMPLED_FILES, range(len(files)), key=turn)
        with ThreadPoolExecutor(files[0].store.threads) as pool:
            return dict(zip(sample, pool.map(head, sample), strict=True))

    def _as_in(self, outline: Outline) -> Source:
        if not isinstance(outline, FilesOutline):
            return self
        (old,), now = (
            follow_moves(list(leaves(outline)), list(leaves(self._files_outline))),
            self._files_outline.files,
        )
        places = matching_files(old.files, now)
        if len(places) < len(old.files.urls) or rewritten_files(old.files, now, places):
            return self
        earlier = copy.copy(self)
        earlier._use(
            [self._files[at] for at in places.values()], outline._replace(stages=[], files=old.files)
        )
        return earlier

    def __repr__(self) -> str:
        first, *others = self._files
        return f"Shards({first.url}{f' and {len(others):,} more' if others else ''})"


def _head_and_grain(reader: FormatReader, file: File) -> tuple[bytes, Grain]:
    head = reader.fetch(file, 0, min(file.stat.size, _HEAD_BYTES))
    if not file.compression:
        return head, reader.grain(file, head)
    check_compression(file, head)
    return head, Grain(1, 1 << 16)
