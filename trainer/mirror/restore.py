"""Before a run chooses its checkpoint: brings its folder up to its mirror, if that has newer work."""

import logging
import re
import shutil
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from loader_workers import StokerError
from trainer.mirror import rules, urls
from trainer.mirror.contents import RECORDS, Contents, Saved, local_checkpoints
from trainer.mirror.download import RemoteRun, warn_of_damage
from trainer.mirror.errors import Unreachable
from trainer.mirror.history import History
from trainer.mirror.store import Speed
from trainer.storage.checkpoint import Checkpoint
from trainer.storage.checkpoint_folder import CheckpointFolder
from trainer.storage.lineage import Lineage
from trainer.storage.run_folder import RunFolder, writing

log = logging.getLogger("stoker")


class Restore:
    """What goes into a folder with no checkpoint is taken out again, unless the run is accepted."""

    def __init__(self, remote: RemoteRun, folder: RunFolder, checkpoints: CheckpointFolder) -> None:
        self.steps: set[int] = set()
        """Those that it has put in the folder."""
        self.tentative = False
        self._remote, self._folder, self._checkpoints = remote, folder, checkpoints
        self._downloads = checkpoints.path / ".partial-restore"
        self._contents: Contents | None = None
        self._needed = True  # the folder has no checkpoint to go on from
        self._history = History(checkpoints.path)

    def in_folder(self, resume: str) -> str:
        """To name a checkpoint in the run's own mirror is to go back to it, and not to begin another run."""
        root, name = urls.split(urls.checked(resume))
        if root != self._remote.url:
            return resume
        return str(self._checkpoints.path / name if name else self._folder.path)

    def run(self, resume: str | None) -> None:
        history, newest, damage = self._history, None, None
        try:
            newest = self._checkpoints.newest()
        except StokerError as error:
            damage = error
        self._needed = not newest
        if not (contents := self._read()):
            return
        local = local_checkpoints(self._checkpoints.path)
        local = [one for one in local if not newest or one.step <= newest.step]
        if local:
            rules.check_belongs_to(local[-1].run, contents, history.seen)
        live = contents.live(history.abandoned)
        if not newest:
            if contents.whole or contents.damaged:
                if damage:
                    log.warning(f"warning: every checkpoint in {self._folder.path} is damaged")
                self._catch_up(contents, [])
            elif not damage:
                rules.check_not_lost(contents)
                log.info(f"the mirror {contents.url} holds no checkpoint yet")
        elif live and rules.is_ahead(live[-1], local, history.seen):
            rules.check_not_forked(contents.url, live[-1], local, history.seen)
            self._catch_up(contents, local)
        if resume and (step := self._step_named_by(resume)) is not None:
            self._install(self._with_best(self._download_if_lacking(step)), replacing=[])
        if not self.tentative:
            shutil.rmtree(self._downloads, ignore_errors=True)

    def check_belongs_to(self, run: str) -> None:
        if self._contents:
            rules.check_belongs_to(run, self._contents, self._history.seen)

    def try_writing(self, with_bytes: bool) -> Speed:
        """A folder with checkpoints of its own goes on if this fails, as it does if reading fails."""
        try:
            return self._remote.try_writing(self._needed, with_bytes) if self._contents else Speed()
        except Unreachable as error:
            if self._needed:
                raise StokerError(
                    f"cannot write to the mirror {error}. No checkpoint would reach it; "
                    "to do without it, leave out --mirror"
                ) from None
            return Speed()  # the uploader tries again, and reports what fails

    def read_config(self) -> dict[str, Any]:
        """That of the latest start, which for a tentative restore is not in the folder yet."""
        return (RunFolder(self._downloads) if self.tentative else self._folder).read_config()

    def accept(self) -> None:
        with writing(self._checkpoints.path):
            if self.tentative:
                self._install_records()
                self._checkpoints.keep_restored()
                self.tentative = False
                shutil.rmtree(self._downloads)
            if self._contents:
                self._history.add(self._contents.live(self._history.abandoned))

    def undo(self) -> None:
        if self._folder.locked:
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
        try:
            self._contents = self._remote.contents(self._needed, self._folder.path)
        except Unreachable as error:
            if self._needed:
                raise StokerError(
                    f"cannot read the mirror {error}. {self._folder.path} has no checkpoint to go on from, "
                    "and starting afresh could lose the mirror's run; to do without it, leave out --mirror"
                ) from None
            log.warning(f"warning: cannot read the mirror {error}; going on from {self._folder.path}")
            return None
        rules.check_is_mirror(self._contents)
        return self._contents

    def _catch_up(self, contents: Contents, local: list[Saved]) -> None:
        def ahead(now: Contents) -> list[Saved]:
            live = now.live(self._history.abandoned)[::-1]
            return [one for one in live if not local or rules.is_ahead(one, local, self._history.seen)]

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
        stale = self._not_ancestors_of(newest, contents, local)
        wanted = {newest.best_step, Lineage.of(newest).gone_back_to} - {None, newest.step}
        others = [self._download_if_lacking(step or 0, stale) for step in wanted]
        self._remote.download_records(self._downloads)
        self.tentative = not local
        self._install([*filter(None, others), newest], stale)

    def _not_ancestors_of(self, newest: Checkpoint, contents: Contents, local: list[Saved]) -> list[int]:
        """The steps in the folder that the mirror's run may not descend from."""
        mirrored = {one.step: one.id for one in contents.live(self._history.abandoned)}
        resumed = newest.manifest.get("lineage", {}).get("resume")
        ancestors = {
            one.step
            for one in local
            if one.step < newest.step
            and (
                mirrored[one.step] == one.id if one.step in mirrored else one.lineage.get("resume") == resumed
            )
        }
        return [step for step in self._checkpoints.steps() if step not in ancestors]

    def _download_if_lacking(self, step: int, stale: list[int] | None = None) -> Checkpoint | None:
        assert self._contents
        if step in self._checkpoints.steps() and step not in (stale or ()):
            return None
        if step not in (one.step for one in self._contents.live(self._history.abandoned)):
            return None
        return self._remote.download_step(self._contents, step, self._downloads)

    def _with_best(self, checkpoint: Checkpoint | None) -> list[Checkpoint]:
        if not checkpoint or (step := checkpoint.best_step) in (None, checkpoint.step):
            return [checkpoint] if checkpoint else []
        return [*filter(None, [self._download_if_lacking(step or 0)]), checkpoint]

    def _step_named_by(self, resume: str) -> int | None:
        """If `--resume` names a step of this folder, which may by now be only in the mirror."""
        path = Path(resume).expanduser()
        match = re.fullmatch(r"step-(\d+)", path.name)
        return int(match[1]) if match and path.parent.resolve() == self._checkpoints.path.resolve() else None

    def _install(self, downloaded: list[Checkpoint], replacing: list[int]) -> None:
        if not downloaded:
            return
        with writing(self._checkpoints.path):
            if replacing:
                aside = self._checkpoints.set_aside([self._checkpoints.path_of(step) for step in replacing])
                with suppress(FileNotFoundError):
                    shutil.copyfile(self._folder.path / "metrics.jsonl", aside / "metrics.jsonl")
            if not self.tentative:
                self._install_records()
            self._checkpoints.add_restored(downloaded, self.tentative)
        self.steps |= {one.step for one in downloaded}

    def _install_records(self) -> None:
        for name in RECORDS:
            if (file := self._downloads / name).exists():
                content, ours = file.read_bytes(), self._folder.path / name
                if name == "train.log" and ours.exists():
                    content = _merged_log(content, ours.read_bytes())
                self._folder.replace(name, content)
                file.unlink()


def _merged_log(mirrored: bytes, ours: bytes) -> bytes:
    """The mirror's lines, and then the folder's from where the two part."""
    lines = ours.splitlines(keepends=True)
    pairs = zip(mirrored.splitlines(keepends=True), lines, strict=False)
    shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    return mirrored + b"".join(lines[shared:])
