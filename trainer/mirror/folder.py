"""A mirror's files in its store. Only the store process makes a `MirrorFolder`."""

import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from loader_workers.store.base import Stat
from loader_workers.store.disk import replacing, sync
from loader_workers.store.opening import open_for_copying
from loader_workers.store.urls import is_url, origin_of
from trainer.mirror.contents import MARKER, Contents
from trainer.mirror.errors import Refused, Unreachable
from trainer.storage.catalogue import Saved
from trainer.storage.files import checksum
from trainer.storage.manifest import (
    FROZEN,
    MANIFEST,
    STEP_NAME,
    Damaged,
    parse_manifest,
    step_name,
    write_manifest,
)
from trainer.storage.old_releases import mirror_has_saved
from trainer.storage.records import RECORDS

SPARE = ".replaced-"
"""The prefix of a folder that holds a step while the step's own folder is written again."""
STEP_FOLDER = re.compile(rf"(?:{re.escape(SPARE)})?{STEP_NAME.pattern}")
TEMPORARY = ".upload-"
"""The prefix of a file in `checkpoints` that is still being written to a disk, or that tests the store."""
_LISTINGS = 5
_FILES_AT_ONCE = 4
_TRIAL_BYTES = 32 << 10, 256 << 10, 2 << 20, 16 << 20
_TRIAL_SECONDS = 0.25
_Item = TypeVar("_Item")


class Speed(NamedTuple):
    seconds_per_request: float = 0.0
    seconds_per_byte: float = 0.0


class MirrorFolder:
    """Each `path` is relative to the mirror's `checkpoints`."""

    def __init__(self, url: str, tell: Callable[..., None]) -> None:
        """`tell` sends news to the rank. A call with no news says that the store has answered."""
        self.url, self.tell = url, tell
        self.store = open_for_copying(origin_of(url), tell, f"{url}/checkpoints/{TEMPORARY}")
        self.root = self.store.path(url).rstrip("/")
        self.checkpoints = f"{self.root}/checkpoints"
        self.files: dict[str, Stat] = {}
        """By path, as of the last listing and this process's changes since."""
        self._manifests: dict[tuple[str, Stat], bytes | None] = {}  # a run may have many milestones

    def contents(self, out: Path | None = None) -> Contents:
        """`out` is the folder of a run that would write here."""
        if out and not is_url(self.url):  # not in the rank, since resolving a path on a dead mount can hang
            mirror, folder = Path(self.url).resolve(), out.resolve()
            if mirror.is_relative_to(folder) or folder.is_relative_to(mirror / "checkpoints"):
                raise Refused(f"the mirror {self.url} must lie apart from the run's own folder, {out}")
        for _ in range(_LISTINGS):
            self.files = self.store.files_in(self.checkpoints)
            self._manifests = {
                (path, stat): (stat.version and self._manifests.get((path, stat)))
                or self.store.read(f"{self.checkpoints}/{path}")
                for path, stat in self.files.items()
                if STEP_FOLDER.fullmatch(path.removesuffix(f"/{MANIFEST}")) and "/" in path
            }
            # If a checkpoint has been pruned since the listing, the listing may lack its successor.
            if None not in self._manifests.values():
                return self._sorted_out()
        raise Unreachable(f"{self.url}: it lists checkpoints that it does not have")

    def marker(self) -> dict[str, Any]:
        return _parse_marker(self.store.read(f"{self.root}/{MARKER}"))

    def upload(self, file: Path, path: str) -> None:
        self.store.upload(file, f"{self.checkpoints}/{path}")
        self.files[path] = Stat(file.stat().st_size, "")

    def delete(self, path: str) -> None:
        self.store.delete(f"{self.checkpoints}/{path}")
        self.files.pop(path, None)

    def download(self, saved: Saved, to: Path) -> None:
        """`to` is laid out like a run's `checkpoints`. Raises `Damaged` unless every file is right."""
        folder = to / step_name(saved.step)

        def fetch(path: str) -> None:
            is_shared = path.startswith(f"{FROZEN}/")
            file = to / path if is_shared else folder / Path(path).name
            if is_shared and file.exists():
                return
            file.parent.mkdir(parents=True, exist_ok=True)
            with replacing(file) as partial:
                if problem := self._download_file(f"{self.checkpoints}/{path}", partial, saved.files[path]):
                    raise self._damaged(saved.folder, f"{file.name} {problem}")
                sync(partial)

        shutil.rmtree(folder, ignore_errors=True)
        try:
            for_each(fetch, saved.files)
        except Damaged:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        write_manifest(folder, saved.manifest)

    def download_records(self, to: Path) -> None:
        for name in RECORDS:
            if (content := self.store.read(f"{self.root}/{name}")) is not None:
                (to / name).write_bytes(content)

    def try_writing(self, with_bytes: bool) -> Speed:
        """Write a file and delete it. `with_bytes` writes ever larger files, until their size takes time."""
        path = TEMPORARY + secrets.token_hex(8)

        def seconds_for(content: bytes) -> float:
            began = monotonic()
            self.store.write(f"{self.checkpoints}/{path}", content)
            self.tell()
            return monotonic() - began

        speed = Speed(seconds_for(b"\n"))
        for size in _TRIAL_BYTES if with_bytes else ():
            more_seconds = max(0.0, seconds_for(os.urandom(size)) - speed.seconds_per_request)
            speed = speed._replace(seconds_per_byte=more_seconds / size)
            if more_seconds > _TRIAL_SECONDS:
                break
        self.delete(path)
        return speed

    def _download_file(self, full_path: str, to: Path, wanted_checksum: str) -> str | None:
        """Returns what is wrong with the file, if anything."""

        def attempt() -> str | None:
            try:
                self.store.download(full_path, to)
            except FileNotFoundError:
                return "is missing"
            return None if checksum(to, self.tell) == wanted_checksum else "does not match its checksum"

        return self.store.retry(attempt, full_path)

    def _sorted_out(self) -> Contents:
        marker = self.store.read(f"{self.root}/{MARKER}")
        contents = Contents(self.url, _parse_marker(marker))
        for (path, _), content in self._manifests.items():
            folder = path.partition("/")[0]
            try:
                contents.whole.append(self._checked(folder, content or b""))
            except Damaged as error:
                contents.damaged[folder] = str(error)
        contents.whole.sort(key=lambda saved: (saved.step, saved.folder.startswith(SPARE)))
        if marker is None:
            ours = [path for path in self.files if re.match(rf"{STEP_FOLDER.pattern}/|{FROZEN}/", path)]
            contents.in_the_way = next(iter(self._records() + [f"checkpoints/{path}" for path in ours]), None)
        elif not self._manifests:
            contents.lost = mirror_has_saved(contents.marker, self._records)
        return contents

    def _records(self) -> list[str]:
        return [name for name in RECORDS if self.store.exists(f"{self.root}/{name}")]

    def _checked(self, folder: str, manifest: bytes) -> Saved:
        saved = Saved(folder, parse_manifest(manifest, f"{self.url}/checkpoints/{folder}"))
        for path in saved.files:
            # A name with a slash would be downloaded to somewhere else.
            if path not in self.files or path.count("/") != 1:
                raise self._damaged(folder, f"{path} is missing")
        return saved

    def _damaged(self, folder: str, problem: str) -> Damaged:
        return Damaged(f"the checkpoint {self.url}/checkpoints/{folder} is damaged: {problem}")


def for_each(work: Callable[[_Item], None], items: Iterable[_Item]) -> None:
    """Work on a few items at once, since a sharded checkpoint has many files."""
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        list(pool.map(work, items))


def _parse_marker(content: bytes | None) -> dict[str, Any]:
    with suppress(ValueError):  # a store without atomic writes may have cut the marker short
        if isinstance(marker := json.loads(content or b""), dict):
            return marker
    return {}
