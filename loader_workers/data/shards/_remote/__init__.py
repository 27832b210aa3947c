"""The stores that URLs name."""

from collections.abc import Mapping
from typing import Any

from loader_workers.data.shards._remote.gcs import Gcs
from loader_workers.data.shards._remote.generic import Fsspec
from loader_workers.data.shards._remote.hub import Hub
from loader_workers.data.shards._remote.s3 import S3
from loader_workers.data.shards._remote.web import Web
from loader_workers.data.shards._stores import Store

_KINDS = {"s3": S3, "s3a": S3, "http": Web, "https": Web, "hf": Hub, "gs": Gcs, "gcs": Gcs}


def store_at(origin: str, options: Mapping[str, Any]) -> Store:
    """`origin` is a result of `origin_of`."""
    return _KINDS.get(origin.partition(":")[0], Fsspec)(origin, options) if origin else Store()
