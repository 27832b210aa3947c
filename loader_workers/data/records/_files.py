"""Which files to read, and in which format. The listing itself is that of `Shards`."""

import json
import os
import re
import threading
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from loader_workers.data.shards._listing import File, find_files, folders
from loader_workers.errors import StokerError
from loader_workers.store.base import Stat, Store

_SUFFIX = re.compile(r"(?:\.(csv|tsv|arrow|feather))?(?:\.(gz|zst)(?:ip|d)?)?$", re.I)
_FORMATS = {"csv": "table", "tsv": "table", "arrow": "Arrow", "feather": "Arrow"}
_HELD_OUT = re.compile(r"(?<![a-z])(test(ing)?|val|valid|validation|dev|eval(uation)?)(?![a-z])", re.I)
_MAP_CACHE = re.compile(r"/cache-[^/]*\.arrow$")


def list_record_files(patterns: Sequence[str], splits: Sequence[str]) -> list[File]:
    for pattern in patterns:
        if os.path.exists(pattern) and Path(pattern).is_fifo():  # it would pass for an empty file
            raise StokerError(f"{pattern} is a pipe, which cannot be read again; save it to a file")
    return find_files(patterns, {}, partial(_in_folder, splits=splits), _kind_of)


def _kind_of(url: str) -> tuple[str, str]:
    """A file with any other suffix is JSON Lines, unless its first bytes show an array or Parquet."""
    match = _SUFFIX.search(url)
    assert match
    kind = "Parquet" if re.search(r"\.(parquet|parq|pq)$", url, re.I) else "JSONL"
    return _FORMATS.get((match[1] or "").lower(), kind), (match[2] or "").lower()


def _in_folder(store: Store, folder: str, closed: threading.Event, splits: Sequence[str]) -> dict[str, Stat]:
    folder = folder.rstrip("/")
    files = folders.data_files(store, folder)
    if any(path.endswith(".arrow") for path in files) and (saved := _saved_to_disk(store, folder, splits)):
        if missing := [path for path in saved if path not in files]:
            raise StokerError(f"{store.show(missing[0])} is missing from its data set; save or copy it again")
        return {path: files[path] for path in saved}
    if cached := next(filter(_MAP_CACHE.search, files), None):
        raise StokerError(
            f"{store.show(cached)} is a cache of `datasets`, whose rows are also in another file; "
            "list the folders that `save_to_disk` wrote"
        )
    if kinds := {_kind_of(path)[0] for path in files}.intersection(_FORMATS.values()):
        # Beside other tables, one such as citations.csv or index.csv may well be data.
        files |= {
            path: stat
            for path, stat in folders.visible_files(store, folder).items()
            if _kind_of(path)[0] in kinds
        }
    else:
        if not any(map(folders.SHARD.search, files)) and not any(
            map(folders.OTHER_COMPRESSION.search, files)
        ):
            raise StokerError(f"{store.show(folder)} has no JSON, CSV, TSV, Parquet or Arrow file")
        files = folders.shards_in(store, folder, closed)
    names = sorted(path[len(folder) + 1 :] for path in files)
    for name in names:
        if _kind_of(name)[0] != _kind_of(names[0])[0]:  # they may well be the same rows, converted
            raise StokerError(
                f"{store.show(folder)} has files of several formats, such as {names[0]} and {name}; "
                "name those to read with a glob or a list"
            )
    held_out = [name for name in names if _HELD_OUT.search(name) and "train" not in name.lower()]
    if held_out and (others := set(names).difference(held_out)):
        raise StokerError(
            f"{store.show(folder)} has several splits, such as {min(others)} and {held_out[0]}; "
            "name the files of one split with a glob or a list"
        )
    return files


def _saved_to_disk(store: Store, folder: str, splits: Sequence[str]) -> list[str]:
    """The files that `save_to_disk` has listed. Beside them may lie the caches of a later `map`."""
    try:
        if described := store.read(f"{folder}/dataset_dict.json"):
            present = json.loads(described)["splits"]
            if not (split := next((name for name in splits if name in present), None)):
                raise StokerError(
                    f"{store.show(folder)} has no split named {splits[0]}, only {', '.join(present)}; "
                    "give the folder of one of them"
                )
            folder = f"{folder}/{split}"
        state = store.read(f"{folder}/state.json")
        return [f"{folder}/{one['filename']}" for one in json.loads(state)["_data_files"]] if state else []
    except (ValueError, LookupError, TypeError):
        raise StokerError(f"the JSON files in {store.show(folder)} are not those of `save_to_disk`") from None
