"""Keeps a checkpoint's files on disk while they are uploaded, even if the run prunes the checkpoint."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from loader_workers.store.disk import read_chunks
from trainer.mirror.folder import for_each
from trainer.storage.catalogue import Saved
from trainer.storage.files import checksum
from trainer.storage.manifest import MANIFEST, Damaged, manifest_bytes

HELD = ".partial-upload"
"""The folder in `checkpoints` with the files that are being uploaded."""


class Gone(Exception):
    """The run has pruned the checkpoint, or saved its step again."""


@contextmanager
def held(
    saved: Saved, checkpoints: Path, paths: list[str], on_progress: Callable[[], None]
) -> Iterator[dict[str, Path]]:
    """Verified hard links to these files of a local checkpoint, and a copy of its manifest, by path.

    Open files would not do: on NFS, they keep the run from deleting their folder.
    """
    folder = checkpoints / HELD
    folder.mkdir(exist_ok=True)  # it is not removed afterwards, since the run may be listing `checkpoints`
    manifest = f"{saved.folder}/{MANIFEST}"
    links = {path: folder / f"{saved.step}-{Path(path).name}" for path in [*paths, manifest]}

    def verify(path: str) -> None:
        if not links[path].exists() or checksum(links[path], on_progress) != saved.files[path]:
            raise Damaged(f"the checkpoint {checkpoints / saved.folder} is damaged, in {Path(path).name}")

    try:
        for path in paths:
            with suppress(FileNotFoundError):
                _link_or_copy(checkpoints / path, links[path], on_progress)
        if not saved.is_in(checkpoints):
            raise Gone
        for_each(verify, paths)  # or a damaged checkpoint could push good checkpoints out of the mirror
        links[manifest].write_bytes(manifest_bytes(saved.manifest))
        yield links
    finally:
        for link in links.values():
            link.unlink(missing_ok=True)


def drop_held(checkpoints: Path) -> None:
    """Delete the links that a killed process left."""
    for file in (checkpoints / HELD).glob("*"):
        file.unlink(missing_ok=True)


def _link_or_copy(file: Path, to: Path, on_progress: Callable[[], None]) -> None:
    try:
        os.link(file, to)
    except OSError:
        with to.open("xb") as copy:
            copy.writelines(read_chunks(file, on_progress))
