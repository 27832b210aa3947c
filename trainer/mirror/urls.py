"""The URLs that name a mirror, or a checkpoint in one."""

import os
import re

from trainer.mirror.errors import Refused

_NAME_BEFORE_HOST = ("abfs", "abfss", "az", "ftp", "hdfs", "oci", "sftp", "smb", "ssh")
"""Protocols in which `name@host` gives a user or a container, and never a token."""
_WITH_BUCKETS = ("abfs", "abfss", "az", "gcs", "gs", "hf", "oci", "s3", "s3a")
"""If a variable for the bucket is not set, their libraries take the first folder's name for it."""


def is_url(location: str) -> bool:
    return bool(re.match(r"[A-Za-z][\w+.:-]*://", location))


def checked(location: str) -> str:
    """A URL with no slash at its end, or an absolute path. Its errors quote neither, for fear of a secret."""
    if not is_url(location):
        return os.path.abspath(os.path.expanduser(location))
    protocol, _, rest = location.partition("://")
    if protocol == "file":
        return checked(rest)
    if "::" in protocol or re.search(r"::\w+://", rest):
        raise Refused("a chained URL (with '::') cannot hold checkpoints; give the store's own URL")
    has_name = "@" in rest.partition("/")[0] and protocol not in _NAME_BEFORE_HOST
    if has_name or "?" in rest or re.match(r"[^/@]*:(?!\d+/).*@", rest):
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
