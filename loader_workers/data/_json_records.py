"""Distinguishes a data set that is stored as JSON from text or source code that only looks like JSON."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from loader_workers.data.text import is_gzip, read_lines
from loader_workers.errors import StokerError

__all__ = ["DOCUMENT_KEY", "plain_text_files"]

_CHECKED_LINES = 20
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines")
_DOCUMENT_KEYS = ("text", "content", "body", "document", "prompt", "instruction", "messages", "conversations")
DOCUMENT_KEY = re.compile(rf'"(?:{"|".join(_DOCUMENT_KEYS)})"\s*:')


def plain_text_files(paths: Sequence[Path]) -> Iterator[Iterator[str]]:
    """Each file's lines. A file of JSON records is refused. A file is opened only once, so pipes work."""
    suffixes = [(path.with_suffix("") if is_gzip(path) else path).suffix.lower() for path in paths]
    # A few .json files among others are a source tree's configuration and fixtures.
    mostly_json = 2 * suffixes.count(".json") >= len(paths)
    for path, suffix in zip(paths, suffixes, strict=True):
        lines = read_lines(path)
        head = list(itertools.islice(lines, _CHECKED_LINES))
        if _are_records([line for line in head if line.strip()], suffix, mostly_json):
            raise StokerError(
                f"{path} holds JSON records, so the model would learn their keys, quotes and escapes; "
                "read it as shards (--job.shards), write the documents to a text file with `jq -r .text`, "
                "or set raw_json (--job.raw_json true) to train on the JSON itself"
            )
        yield itertools.chain(head, lines)


def _are_records(lines: list[str], suffix: str, mostly_json: bool) -> bool:
    starts_as_json = [line.lstrip().startswith(("{", "[", '"')) for line in lines]
    if suffix in _JSON_LINES_SUFFIXES:
        return any(starts_as_json)  # a comment may come first
    if not lines or not starts_as_json[0]:
        return False
    if suffix == ".json" and mostly_json and any(map(DOCUMENT_KEY.search, lines)):
        return True
    return len(lines) > 1 and all(_is_record(line, any_keys=suffix == ".json") for line in lines)


def _is_record(line: str, any_keys: bool) -> bool:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return False
    return isinstance(record, dict) and (any_keys or not record.keys().isdisjoint(_DOCUMENT_KEYS))
