"""Gives a job the files and sources that a checkpoint records, although more may have arrived since."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from loader_workers.data.shards.amending import as_it_was
from loader_workers.spec import DataSpec


def as_recorded(spec: DataSpec, entries: Mapping[str, Mapping[str, Any]]) -> DataSpec:
    """`entries` are the checkpoint's, by stream. A stream that lacks any of its files stays as it is."""
    streams = dict(spec.streams)
    for name, entry in entries.items():
        if name in streams and entry["outline"]:
            factory = partial(_open, streams[name].factory, entry["outline"], entry["fingerprint"])
            streams[name] = replace(streams[name], factory=factory)
    return replace(spec, streams=streams)


def _open(factory: Callable[[], Any], outline: bytes, fingerprint: str) -> Any:
    return as_it_was(factory(), outline, fingerprint)
