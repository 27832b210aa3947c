"""Before a run chooses its checkpoint: brings its folder up to its mirror, if that has newer work."""

import logging
import re
import shutil
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

from loader_workers import StokerError
from trainer.mirror import urls
from trainer.mirror.contents import Contents
from trainer.mirror.download import RemoteRun, warn_of_damage
from trainer.mirror.errors import Refused, Unreachable
from trainer.mirror.folder import MirrorFolder, Speed
from trainer.storage.catalogue import Saved, read_catalogue
from trainer.storage.checkpoint import Checkpoint
from trainer.storage.checkpoint_folder import CheckpointFolder
from trainer.storage.going_back import History, ancestors
from trainer.storage.records import LOG, METRICS, RECORDS
from trainer.storage.run_folder import RunFolder, writing

log = logging.getLogger("stoker")


class Restore:
    """A restore into a folder with no checkpoint is tentative: it is undone unless the run is accepted."""

    def __init__(self, remote: RemoteRun, folder: RunFolder, checkpoints: CheckpointFolder) -> None:
        self.steps: set[int] = set()
        """The steps that have been restored."""
        self.tentative = False
        self._remote, self._folder, self._checkpoints = remote, folder, checkpoints
        self._downloads = checkpoints.path / ".partial-restore"
        self._contents: Contents | None = None
        self._needed = True  # the folder has no checkpoint to go on from
        self._history = History(checkpoints.path)

    def in_folder(self, resume: str) -> str:
        """Turn a URL in the run's own mirror into a local path, so that the run goes back in place."""
        root, name = urls.split(urls.checked(resume))
        if root != self._remote.url:
            return resume
        return str(self._checkpoints.path / name if name else self._folder.path)

    def run(self, resume: str | None) -> None:
        newest, all_damaged = None, False
        try:
            newest = self._checkpoints.newest()
        except StokerError:
            all_damaged = True
        self._needed = not newest
        if not (contents := self._read()):
            return
        local = [
            one for one in read_catalogue(self._checkpoints.path) if not newest or one.step <= newest.step
        ]
        if local:
            self.check_belongs_to(local[-1].run)
        if newest:
            self._take_newer_work(contents, local)
        elif contents.whole or contents.damaged:
            if all_damaged:
                log.warning(f"warning: every checkpoint in {self._folder.path} is damaged")
            self._catch_up(contents, [])
        elif contents.lost and not all_damaged:
            raise Refused(
                f"the mirror {contents.url} has had checkpoints, but their manifests are gone; put those "
                "back, or to start over give another --mirror"
            )
        elif not all_damaged:
            log.info(f"the mirror {contents.url} holds no checkpoint yet")
        if resume and (named := self._download_if_lacking(contents, self._step_named_by(resume))):
            self._install(self._with_others(contents, named, {named.best_step}), replacing=[])
        if not self.tentative:
            shutil.rmtree(self._downloads, ignore_errors=True)

    def check_belongs_to(self, run: str) -> None:
        if self._contents:
            self._contents.check_belongs_to(run, self._history.seen)

    def try_writing(self, with_bytes: bool) -> Speed:
        """A folder with checkpoints of its own goes on if this fails, as it does if reading fails."""
        if not self._contents:
            return Speed()
        try:
            return self._remote.call(partial(MirrorFolder.try_writing, with_bytes=with_bytes), self._needed)
        except Unreachable as error:
            if self._needed:
                raise StokerError(
                    f"cannot write to the mirror {error}. No checkpoint would reach it; "
                    "to do without it, leave out --mirror"
                ) from None
            return Speed()  # the uploader tries again, and reports what fails

    def read_config(self) -> dict[str, Any]:
        """The options of the run's latest start. After a tentative restore they are not in the folder yet."""
        return (RunFolder(self._downloads) if self.tentative else self._folder).read_config()

    def accept(self) -> None:
        with writing(self._checkpoints.path):
            if self.tentative:
                self._install_records()
                self._checkpoints.keep_restored()
                self.tentative = False
                shutil.rmtree(self._downloads)
            if self._contents:
                self._history.add(self._live(self._contents))

    def undo(self) -> None:
        if self._folder.ownership.locked:
            shutil.rmtree(self._downloads, ignore_errors=True)
        if self.tentative:
            self.tentative = False
            with suppress(OSError):  # the next start does the same
                self._checkpoints.recover()
            log.warning(
                f"nothing is kept of what came from the mirror {self._remote.url}; "
                "if this is meant to be a new run, give another --mirror"
            )

    def _read(self) -> Contents | None:
        listing = partial(MirrorFolder.contents, out=self._folder.path.absolute())
        try:
            self._contents = self._remote.call(listing, self._needed)
        except Unreachable as error:
            if self._needed:
                raise StokerError(
                    f"cannot read the mirror {error}. {self._folder.path} has no checkpoint to go on from, "
                    "and starting afresh could lose the mirror's run; to do without it, leave out --mirror"
                ) from None
            log.warning(f"warning: cannot read the mirror {error}; going on from {self._folder.path}")
            return None
        self._contents.check_is_mirror()
        return self._contents

    def _take_newer_work(self, contents: Contents, local: list[Saved]) -> None:
        if not (live := self._live(contents)) or not self._history.is_ahead(live[-1], local):
            return
        if self._history.has_forked(live[-1], local):
            raise Refused(
                f"the mirror {contents.url} has work up to step {live[-1].step} that this folder has never "
                f"had, and this folder has since gone back and reached step {local[-1].step}; to go on from "
                "the mirror give an empty --out, or to go on from the folder give another --mirror"
            )
        self._catch_up(contents, local)

    def _catch_up(self, contents: Contents, local: list[Saved]) -> None:
        def ahead(now: Contents) -> list[Saved]:
            return [one for one in self._live(now)[::-1] if not local or self._history.is_ahead(one, local)]

        self._folder.lock()
        log.info(f"restoring from the mirror {contents.url}")
        newest = self._remote.download(contents, ahead, self._downloads)
        warn_of_damage(contents, newest.step if newest else -1)
        if not newest:
            if local:
                return
            abandoned = contents.whole and not ahead(contents)
            raise StokerError(
                f"the mirror {contents.url} has "
                + ("only checkpoints that its run has gone back from" if abandoned else "no whole checkpoint")
                + "; to start over, give another --mirror"
            )
        saved = Saved(newest.path.name, newest.manifest)
        kept = ancestors(saved, self._live(contents), local)
        stale = [step for step in self._checkpoints.steps() if step not in kept]
        downloaded = self._with_others(contents, newest, {newest.best_step, saved.went_back_to}, stale)
        self._remote.call(partial(MirrorFolder.download_records, to=self._downloads.absolute()))
        self.tentative = not local
        self._install(downloaded, stale)

    def _live(self, contents: Contents) -> list[Saved]:
        return contents.live(self._history.abandoned)

    def _with_others(
        self, contents: Contents, checkpoint: Checkpoint, steps: set[int | None], stale: Collection[int] = ()
    ) -> list[Checkpoint]:
        """Download any of `steps` that the folder lacks. `checkpoint` comes last in the result."""
        others = [self._download_if_lacking(contents, step, stale) for step in steps - {checkpoint.step}]
        return [*filter(None, others), checkpoint]

    def _download_if_lacking(
        self, contents: Contents, step: int | None, stale: Collection[int] = ()
    ) -> Checkpoint | None:
        is_here = step in self._checkpoints.steps() and step not in stale
        if is_here or all(saved.step != step for saved in self._live(contents)):
            return None
        return self._remote.download_step(contents, step, self._downloads)

    def _step_named_by(self, resume: str) -> int | None:
        """The step of this folder that `--resume` names, if any. By now only the mirror may have it."""
        path = Path(resume).expanduser()
        match = re.fullmatch(r"step-(\d+)", path.name)
        return int(match[1]) if match and path.parent.resolve() == self._checkpoints.path.resolve() else None

    def _install(self, downloaded: list[Checkpoint], replacing: list[int]) -> None:
        with writing(self._checkpoints.path):
            if replacing:
                aside = self._checkpoints.set_aside([self._checkpoints.path_of(step) for step in replacing])
                with suppress(FileNotFoundError):
                    shutil.copyfile(self._folder.path / METRICS, aside / METRICS)
            if not self.tentative:
                self._install_records()
            self._checkpoints.add_restored(downloaded, self.tentative)
        self.steps |= {one.step for one in downloaded}

    def _install_records(self) -> None:
        for name in RECORDS:
            if (file := self._downloads / name).exists():
                content, ours = file.read_bytes(), self._folder.path / name
                if name == LOG and ours.exists():
                    content = _merged_log(content, ours.read_bytes())
                # A survivor on another machine uploads a checkpoint, but has no records to go with it.
                if self.tentative or not (ours.exists() and ours.read_bytes().startswith(content)):
                    self._folder.replace(name, content)
                file.unlink()


def _merged_log(mirrored: bytes, ours: bytes) -> bytes:
    """The mirror's lines, and then the folder's lines from where the two logs differ."""
    lines = ours.splitlines(keepends=True)
    pairs = zip(mirrored.splitlines(keepends=True), lines, strict=False)
    shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    return mirrored + b"".join(lines[shared:])
