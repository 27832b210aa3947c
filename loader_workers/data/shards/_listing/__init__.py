"""From globs, brace patterns, folders and URLs to a list of files with their sizes."""

import os
import re
import threading
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from loader_workers.data.shards._stores import Stat, Store, origin_of, store_at
from loader_workers.errors import StokerError, require
from loader_workers.sources.source import without_credentials

_SUFFIX = re.compile(r"\.(?:(tar|jsonl|ndjson|json)(?:\.(gz|zst)(?:ip|d)?)?|(parquet|parq|pq|tgz))$", re.I)
_FORMATS = {"tar": "tar", "tgz": "tar", "parquet": "Parquet", "parq": "Parquet", "pq": "Parquet"}
_OTHER_COMPRESSION = re.compile(
    r"\.(?:(?:tar|jsonl|ndjson|json|parquet)\.(?:bz2|bzip2|xz|lzma|lz4|lzo|lz|br|snappy|sz|z|zip|7z)"
    r"|parquet\.(?:gz|gzip|zst|zstd)|tbz2?|txz|tzst)$",
    re.I,
)
_METADATA_NAME = re.compile(
    r"/(dataset_(infos?|dict)|state|index|manifest|meta(data)?|config|schema|sizes|(\d+_)?stats)\.json$"
)
_MAX_METADATA_BYTES = 1 << 20
_JSON_LINES = re.compile(rb"(\xef\xbb\xbf)?\s*\{.*\}[ \t\r]*\n\s*\{")
_ARROW = (
    "is in Arrow format, as `save_to_disk` of `datasets` writes it; "
    "convert it with load_from_disk(folder).to_parquet(file), for each split"
)


class File(NamedTuple):
    store: Store
    path: str
    """For the store alone, since it may hold credentials."""
    stat: Stat
    url: str
    """In full, without credentials."""
    name: str
    """Below the folder that all the files share, so the same wherever they are moved."""
    format: str
    compression: str

    def __repr__(self) -> str:
        return self.url


def list_files(patterns: Sequence[str], options: Mapping[str, Any]) -> list[File]:
    """In the order of the patterns, and by name within each."""
    urls = [url for pattern in patterns for url in _expand_braces(pattern)]
    origins = [origin_of(url) for url in urls]
    stores = {origin: store_at(origin, options) for origin in origins}
    places = [(stores[origin], stores[origin].path(url)) for origin, url in zip(origins, urls, strict=True)]
    named = defaultdict(list)
    for store, path in places:
        if not store.is_pattern(path):
            named[store].append(path)
    known = {store: store.retry(partial(store.stat_many, paths), paths[0]) for store, paths in named.items()}

    def find(place: tuple[Store, str]) -> list[tuple[Store, str, Stat]]:
        store, path = place
        stat = known.get(store, {}).get(path)
        found = {path: stat} if stat else store.retry(partial(_find, store, path), path)
        return [(store, one, found[one]) for one in sorted(found)]

    if any(origins):
        with ThreadPoolExecutor(16) as pool:
            return _describe([one for found in pool.map(find, places) for one in found])
    return _describe([one for place in places for one in find(place)])


def _expand_braces(pattern: str) -> list[str]:
    if "{" not in pattern or os.path.exists(pattern):
        return [pattern]
    braceexpand = require("braceexpand", "shards")
    try:
        return list(braceexpand.braceexpand(pattern))
    except braceexpand.UnbalancedBracesError:
        pass  # its message quotes the pattern, with any credentials
    raise StokerError(f"{without_credentials(pattern)}: the braces do not pair up")


def _find(store: Store, path: str) -> dict[str, Stat]:
    if store.is_pattern(path):
        folder = re.split(r"[*?[]", path)[0].rpartition("/")[0]
        if found := _visible(store.glob(path), folder, r"/(\.|_[^./]*(/|$))"):
            return found
        raise StokerError(f"no file matches {store.show(path)}")
    if stat := store.stat(path):
        return {path: stat}
    return _shards_in(store, path)


def _shards_in(store: Store, folder: str) -> dict[str, Stat]:
    files = _visible(store.under(folder), folder, "/[._]")
    # Those with another compression stay in, to be refused by name.
    found = {
        one: stat for one, stat in files.items() if _SUFFIX.search(one) or _OTHER_COMPRESSION.search(one)
    }
    if any(one.endswith(".arrow") for one in files) and all(map(_METADATA_NAME.search, found)):
        raise StokerError(f"{store.show(folder)} {_ARROW}")
    if not found:
        raise StokerError(f"{store.show(folder)} has no tar, Parquet or JSONL file")
    formats = {_format(store.show(one))[0] for one in sorted(found) if not one.endswith(".json")}
    if not formats:
        return found
    return {
        one: stat
        for one, stat in found.items()
        if not (one.endswith(".json") and _is_metadata(store, one, stat, "JSONL" in formats))
    }


def _is_metadata(store: Store, path: str, stat: Stat, beside_jsonl: bool) -> bool:
    """Whether a .json file describes the shards beside it, or is one of them."""
    if _METADATA_NAME.search(path):
        return True
    if beside_jsonl:
        head = store.fetch(path, stat, 0, min(stat.size, _MAX_METADATA_BYTES), threading.Event())
        if _JSON_LINES.match(head):
            return False
    if stat.size > _MAX_METADATA_BYTES:
        raise StokerError(
            f"{store.show(path)} is too large to be skipped as metadata, and is unlike the shards beside it; "
            "move it away, or name the shards with a glob that ends in their suffix"
        )
    return True


def _visible(found: dict[str, Stat], folder: str, hidden: str) -> dict[str, Stat]:
    """Without what writers leave beside shards, such as _SUCCESS, _temporary/ and .part-0.crc."""
    return {path: stat for path, stat in found.items() if not re.search(hidden, path[len(folder) :])}


def _describe(found: list[tuple[Store, str, Stat]]) -> list[File]:
    if not found:
        raise StokerError("the list of shards is empty")
    urls = [store.show(path) for store, path, _ in found]
    shared = os.path.commonprefix(urls).rfind("/") + 1  # noqa: RUF071 (commonpath would spoil "s3://")
    files = [File(*one, url, url[shared:], *_format(url)) for one, url in zip(found, urls, strict=True)]
    counts = Counter((file.store, file.path) for file in files)
    for file in files:
        if counts[file.store, file.path] > 1:
            raise StokerError(f"{file.url} is named twice, so its rows would come twice an epoch")
        if file.format != files[0].format:
            raise StokerError(
                f"{files[0].url} is {files[0].format} but {file.url} is {file.format}; "
                "name shards of one format, as with a glob that ends in their suffix"
            )
        if not file.stat.size and (file.compression or file.format != "JSONL"):
            raise StokerError(f"{file.url} has no bytes, so it was cut short; write or fetch it again")
    return files


def _format(url: str) -> tuple[str, str]:
    if not (match := _SUFFIX.search(url)):
        if url.endswith(".arrow"):
            raise StokerError(f"{url} {_ARROW}")
        if other := _OTHER_COMPRESSION.search(url):
            raise StokerError(
                f"{url}: {other[0]} files cannot be read; a shard's name ends in .parquet, "
                "or in .tar or .jsonl with or without .gz or .zst. Unpack or rename it, or use a glob"
            )
        raise StokerError(
            f"{url} is of no known format; a shard's name ends in .parquet, "
            "or in .tar or .jsonl with or without .gz or .zst"
        )
    suffix = (match[1] or match[3]).lower()
    return _FORMATS.get(suffix, "JSONL"), "gz" if suffix == "tgz" else (match[2] or "").lower()
