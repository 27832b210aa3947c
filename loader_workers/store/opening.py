"""Chooses the `Store` for a URL."""

from collections.abc import Callable, Mapping
from typing import Any

from loader_workers.store.base import Store
from loader_workers.store.disk import Disk
from loader_workers.store.gcs import Gcs
from loader_workers.store.hub import Hub
from loader_workers.store.s3 import S3, CopyingS3
from loader_workers.store.web import Web

_FOR_RANGES = {"s3": S3, "s3a": S3, "http": Web, "https": Web, "hf": Hub, "gs": Gcs, "gcs": Gcs}
_FOR_COPYING = {"s3": CopyingS3, "s3a": CopyingS3}


def open_for_ranges(origin: str, options: Mapping[str, Any]) -> Store:
    """For loaders. Where possible, the library's own retries are off, since they would outlast a loader."""
    return _FOR_RANGES.get(origin.partition(":")[0], Store)(origin, options) if origin else Disk()


def open_for_copying(origin: str, on_progress: Callable[[], None], temporary_prefix: str) -> Store:
    """For whole files. The library keeps its own retries, since only it can repeat one part of an upload."""
    if not origin:
        return Disk(on_progress, temporary_prefix)
    return _FOR_COPYING.get(origin.partition(":")[0], Store)(origin, {}, on_progress)
