"""Brings a mirror up to date with a run's folder. It may be killed between any two requests.

A checkpoint's manifest is written after its other files, and deleted before them.
"""

import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from time import monotonic

from trainer.mirror import rules
from trainer.mirror.contents import MARKER, RECORDS, SPARE, STEP_FOLDER, Lister, Saved, local_checkpoints
from trainer.mirror.errors import Refused
from trainer.mirror.history import History
from trainer.mirror.store import TEMPORARY, Stat, Store, for_each
from trainer.mirror.transfer import Gone, drop_held, held, is_newest
from trainer.storage.manifest import (
    CHECKPOINT_FILE,
    FROZEN,
    FROZEN_FILE,
    MANIFEST,
    Damaged,
    manifest_bytes,
    step_name,
)

_SHARED = re.compile(f"{FROZEN}/{FROZEN_FILE.pattern}")


class MirrorUpdater:
    def __init__(
        self, store: Store, tell: Callable[..., None], out: Path, run: str, start: str, in_place: bool
    ) -> None:
        """`start` is a random name for this start of the run. `tell` sends news to the rank."""
        self._store, self._lister, self._tell = store, Lister(store), tell
        self._out, self._checkpoints = out, out / "checkpoints"
        self._run, self._start, self._in_place = run, start, in_place
        self._history = History(self._checkpoints)
        self._damaged: set[str] = set()
        self._records: dict[str, tuple[int, int]] = {}
        # The files of unfinished checkpoints that have arrived: each one's checkpoint's id, by its path.
        self._sent: dict[str, str] = {}

    def update(self, has_claimed: bool) -> bool:
        """Copy the newest checkpoint, the best, and others until the run saves. False if more may be due."""
        local = local_checkpoints(self._checkpoints)
        # Until a new run has saved, its folder holds at most another run's best checkpoint.
        if not local or not (self._in_place or local[-1].run == self._run):
            return True
        drop_held(self._checkpoints)
        self._claim(local, has_claimed)
        try:
            best = next((one for one in local[:-1] if one.step == local[-1].best_step), None)
            # Another run's best, which `--resume` copied, would alone make this look like that run's mirror.
            self._copy_newest(local[-1], best if best and best.run == local[-1].run else None)
            if best and self._copy_older(best):
                self._list()
            self._prune()
            return self._copy_the_rest(local[-1])
        except Gone:
            return False

    def _claim(self, local: list[Saved], has_claimed: bool) -> None:
        """Make this start the mirror's only writer."""
        self._list()
        marker, url = self._contents.marker, self._store.url
        if not marker or marker.get("start") != self._start:
            if has_claimed and marker and (marker.get("run") == self._run or not self._contents.whole):
                raise self._taken_over()
            live, seen = self._live, self._history.seen
            if live and rules.is_ahead(live[-1], local, seen):
                raise Refused(
                    f"the mirror {url} has newer work than this folder, at step {live[-1].step}; "
                    "to go on from there, start the run again"
                )
            self._history.add(live)
            self._write_marker()
            self._list()  # another run may have finished a checkpoint just before that
            self._sent = {}
            self._store.abort_uploads("checkpoints")
        self._tell(claimed=True)
        for one in self._contents.whole:
            if one.manifest["milestone"] and one not in self._live:
                self._set_aside(one)
        self._drop_abandoned()

    def _list(self) -> None:
        self._contents = self._lister.contents()
        rules.check_is_mirror(self._contents)
        rules.check_belongs_to(self._run, self._contents, self._history.seen)
        self._live = self._contents.live(self._history.abandoned)

    def _write_marker(self) -> None:
        abandoned = [one.id for one in self._contents.whole if one not in self._live]
        has_saved = bool(self._contents.whole or self._contents.damaged or self._contents.lost)
        marker = {"run": self._run, "start": self._start, "abandoned": abandoned, "has_saved": has_saved}
        self._store.write(MARKER, json.dumps(marker).encode() + b"\n")
        self._contents.marker = marker

    def _check_claim(self) -> None:
        if (self._lister.marker() or {}).get("start") != self._start:
            raise self._taken_over()

    def _taken_over(self) -> Refused:
        return Refused(
            f"another process has begun to write to the mirror {self._store.url}; "
            "stop one of the two, and start the other again"
        )

    def _set_aside(self, saved: Saved) -> None:
        """A milestone that the run has gone back from. A restored folder has no copy of it."""
        aside = f"set-aside-{step_name(saved.step)}-{saved.id[:8]}"

        def copy(path: str) -> None:
            self._store.copy(
                f"checkpoints/{path}", f"checkpoints/{aside}/{path.removeprefix(f'{saved.folder}/')}"
            )

        if f"{aside}/{MANIFEST}" not in self._lister.files:
            for_each(copy, saved.files)
            copy(f"{saved.folder}/{MANIFEST}")

    def _drop_abandoned(self) -> None:
        """Until another checkpoint is whole they stay, and only the marker keeps readers from them."""
        if self._live and (abandoned := [one for one in self._contents.whole if one not in self._live]):
            for one in reversed(abandoned):
                self._delete(one.folder)
            self._list()
        marker = self._contents.marker or {}
        if self._live and (marker.get("abandoned") or not marker.get("has_saved")):
            self._check_claim()
            self._write_marker()

    def _has(self, saved: Saved) -> bool:
        is_listed = any(one.folder == saved.folder and one.id == saved.id for one in self._live)
        return is_listed and all(map(self._has_file, saved.files))

    def _copy_newest(self, newest: Saved, best: Saved | None) -> None:
        if self._has(newest):
            self._tell(step=newest.step)
            self._copy_records()
        else:
            began = monotonic()
            self._copy(newest, best)
            self._list()
            if not self._live and any(one.id == newest.id for one in self._contents.whole):
                self._live = [one for one in self._contents.whole if one.id == newest.id]
                self._write_marker()  # it had been abandoned, and the run has saved the very same bytes again
            self._tell(step=newest.step, seconds=monotonic() - began)
            self._drop_abandoned()

    def _copy_older(self, saved: Saved) -> bool:
        """Returns whether it has changed the mirror."""
        if self._has(saved) or saved.id in self._damaged:
            return False
        try:
            self._copy(saved)
        except Damaged as error:
            self._damaged.add(saved.id)
            self._tell(warning=f"{error}; it is not mirrored")
        return True

    def _copy_the_rest(self, newest: Saved) -> bool:
        """A listing takes longer with each milestone, so there is none between these.

        When the run saves, its newest checkpoint is due. One that is kept for good still gets a turn first,
        or a slow store would never get any.
        """
        local = local_checkpoints(self._checkpoints)
        missing = [one for one in local if not self._has(one) and one.id not in self._damaged]
        lasting = {one.id for one in missing if one.manifest["milestone"] or one.step == newest.went_back_to}
        for turn, saved in enumerate(sorted(missing, key=lambda one: (one.id not in lasting, -one.step))):
            if (turn or not lasting) and not is_newest(newest, self._checkpoints):
                break
            self._copy_older(saved)
        return not missing

    def _copy(self, saved: Saved, best: Saved | None = None) -> None:
        """Its `best` goes before it: a run that is restored to a later step could never make that again."""
        paths = [path for path in saved.files if not self._has_shared(path)]
        with held(self._store, saved, self._checkpoints, paths) as files:
            if best:
                with suppress(Gone):
                    self._copy_older(best)
            self._history.add([saved])
            self._check_claim()
            for path in (path for path in paths if _SHARED.fullmatch(path) and not self._has_shared(path)):
                if path in self._lister.files:
                    self._delete_file(path)
                self._upload(files[path], path)
            own = {Path(path).name: file for path, file in files.items() if not _SHARED.fullmatch(path)}
            whole = {one.folder: one.id for one in self._contents.whole}
            if saved.folder in whole and whole.get(SPARE + saved.folder) != saved.id:
                self._write(SPARE + saved.folder, saved, own)  # so that the step is whole at every moment
            self._write(saved.folder, saved, own)

    def _has_shared(self, path: str) -> bool:
        """Its name is its checksum."""
        return bool(_SHARED.fullmatch(path)) and self._has_file(path)

    def _has_file(self, path: str) -> bool:
        """A store without atomic writes may have only a file's beginning."""
        try:
            return self._lister.files[path].size == (self._checkpoints / path).stat().st_size
        except (KeyError, FileNotFoundError):
            return path in self._lister.files

    def _write(self, folder: str, saved: Saved, files: dict[str, Path]) -> None:
        """The files that an earlier try has sent are not sent again."""

        def upload(name: str) -> None:
            self._upload(files[name], f"{folder}/{name}")
            self._sent[f"{folder}/{name}"] = saved.id

        paths = {name: f"{folder}/{name}" for name in files if name != MANIFEST}
        sent = [
            name
            for name, path in paths.items()
            if path in self._lister.files and self._sent.get(path) == saved.id
        ]
        self._delete(folder, sparing=sent)
        for_each(upload, paths.keys() - sent)
        self._copy_records()  # first, so that a restored run has the metrics up to its step
        self._check_claim()
        self._upload(files[MANIFEST], f"{folder}/{MANIFEST}")
        self._sent = {path: one for path, one in self._sent.items() if one != saved.id}
        if not self._contents.whole:
            self._withdraw_if_contested(folder, saved)

    def _withdraw_if_contested(self, folder: str, saved: Saved) -> None:
        """A new run that claimed the mirror just before its first manifest may have replaced these files."""
        if (self._lister.marker() or {}).get("run") != self._run:
            if self._store.read(f"checkpoints/{folder}/{MANIFEST}") == manifest_bytes(saved.manifest):
                self._delete_file(f"{folder}/{MANIFEST}")
            raise self._taken_over()

    def _upload(self, file: Path, path: str) -> None:
        self._store.upload(file, f"checkpoints/{path}")
        self._lister.files[path] = Stat(file.stat().st_size, "")

    def _copy_records(self) -> None:
        versions = {}
        for name in RECORDS:
            with suppress(FileNotFoundError):
                stat = (self._out / name).stat()
                versions[name] = stat.st_size, stat.st_mtime_ns
        if changed := [name for name, version in versions.items() if self._records.get(name) != version]:
            self._check_claim()
            for_each(lambda name: self._store.write(name, (self._out / name).read_bytes()), changed)
            self._records = versions

    def _prune(self) -> None:
        if not self._live:
            return
        pruned = rules.to_prune(self._live, local_checkpoints(self._checkpoints))
        in_own_folder = {SPARE + one.folder for one in self._live}
        kept = [one for one in self._live if one not in pruned and one.folder not in in_own_folder]
        # As in the run's folder, a damaged one stays, since someone may be able to repair it.
        folders = {path.partition("/")[0] for path in self._lister.files} - self._contents.damaged.keys()
        for folder in sorted(filter(STEP_FOLDER.fullmatch, folders - {one.folder for one in kept})):
            self._delete(folder)
        needed = {path for one in kept + local_checkpoints(self._checkpoints) for path in one.files}
        unused = [
            path
            for path in self._lister.files
            if path.startswith(TEMPORARY)
            or (_SHARED.fullmatch(path) and path not in needed and not self._contents.damaged)
        ]
        if unused:
            self._check_claim()
            for_each(self._delete_file, unused)
        self._live = self._contents.whole = kept

    def _delete(self, folder: str, sparing: Collection[str] = ()) -> None:
        """Only the files that a checkpoint can have, since the user may keep others there."""
        inside = [path.partition("/")[2] for path in self._lister.files if path.startswith(f"{folder}/")]
        if names := [name for name in inside if CHECKPOINT_FILE.fullmatch(name) and name not in sparing]:
            self._check_claim()
            if MANIFEST in names:
                self._delete_file(f"{folder}/{MANIFEST}")
            for_each(self._delete_file, [f"{folder}/{name}" for name in names if name != MANIFEST])
            self._store.delete_if_empty(f"checkpoints/{folder}")

    def _delete_file(self, path: str) -> None:
        self._store.delete(f"checkpoints/{path}")
        del self._lister.files[path]
        self._sent.pop(path, None)
