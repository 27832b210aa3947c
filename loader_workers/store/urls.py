"""Tells URLs from paths. `loader_workers.credentials` finds the secrets in a URL."""

import os
import re

LOCAL_PROTOCOLS = ("file", "local")
PROTOCOL = re.compile(r"([A-Za-z][\w+.-]+):/")
"""In a path, this is the sign of a URL that `pathlib.Path` has left with one slash."""


def is_url(location: str) -> bool:
    return bool(re.match(r"[A-Za-z][\w+.:-]*://", location))


def is_chained(url: str) -> bool:
    """As in fsspec's `simplecache::s3://bucket`."""
    return bool(re.match(r"[\w+.:-]+::.*://|[\w+.-]+://.*::\w+://", url))


def origin_of(location: str) -> str:
    """The part of a URL that settles its store, such as "s3://bucket". Empty for the local disk."""
    protocol, _, rest = location.partition("://")
    is_remote = is_url(location) and protocol not in LOCAL_PROTOCOLS
    return f"{protocol}://{rest.partition('/')[0]}" if is_remote else ""


def local_path(location: str) -> str:
    """The path for a location that has no origin, such as ~/data or file:///data."""
    protocol, separator, rest = location.partition("://")
    return os.path.expanduser(rest if separator and protocol in LOCAL_PROTOCOLS else location)
