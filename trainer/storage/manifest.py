"""A checkpoint's manifest and the name of its folder. The mirror's process reads them, so torch stays out."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from loader_workers import StokerError
from loader_workers.store.disk import sync
from trainer.storage.old_releases import name_of_unnamed_run

FORMAT = 3
STOKER_VERSION = "0.2.0"
"""As in pyproject.toml. A checkout that is not installed has no metadata to ask."""
MANIFEST = "manifest.json"
FROZEN = "frozen"
"""The folder beside a run's checkpoints that holds the weights which they share."""
STEP_NAME = re.compile(r"step-(\d{8,})")
CHECKPOINT_FILE = re.compile(
    r"manifest\.json|state\.(bin|msgpack)|(model|average|.+-\d+-of-\d+)\.safetensors"
)
"""The names that Stoker gives to a checkpoint's files."""
FROZEN_FILE = re.compile(r"[0-9a-f]{64}\.safetensors")


class Damaged(StokerError):
    """A checkpoint's files are missing, or do not match their checksums."""


def step_name(step: int) -> str:
    return f"step-{step:08d}"


def read_manifest(path: Path) -> dict[str, Any]:
    try:
        return parse_manifest((path / MANIFEST).read_bytes(), str(path))
    except FileNotFoundError:
        raise Damaged(f"the checkpoint {path} is damaged: cannot read {MANIFEST}: it is missing") from None


def parse_manifest(content: bytes, where: str) -> dict[str, Any]:
    try:
        manifest = json.loads(content)
        if manifest["format"] > FORMAT:
            raise StokerError(
                f"the checkpoint {where} has format version {manifest['format']}, and this Stoker reads up "
                f"to version {FORMAT}; upgrade Stoker"
            )
        if manifest.pop("checksum") != manifest_checksum(manifest):
            raise ValueError("it does not match its checksum")
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise Damaged(f"the checkpoint {where} is damaged: cannot read {MANIFEST}: {error}") from None
    return manifest


def write_manifest(path: Path, manifest: Mapping[str, Any]) -> None:
    """Complete a folder whose other files are on disk."""
    (path / MANIFEST).write_bytes(manifest_bytes(manifest))
    sync(path / MANIFEST)
    sync(path)


def manifest_bytes(manifest: Mapping[str, Any]) -> bytes:
    return (json.dumps({**manifest, "checksum": manifest_checksum(manifest)}, indent=1) + "\n").encode()


def manifest_checksum(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def run_of(manifest: Mapping[str, Any]) -> str:
    lineage = manifest.get("lineage")
    return lineage["run"] if lineage else name_of_unnamed_run(manifest_checksum(manifest))
