"""Copies one checkpoint's files from the store, or sets them apart for copying to it, and verifies them."""

import hashlib
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trainer.mirror.contents import Saved
from trainer.mirror.store import Store, for_each, read_chunks
from trainer.storage.files import sync
from trainer.storage.manifest import (
    FROZEN,
    MANIFEST,
    STEP_NAME,
    Damaged,
    manifest_bytes,
    read_manifest,
    step_name,
)

HELD = ".partial-upload"
"""The folder in `checkpoints` with the files that are being uploaded."""
_PAUSES_SECONDS = (0.2, 1.0, 4.0)


class Gone(Exception):
    """The run has pruned the checkpoint, or saved its step again."""


def download(store: Store, saved: Saved, checkpoints: Path) -> None:
    """Into a folder that is laid out like a run's. Raises `Damaged` unless every file is right."""
    folder = checkpoints / step_name(saved.step)

    def fetch(path: str) -> None:
        shared = path.startswith(f"{FROZEN}/")
        file = checkpoints / path if shared else folder / Path(path).name
        if shared and file.exists():
            return
        file.parent.mkdir(parents=True, exist_ok=True)
        partial, problem = file.with_name(f".partial-{file.name}"), None
        try:
            _download_file(store, f"checkpoints/{path}", partial)
            if _checksum(partial, store) != saved.files[path]:
                problem = "does not match its checksum"
        except FileNotFoundError:
            problem = "is missing"
        if problem:
            partial.unlink(missing_ok=True)
            raise Damaged(
                f"the checkpoint {store.url}/checkpoints/{saved.folder} is damaged: {file.name} {problem}"
            )
        sync(partial)
        partial.replace(file)

    shutil.rmtree(folder, ignore_errors=True)
    try:
        for_each(fetch, saved.files)
    except Damaged:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    (folder / MANIFEST).write_bytes(manifest_bytes(saved.manifest))
    sync(folder / MANIFEST)
    sync(folder)


@contextmanager
def held(store: Store, saved: Saved, checkpoints: Path, paths: list[str]) -> Iterator[dict[str, Path]]:
    """Links to some of a local checkpoint's files, and to its manifest, which pruning cannot take away.

    Open files would not do: on NFS, they keep the run from deleting their folder.
    """
    folder = checkpoints / HELD
    folder.mkdir(exist_ok=True)  # and it stays, since the run may be listing `checkpoints`
    manifest = f"{saved.folder}/{MANIFEST}"
    links = {path: folder / f"{saved.step}-{Path(path).name}" for path in [*paths, manifest]}

    def verify(path: str) -> None:
        if not links[path].exists() or _checksum(links[path], store) != saved.files[path]:
            raise Damaged(f"the checkpoint {checkpoints / saved.folder} is damaged, in {Path(path).name}")

    try:
        for path in paths:
            with suppress(FileNotFoundError):
                _link_or_copy(checkpoints / path, links[path], store)
        if not _is_still_there(saved, checkpoints):
            raise Gone
        for_each(verify, paths)  # or a damaged checkpoint could push the good ones out of the mirror
        links[manifest].write_bytes(manifest_bytes(saved.manifest))
        yield links
    finally:
        for link in links.values():
            link.unlink(missing_ok=True)


def _download_file(store: Store, path: str, to: Path) -> None:
    for pause in _PAUSES_SECONDS:
        try:
            return store.download(path, to)
        except (FileNotFoundError, PermissionError):
            raise
        except Exception:
            time.sleep(pause)
    store.download(path, to)


def is_newest(saved: Saved, checkpoints: Path) -> bool:
    """Whether the run has saved nothing since. It reads one manifest, however many there are."""
    steps = (int(match[1]) for match in map(STEP_NAME.fullmatch, os.listdir(checkpoints)) if match)
    return max(steps, default=None) == saved.step and _is_still_there(saved, checkpoints)


def _is_still_there(saved: Saved, checkpoints: Path) -> bool:
    try:
        return read_manifest(checkpoints / saved.folder) == saved.manifest
    except Damaged:
        return False


def _link_or_copy(file: Path, to: Path, store: Store) -> None:
    try:
        os.link(file, to)
    except OSError:
        with to.open("xb") as copy:
            copy.writelines(read_chunks(file, store.progress))


def _checksum(file: Path, store: Store) -> str:
    checksum = hashlib.sha256()
    for chunk in read_chunks(file, store.progress):
        checksum.update(chunk)
    return checksum.hexdigest()


def drop_held(checkpoints: Path) -> None:
    """Delete the links that a killed process left."""
    for file in (checkpoints / HELD).glob("*"):
        file.unlink(missing_ok=True)
