"""Streams of rows from tar, Parquet and JSONL files, on disk or in an object store."""

from loader_workers.data.shards._shards import Shards
from loader_workers.data.shards._source import Source

__all__ = ["Shards", "Source"]
