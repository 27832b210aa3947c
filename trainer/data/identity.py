"""What tells one data set from another, and how the data differs from a checkpoint's, in words."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from loader_workers import migrations
from loader_workers.data.shards import amending
from loader_workers.errors import differences
from loader_workers.reader.permits import has_length

_READABLE = 15
"""A longer fingerprint is a hash, which tells a reader nothing."""


def identity(description: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a description that identifies the data. The name of its collate function may change."""
    keys = ["length", "fingerprint"]
    if len(description["parts"]) > 1:
        keys.append("parts")
    elif not has_length(description) and not description["fingerprint"]:  # a release may count them otherwise
        keys.append("shards")
    return {key: description[key] for key in keys}


def has_same_identity(now: Mapping[str, Any], saved: Mapping[str, Any]) -> bool:
    """`saved` is the stream's entry in a checkpoint."""
    fingerprint = migrations.fingerprint(saved["fingerprint"], now["fingerprint"])
    return identity(now) == identity({**saved, "fingerprint": fingerprint})


def data_changes(now: Mapping[str, Any], saved: Mapping[str, Any], outline: Callable[[], bytes]) -> list[str]:
    """`saved` is the stream's entry in the checkpoint. `outline` gives that of today's source."""
    if has_same_identity(now, saved):
        return []
    ours, theirs = identity(now), identity(saved)
    if has_length(now) != has_length(saved):
        return [f"it has {'a' if has_length(now) else 'no'} length now"]
    if saved["outline"] and outline() and (found := amending.changes(saved["outline"], outline())):
        return found
    found = []
    if ours["fingerprint"] != theirs["fingerprint"] and len(ours["fingerprint"]) > _READABLE:
        found, ours["fingerprint"] = ["its fingerprint is not the checkpoint's"], theirs["fingerprint"]
    phrases = differences(ours, theirs, "now", "in the checkpoint")
    return [*(f"its {phrase}".replace("parts is", "parts are") for phrase in phrases), *found]


def is_validation(stream: str) -> bool:
    return stream.partition("/")[0] == "valid"


def validation_changes(now: Collection[str], saved: Collection[str]) -> list[str]:
    """Given the streams' names. A run may gain or lose its validation, since no score is then compared."""
    ours, theirs = (sorted(filter(is_validation, names)) for names in (now, saved))
    if not ours or not theirs or ours == theirs:
        return []
    return [f"the validation sets are {', '.join(ours)}, and were {', '.join(theirs)}"]
