"""Brings a mirror up to date with a run's folder. It may be killed between any two requests.

A checkpoint's manifest is written after its other files, and deleted before them.
"""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from trainer.mirror.contents import MARKER
from trainer.mirror.errors import Refused
from trainer.mirror.folder import SPARE, STEP_FOLDER, TEMPORARY, MirrorFolder, for_each
from trainer.mirror.holding import Gone, drop_held, held
from trainer.storage import retention
from trainer.storage.catalogue import Saved, read_catalogue, step_folders
from trainer.storage.going_back import History
from trainer.storage.manifest import (
    CHECKPOINT_FILE,
    FROZEN,
    FROZEN_FILE,
    MANIFEST,
    Damaged,
    manifest_bytes,
    step_name,
)
from trainer.storage.records import RECORDS

_SHARED = re.compile(f"{FROZEN}/{FROZEN_FILE.pattern}")
_UPLOADED = re.compile(f"{CHECKPOINT_FILE.pattern}|{FROZEN_FILE.pattern}")


class RunStart(NamedTuple):
    """The start of a run that writes to the mirror."""

    out: Path
    run: str
    name: str
    """Random, so that the marker can name the only start that may write."""
    in_place: bool
    """The run has resumed from a checkpoint in its own folder."""


def update(mirror: MirrorFolder, start: RunStart, has_claimed: bool) -> bool:
    """For `StoreProcess.call`. The child keeps its updater, which remembers what has been sent."""
    return _updater(mirror, start).update(has_claimed)


class MirrorUpdater:
    def __init__(self, mirror: MirrorFolder, start: RunStart) -> None:
        self._mirror, self._start, self._checkpoints = mirror, start, start.out / "checkpoints"
        self._history = History(self._checkpoints)
        self._damaged: set[str] = set()  # the ids of local checkpoints
        self._records: dict[str, tuple[int, int]] = {}  # the size and time of each record as it was sent
        self._sent: dict[str, str] = {}  # for each file of an unfinished upload, its checkpoint's id
        self._sizes: dict[str, int] = {}  # by checksum, of files that have had the same size on both sides

    def update(self, has_claimed: bool) -> bool:
        """Copy the newest checkpoint, the best, and others until the run saves. False if more may be due."""
        local = read_catalogue(self._checkpoints)
        # Until a new run has saved, its folder holds at most another run's best checkpoint.
        if not local or not (self._start.in_place or local[-1].run == self._start.run):
            return True
        drop_held(self._checkpoints)
        self._claim(local, has_claimed)
        try:
            newest = local[-1]
            best = next((saved for saved in local[:-1] if saved.step == newest.best_step), None)
            # If another run's best, which `--resume` copied, came first, the mirror would seem that run's.
            self._copy_newest(newest, best if best and best.run == newest.run else None)
            if best and self._copy_older(best):
                self._list()
            self._prune()
            return self._copy_the_rest(newest)
        except Gone:
            return False

    def _claim(self, local: list[Saved], has_claimed: bool) -> None:
        """Make this start the mirror's only writer."""
        self._list()
        marker, live = self._contents.marker, self._live
        if marker.get("start") != self._start.name:
            if has_claimed and marker and (marker.get("run") == self._start.run or not self._contents.whole):
                raise self._taken_over()
            if live and self._history.is_ahead(live[-1], local):
                raise Refused(
                    f"the mirror {self._mirror.url} has newer work than this folder, at step "
                    f"{live[-1].step}; to go on from there, start the run again"
                )
            self._history.add(live)
            self._write_marker()
            self._list()  # another run may have finished a checkpoint just before the marker was written
            self._sent = {}
            self._mirror.store.abort_uploads(self._mirror.checkpoints, _UPLOADED.fullmatch)
        self._mirror.tell(claimed=True)
        for saved in self._abandoned():
            if saved.is_milestone:
                self._set_aside(saved)
        self._drop_abandoned()

    def _list(self) -> None:
        self._contents = self._mirror.contents()
        self._contents.check_is_mirror()
        self._contents.check_belongs_to(self._start.run, self._history.seen)
        self._live = self._contents.live(self._history.abandoned)

    def _abandoned(self) -> list[Saved]:
        return [saved for saved in self._contents.whole if saved not in self._live]

    def _write_marker(self) -> None:
        marker = {
            "run": self._start.run,
            "start": self._start.name,
            "abandoned": [saved.id for saved in self._abandoned()],
            "has_saved": bool(self._contents.whole or self._contents.damaged or self._contents.lost),
        }
        self._write_beside_checkpoints(MARKER, json.dumps(marker).encode() + b"\n")
        self._contents.marker = marker

    def _write_beside_checkpoints(self, name: str, content: bytes) -> None:
        self._mirror.store.write(f"{self._mirror.root}/{name}", content)

    def _check_claim(self) -> None:
        if self._mirror.marker().get("start") != self._start.name:
            raise self._taken_over()

    def _taken_over(self) -> Refused:
        return Refused(
            f"another process has begun to write to the mirror {self._mirror.url}; "
            "stop one of the two, and start the other again"
        )

    def _set_aside(self, milestone: Saved) -> None:
        """Keep a milestone that the run has gone back from, since a restored folder has no copy of it."""
        aside, root = f"set-aside-{step_name(milestone.step)}-{milestone.id[:8]}", self._mirror.checkpoints

        def copy(path: str) -> None:
            name = path.removeprefix(f"{milestone.folder}/")
            self._mirror.store.copy(f"{root}/{path}", f"{root}/{aside}/{name}")

        if f"{aside}/{MANIFEST}" not in self._mirror.files:
            for_each(copy, milestone.files)
            copy(f"{milestone.folder}/{MANIFEST}")

    def _drop_abandoned(self) -> None:
        """Abandoned checkpoints stay until another is whole. Meanwhile the marker keeps readers from them."""
        if self._live and (abandoned := self._abandoned()):
            for saved in reversed(abandoned):
                self._delete(saved.folder)
            self._list()
        marker = self._contents.marker
        if self._live and (marker.get("abandoned") or not marker.get("has_saved")):
            self._check_claim()
            self._write_marker()

    def _has(self, saved: Saved) -> bool:
        is_listed = any(one.folder == saved.folder and one.id == saved.id for one in self._live)
        return is_listed and all(self._has_file(path, checksum) for path, checksum in saved.files.items())

    def _has_file(self, path: str, checksum: str) -> bool:
        """Sizes are compared, since a store without atomic writes may have only a file's beginning."""
        if not (stat := self._mirror.files.get(path)):
            return False
        with suppress(FileNotFoundError):
            if stat.size != (self._sizes.get(checksum) or (self._checkpoints / path).stat().st_size):
                return False
            self._sizes[checksum] = stat.size
        return True

    def _copy_newest(self, newest: Saved, best: Saved | None) -> None:
        if self._has(newest):
            self._mirror.tell(step=newest.step)
            self._copy_records()
        else:
            began = monotonic()
            self._copy(newest, best)
            self._list()
            if not self._live and any(one.id == newest.id for one in self._contents.whole):
                self._live = [one for one in self._contents.whole if one.id == newest.id]
                self._write_marker()  # the run has saved an abandoned checkpoint again, byte for byte
            self._mirror.tell(step=newest.step, seconds=monotonic() - began)
            self._drop_abandoned()

    def _copy_older(self, saved: Saved) -> bool:
        """Returns whether it has changed the mirror."""
        if self._has(saved) or saved.id in self._damaged:
            return False
        try:
            self._copy(saved)
        except Damaged as error:
            self._damaged.add(saved.id)
            self._mirror.tell(warning=f"{error}; it is not mirrored")
        return True

    def _copy_the_rest(self, newest: Saved) -> bool:
        """Copy older checkpoints with no listing in between, since listings grow with each milestone.

        This stops when the run saves again. But one permanent checkpoint is copied even so, or a slow store
        would never get any.
        """
        local = read_catalogue(self._checkpoints)
        missing = [saved for saved in local if not self._has(saved) and saved.id not in self._damaged]
        permanent = {saved.id for saved in missing if retention.is_permanent(saved, newest)}
        for turn, saved in enumerate(sorted(missing, key=lambda one: (one.id not in permanent, -one.step))):
            if (turn or not permanent) and self._has_saved_since(newest):
                break
            self._copy_older(saved)
        return not missing

    def _has_saved_since(self, newest: Saved) -> bool:
        last_step = max(step_folders(self._checkpoints), default=None)
        return last_step != newest.step or not newest.is_in(self._checkpoints)

    def _copy(self, saved: Saved, best: Saved | None = None) -> None:
        """`best` is copied first, since a run that is restored to a later step could never make it again."""

        def is_needed(path: str) -> bool:
            return not (_SHARED.fullmatch(path) and self._has_file(path, saved.files[path]))

        with held(saved, self._checkpoints, list(filter(is_needed, saved.files)), self._mirror.tell) as files:
            if best:
                with suppress(Gone):
                    self._copy_older(best)
            self._history.add([saved])
            self._check_claim()
            for path in filter(is_needed, filter(_SHARED.fullmatch, files)):
                if path in self._mirror.files:
                    self._delete_file(path)
                self._mirror.upload(files[path], path)
            own = {Path(path).name: file for path, file in files.items() if not _SHARED.fullmatch(path)}
            whole = {one.folder: one.id for one in self._contents.whole}
            if saved.folder in whole and whole.get(SPARE + saved.folder) != saved.id:
                self._write(SPARE + saved.folder, saved, own)  # so that the step is whole at every moment
            self._write(saved.folder, saved, own)

    def _write(self, folder: str, saved: Saved, files: dict[str, Path]) -> None:
        """The files that an earlier try has sent are not sent again."""

        def upload(name: str) -> None:
            self._mirror.upload(files[name], f"{folder}/{name}")
            self._sent[f"{folder}/{name}"] = saved.id

        paths = {name: f"{folder}/{name}" for name in files if name != MANIFEST}
        sent = [
            name
            for name, path in paths.items()
            if path in self._mirror.files and self._sent.get(path) == saved.id
        ]
        self._delete(folder, sparing=sent)
        for_each(upload, paths.keys() - sent)
        self._copy_records()  # first, so that a restored run has the metrics up to its step
        self._check_claim()
        self._mirror.upload(files[MANIFEST], f"{folder}/{MANIFEST}")
        self._sent = {path: one for path, one in self._sent.items() if one != saved.id}
        if not self._contents.whole:
            self._withdraw_if_contested(folder, saved)

    def _withdraw_if_contested(self, folder: str, saved: Saved) -> None:
        """If another new run claimed the mirror just before this manifest, it may have replaced the files."""
        if self._mirror.marker().get("run") != self._start.run:
            stored = self._mirror.store.read(f"{self._mirror.checkpoints}/{folder}/{MANIFEST}")
            if stored == manifest_bytes(saved.manifest):
                self._delete_file(f"{folder}/{MANIFEST}")
            raise self._taken_over()

    def _copy_records(self) -> None:
        def copy(name: str) -> None:
            self._write_beside_checkpoints(name, (self._start.out / name).read_bytes())

        versions = {}
        for name in RECORDS:
            with suppress(FileNotFoundError):
                stat = (self._start.out / name).stat()
                versions[name] = stat.st_size, stat.st_mtime_ns
        if changed := [name for name, version in versions.items() if self._records.get(name) != version]:
            self._check_claim()
            for_each(copy, changed)
            self._records = versions

    def _prune(self) -> None:
        if not self._live:
            return
        pruned = retention.to_prune_in_mirror(self._live, read_catalogue(self._checkpoints))
        in_own_folder = {SPARE + one.folder for one in self._live}
        kept = [one for one in self._live if one not in pruned and one.folder not in in_own_folder]
        # As in the run's folder, a damaged checkpoint stays, since someone may be able to repair it.
        folders = {path.partition("/")[0] for path in self._mirror.files} - self._contents.damaged.keys()
        for folder in sorted(filter(STEP_FOLDER.fullmatch, folders - {one.folder for one in kept})):
            self._delete(folder)
        needed = {path for one in kept + read_catalogue(self._checkpoints) for path in one.files}
        unused = [
            path
            for path in self._mirror.files
            if path.startswith(TEMPORARY)
            or (_SHARED.fullmatch(path) and path not in needed and not self._contents.damaged)
        ]
        if unused:
            self._check_claim()
            for_each(self._delete_file, unused)
        self._live = self._contents.whole = kept

    def _delete(self, folder: str, sparing: Collection[str] = ()) -> None:
        """Delete only the files that a checkpoint can have, since the user may keep others there."""
        inside = [path.partition("/")[2] for path in self._mirror.files if path.startswith(f"{folder}/")]
        if names := [name for name in inside if CHECKPOINT_FILE.fullmatch(name) and name not in sparing]:
            self._check_claim()
            if MANIFEST in names:
                self._delete_file(f"{folder}/{MANIFEST}")
            for_each(self._delete_file, [f"{folder}/{name}" for name in names if name != MANIFEST])
            self._mirror.store.delete_if_empty(f"{self._mirror.checkpoints}/{folder}")

    def _delete_file(self, path: str) -> None:
        self._mirror.delete(path)
        self._sent.pop(path, None)


_updater = cache(MirrorUpdater)
