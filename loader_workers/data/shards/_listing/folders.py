"""Which files a glob or a folder stands for. Each file in a folder is a shard, a companion or an error."""

import glob
import os
import re
import threading
from collections.abc import Callable

from loader_workers.data._folders import SYSTEM_FOLDER
from loader_workers.data._json_records import DOCUMENT_KEY
from loader_workers.data._signatures import format_of
from loader_workers.errors import StokerError
from loader_workers.store.base import Stat, Store

SHARD = re.compile(r"\.(?:(tar|jsonl|ndjson|json)(?:\.(gz|zst)(?:ip|d)?)?|(parquet|parq|pq|tgz))$", re.I)
OTHER_COMPRESSION = re.compile(
    r"\.(?:(?:tar|jsonl|ndjson|json|parquet)\.(?:bz2|bzip2|xz|lzma|lz4|lzo|lz|br|snappy|sz|z|zip|7z)"
    r"|parquet\.(?:gz|gzip|zst|zstd)|tbz2?|txz|tzst)$",
    re.I,
)
RULE = "a shard's name ends in .parquet, or in .tar or .jsonl with or without .gz or .zst"
ARROW = (
    "is in Arrow format, as `save_to_disk` of `datasets` writes it; "
    "convert it with load_from_disk(folder).to_parquet(file), for each split"
)
_FORMATS = {"tar": "tar", "tgz": "tar", "parquet": "Parquet", "parq": "Parquet", "pq": "Parquet"}
_METADATA = r"dataset_(infos?|dict)|state|index|manifest|meta(data)?|config|schema|sizes|(\d+_)?stats"
_METADATA_JSON = re.compile(rf"/({_METADATA})\.json$")
_COMPANION = re.compile(
    r"\.(md|markdown|rst|pdf|html?|bib|cff|docx?"  # documents
    r"|py|pyc|ipynb|sh|sbatch|slurm|sql|r|ya?ml|toml|cfg|ini|log|out|err|lock|dvc"  # code and its traces
    r"|md5|sha\d*|(md5|sha\d*)sums?|crc(32c?)?|sig|asc|idx|index|zone\.identifier"  # checksums and indexes
    r"|jpe?g|png|gif|svg|webp|bmp|tiff?|wav|flac|mp3|ogg|opus|m4a|mp4|webm|mkv)$"  # media that rows may name
    r"|/(readme|licen[cs]e|copying|notice|citation|changelog|checksums?|(md5|sha\d*)sums?)\b"
    r"(?![^/]*\.(json|ndjson|tar|parquet))[^/]*$"
    rf"|/({_METADATA})\.[ct]sv$|/thumbs\.db$|:zone\.identifier$",
    re.I,
)
_NOTE = re.compile(r"(\.txt|/[^./]*)$", re.I)
_MAX_NOTE_BYTES = 1 << 20
_JSON_START = rb"(\xef\xbb\xbf)?\s*"
_JSON_LINES = re.compile(_JSON_START + rb"\{.*\}[ \t\r]*\n\s*\{")
_LATER_JSON_LINES = re.compile(rb"\n\{.*\}[ \t\r]*\n\{")  # as below a comment
_JSON_ARRAY = re.compile(_JSON_START + rb"\[\s*\{")
_HAS_RECORDS = re.compile(rb'(^(\xef\xbb\xbf)?|":)\s*\[\s*\{')  # an array of objects, also as a value
_ONE_JSON_LINE = re.compile(_JSON_START + rb"\{.*\}\s*$")
_SHOWN_STRAYS = 3
_HIDDEN = "Files and folders whose names start with '.' or '_' are skipped"

InFolder = Callable[[Store, str, threading.Event], dict[str, Stat]]
"""Chooses the files that a folder stands for."""


def format_and_compression(url: str) -> tuple[str, str]:
    if not (match := SHARD.search(url)):
        if url.endswith(".arrow"):
            raise StokerError(f"{url} {ARROW}")
        if other := OTHER_COMPRESSION.search(url):
            raise StokerError(
                f"{url}: {other[0]} files cannot be read; {RULE}. Unpack or rename it, or use a glob"
            )
        raise StokerError(f"{url} is of no known format; {RULE}")
    suffix = (match[1] or match[3]).lower()
    return _FORMATS.get(suffix, "JSONL"), "gz" if suffix == "tgz" else (match[2] or "").lower()


def find(store: Store, path: str, closed: threading.Event, in_folder: InFolder) -> dict[str, Stat]:
    if store.is_pattern(path):
        if found := _matches(store, path):
            return found
        raise StokerError(f"no file matches {store.show(path)}")
    if stat := store.stat(path):
        return {path: stat}
    return in_folder(store, path, closed)


def visible_files(store: Store, folder: str) -> dict[str, Stat]:
    return _visible(store.under(folder), folder, "/[._]")


def data_files(store: Store, folder: str) -> dict[str, Stat]:
    """The files under a folder whose names do not show them to be hidden, notes, metadata or companions."""
    return {
        path: stat
        for path, stat in visible_files(store, folder).items()
        if not _COMPANION.search(path[len(folder.rstrip("/")) :])
        and not _METADATA_JSON.search(path)
        and not (_NOTE.search(path) and stat.size <= _MAX_NOTE_BYTES)
    }


def _matches(store: Store, pattern: str) -> dict[str, Stat]:
    folder = re.split(r"[*?[]", pattern)[0].rpartition("/")[0]
    return _visible(store.glob(pattern), folder, r"/(\.|_[^./]*(/|$))")


def _visible(found: dict[str, Stat], folder: str, hidden: str) -> dict[str, Stat]:
    """Drop what writers leave beside shards, such as _SUCCESS, _temporary/ and .part-0.crc."""
    skipped = re.compile(f"{hidden}|/({SYSTEM_FOLDER})/", re.I)
    return {path: stat for path, stat in found.items() if not skipped.search(path[len(folder) :])}


def shards_in(store: Store, folder: str, closed: threading.Event) -> dict[str, Stat]:
    everything = store.under(folder)
    if any("/_delta_log/" in one[len(folder.rstrip("/")) :] for one in everything):
        raise StokerError(
            f"{store.show(folder)} holds a Delta table, whose files include rows that it has replaced; give "
            "the list of its current files, or to read them all a glob that ends in .parquet"
        )
    files = _visible(everything, folder, "/[._]")
    # Files with an unknown compression stay in, so that an error names them.
    named = {one for one in files if SHARD.search(one) or OTHER_COMPRESSION.search(one)}
    if any(one.endswith(".arrow") for one in files) and all(map(_METADATA_JSON.search, named)):
        raise StokerError(f"{store.show(folder)} {ARROW}")
    if not named:
        raise StokerError(f"{store.show(folder)} has no tar, Parquet or JSONL file; {RULE}. {_HIDDEN}")
    certain = {one for one in named if not one.endswith(".json")}
    formats = {format_and_compression(store.show(one))[0] for one in sorted(certain)}
    shards = certain or {one for one in named if not _METADATA_JSON.search(one)} or named
    strays: list[str] = []
    stems = {SHARD.sub("", one) for one in certain if "JSONL" not in formats}

    def head_of(path: str) -> bytes:
        return store.fetch(path, files[path], 0, min(files[path].size, _MAX_NOTE_BYTES), closed)

    for one in sorted(files.keys() - shards):
        if not files[one].size or _COMPANION.search(one[len(folder.rstrip("/")) :]):
            continue
        if _METADATA_JSON.search(one):
            # Beside JSON lines, a file of such lines may be a shard whatever its name.
            if formats <= {"JSONL"} and _JSON_LINES.match(head_of(one)):
                (strays.append if certain else shards.add)(one)
            continue
        is_json, is_small = one.endswith(".json"), files[one].size <= _MAX_NOTE_BYTES
        if is_small and one.removesuffix(".json") in stems:  # it describes the shard that has its name
            continue
        if not is_json and not (is_small and _NOTE.search(one)):
            strays.append(one)
            continue
        head = head_of(one)
        if is_json and "JSONL" in formats and _JSON_LINES.match(head):
            shards.add(one)
        elif not is_small:
            raise StokerError(
                f"{store.show(one)} is too large to be skipped as metadata, and is unlike the shards beside "
                "it; move it away, or name the shards with a glob that ends in their suffix"
            )
        elif _is_data(head, is_json, "JSONL" in formats):
            strays.append(one)
    if strays:
        raise _left_out(store, folder, strays, shards)
    return {one: files[one] for one in shards}


def _is_data(content: bytes, is_json: bool, beside_jsonl: bool) -> bool:
    """Whether a small file, whose name would pass for a note's, holds rows."""
    if _JSON_LINES.match(content) or format_of(content) not in (None, "an image"):
        return True
    if (is_json and _LATER_JSON_LINES.search(content)) or (beside_jsonl and _HAS_RECORDS.search(content)):
        return True
    may_be_rows = _JSON_ARRAY.match(content) or _ONE_JSON_LINE.match(content)
    return bool(may_be_rows and DOCUMENT_KEY.search(content.decode(errors="replace")))


def _left_out(store: Store, folder: str, strays: list[str], shards: set[str]) -> StokerError:
    names = ", ".join(one[len(folder) :].lstrip("/") for one in strays[:_SHOWN_STRAYS])
    more = f" and {len(strays) - _SHOWN_STRAYS:,} more" * (len(strays) > _SHOWN_STRAYS)
    pattern = f"{glob.escape(folder.rstrip('/'))}/**/*{os.path.splitext(min(shards))[1]}"
    same = store.show(pattern) if _matches(store, pattern).keys() == shards else "a list of the shards"
    return StokerError(
        f"{store.show(folder)} has files that may hold data but would not be read: {names}{more}. To read "
        f"them, rename or convert them; {RULE}. To go on without them, as a run that began without "
        f"them must, move them away, start their names with '_', or give {same} in place of the folder"
    )
