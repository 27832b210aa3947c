"""Stands in for what earlier releases did not store in a run's folder or a mirror. It needs no torch."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.storage.records import STATUS


def name_of_unnamed_run(manifest_checksum: str) -> str:
    """Release 080d4e2 named no run. A run that goes on from such a checkpoint is named after it."""
    return manifest_checksum[:16]


def mirror_has_saved(marker: Mapping[str, Any], has_records: Callable[[], object]) -> bool:
    """Release 0e2fe13's marker does not say. That release wrote the records just before a first manifest."""
    return bool(marker["has_saved"] if "has_saved" in marker else has_records())


def is_unmarked_run(folder: Path) -> bool:
    """Earlier releases wrote no `.stoker-run`, so a run that has not saved is known by its status."""
    with suppress(OSError):
        return b'"target_steps"' in (folder / STATUS).read_bytes()
    return False
