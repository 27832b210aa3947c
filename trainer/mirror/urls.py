"""The URLs that name a mirror, or a checkpoint in a mirror."""

import os
import re
from pathlib import Path

from loader_workers.credentials import may_hold_secret
from loader_workers.store.urls import LOCAL_PROTOCOLS, is_chained, is_url, local_path
from trainer.mirror.errors import Refused

_WITH_BUCKETS = ("abfs", "abfss", "az", "gcs", "gs", "hf", "oci", "s3", "s3a")
"""In `s3://$UNSET/runs/a`, the libraries of these protocols would take `runs` for the bucket."""


def checked(location: str) -> str:
    """A URL with no slash at its end, or an absolute path. No error quotes it, since it may hold a secret."""
    if not is_url(location):
        return os.path.abspath(local_path(location))
    protocol, _, rest = location.partition("://")
    if protocol in LOCAL_PROTOCOLS:
        return checked(rest)
    if is_chained(location):
        raise Refused("a chained URL (with '::') cannot hold checkpoints; give the store's own URL")
    if may_hold_secret(location):
        raise Refused(
            f"the {protocol}:// URL has a password, a token or a query, which logs and checkpoints would "
            "record; give credentials in the environment or in fsspec's configuration"
        )
    if protocol == "memory":
        raise Refused("a memory:// URL lasts only as long as one process, so it holds no checkpoint")
    if not rest.strip("/") or (rest.startswith("/") and protocol in _WITH_BUCKETS):
        raise Refused(f"{protocol}:// names no bucket or folder")
    return location.rstrip("/")


def split(url: str) -> tuple[str, str]:
    """The run's folder, and the checkpoint in it that is named, if any: `step-N`, `best` or `latest`."""
    match = re.fullmatch(r"(.*[^/])/checkpoints(?:/(step-\d+|best|latest))?", url)
    return (match[1], match[2] or "") if match else (url, "")


def as_path(location: str) -> Path:
    """A URL becomes a path too, so that two locations can be compared."""
    return Path(checked(location)) if is_url(location) else Path(location).expanduser()
