"""A run's `checkpoints` folder: finding where to resume, adding checkpoints, and pruning."""

import itertools
import logging
import os
import re
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from time import time
from typing import Any

from loader_workers import StokerError
from loader_workers.store.disk import sync
from trainer.storage import retention
from trainer.storage.catalogue import Saved, read_catalogue, step_folders
from trainer.storage.checkpoint import WEIGHTS, Checkpoint
from trainer.storage.files import allocate, checksums, write_files
from trainer.storage.going_back import History
from trainer.storage.manifest import (
    FROZEN,
    FROZEN_FILE,
    MANIFEST,
    STEP_NAME,
    Damaged,
    read_manifest,
    step_name,
)
from trainer.storage.run_folder import local, writing

log = logging.getLogger("stoker")

_LINKS = ("latest", "best")
_TENTATIVE = ".restoring"
"""While this file exists, the checkpoints came from a mirror for a run that may yet be refused."""
_OURS = re.compile(rf"{FROZEN_FILE.pattern}|\.partial-[0-9a-f]+")
"""The names that Stoker gives to files of frozen weights."""


def find_checkpoint(path: Path, best: bool = False) -> Checkpoint:
    """The checkpoint at `path`; or, in a run's folder, its newest or (if it has one) its `best`.

    `best` is for using the weights as they are, so no other checkpoint stands in for one that is damaged.
    """
    if (local(path) / MANIFEST).exists() or (path / WEIGHTS).exists():
        return Checkpoint.open(path.resolve())
    if path.name in _LINKS and path.parent.name == "checkpoints":  # the link was lost, or could not be made
        path, best = path.parent, path.name == "best"
    folder = CheckpointFolder(path if path.name == "checkpoints" else path / "checkpoints")
    if best and (folder.path / "best").is_dir():
        with suppress(Damaged):
            return Checkpoint.open((folder.path / "best").resolve())
    checkpoint = folder.newest(or_earlier=not best)
    if not checkpoint:
        raise StokerError(
            f"{path} holds no checkpoint" if path.exists() else f"{path}: No such file or directory"
        )
    try:
        return (best and _best_of(checkpoint)) or checkpoint
    except Damaged as error:
        raise no_substitute(str(error), checkpoint.path) from None


def no_substitute(problem: str, example: Path | str) -> StokerError:
    return StokerError(f"{problem}; to use other weights, name their checkpoint, such as {example}")


def _best_of(checkpoint: Checkpoint) -> Checkpoint | None:
    """The checkpoint with the best score among this one and its ancestors."""
    step, folder = checkpoint.best_step, checkpoint.path.parent
    if step is None or step == checkpoint.step:
        return None if step is None else checkpoint
    if folder.name.startswith("set-aside-") and not (folder / step_name(step)).exists():
        folder = folder.parent
    if not (folder / step_name(step)).exists():
        raise Damaged(f"the checkpoint with the best score, {step_name(step)}, is not in {folder}")
    return Checkpoint.open(folder / step_name(step))


class CheckpointFolder:
    def __init__(self, path: Path, check_owner: Callable[[], None] = lambda: None) -> None:
        """`check_owner` raises if another run has taken the folder over."""
        self.path, self.check_owner = path, check_owner
        self.latest: tuple[int, float] | None = None
        """The step and time of the newest checkpoint that is safely on disk."""
        self._catalogue: dict[int, Saved] = {}  # read only once, since a run may have many milestones
        self._opened: dict[Path, Checkpoint | None] = {}  # by `newest`; None for a damaged checkpoint

    def steps(self) -> dict[int, Path]:
        return step_folders(self.path)

    def path_of(self, step: int) -> Path:
        return self.path / step_name(step)

    def newest(self, or_earlier: bool = True) -> Checkpoint | None:
        """The newest undamaged checkpoint. Raises if all are damaged: starting over would hide the loss."""
        paths = list(self.steps().values())
        while paths:
            try:
                if (path := paths.pop()) not in self._opened:
                    self._opened[path] = Checkpoint.open(path)
                if checkpoint := self._opened[path]:
                    return checkpoint
            except Damaged as error:
                if not paths:
                    raise StokerError(
                        f"{error}, and there is no earlier one; to start over, give another --out"
                    ) from None
                if not or_earlier:
                    raise no_substitute(str(error), paths[-1]) from None
                log.warning(f"warning: {error}; using the one before it")
                self._opened[path] = None
        return None

    def recover(self) -> None:
        """Clear away what a killed writer or a copy has left. The caller must hold the folder's lock."""
        self.check_owner()
        for replaced in self.path.glob(".replaced-*"):
            original = self.path / replaced.name.removeprefix(".replaced-")
            if original.exists() and (replaced / MANIFEST).exists() and not (original / MANIFEST).exists():
                self._delete(original)  # in a copy of a mirror that was writing this step again
            if not original.exists():
                replaced.rename(original)
        for link in self._copied_links():
            if not (original := self.path_of(read_manifest(link)["step"])).exists():
                link.rename(original)  # it is the only copy of its checkpoint
        for leftover in self.path.glob(".partial-*"):
            shutil.rmtree(leftover)
        for leftover in *self.path.glob(".replaced-*"), *self.path.glob(".pruned-*"):
            self._clear(leftover)
        if (self.path / _TENTATIVE).exists():
            for path in self.steps().values():
                self._delete(path)
            self._delete_unused_frozen()
            (self.path / _TENTATIVE).unlink()

    def add_restored(self, downloaded: list[Checkpoint], tentative: bool) -> None:
        """Move checkpoints here. If `tentative`, `recover` deletes them all until `keep_restored`."""
        if tentative:
            (self.path / _TENTATIVE).touch()
        for checkpoint in downloaded:
            for file in checkpoint.frozen_files:
                if file.exists():
                    (self.path / FROZEN).mkdir(exist_ok=True)
                    file.replace(self.path / FROZEN / file.name)
                    sync(self.path / FROZEN)
            checkpoint.path.rename(self.path_of(checkpoint.step))
        for name in _LINKS:
            self._link(name, None)
        sync(self.path)
        self._opened = {}

    def keep_restored(self) -> None:
        (self.path / _TENTATIVE).unlink()
        sync(self.path)

    def set_aside(self, paths: list[Path]) -> Path:
        (aside := self._free_name("set-aside")).mkdir()
        for path in reversed(paths):
            path.rename(aside / path.name)
        log.info(f"moved {', '.join(path.name for path in paths)} to {aside}")
        return aside

    def check_writable(self) -> None:
        """Try each operation that a save needs, since some file systems lack one of them."""
        partial, renamed = self.path / ".partial-0", self.path / ".pruned-0"
        with writing(self.path):
            partial.mkdir(parents=True)
            write_files(partial, {WEIGHTS: allocate(1)})
            partial.rename(renamed)
            sync(self.path)
            shutil.rmtree(renamed)

    def continue_from(self, checkpoint: Checkpoint | None, best_step: int | None) -> Path | None:
        """Make this the folder of a run that goes on from `checkpoint`, which may lie elsewhere.

        Checkpoints that the run does not descend from are set aside. Returns their new folder, if any.
        """
        with writing(self.path):
            ours = checkpoint.step if checkpoint and checkpoint.path.parent.samefile(self.path) else -1
            # Even without --mirror, which a later start may give again.
            History(self.path).go_on_from(ours if ours >= 0 else None)
            others = {step: path for step, path in self.steps().items() if step > ours}
            self._delete_unused_frozen()
            if checkpoint:
                self._copy_frozen(checkpoint)
            copy = None
            if checkpoint and best_step not in (None, checkpoint.step, *self.steps().keys() - others.keys()):
                copy = self._copy_best(checkpoint, others)
            aside = self.set_aside(list(others.values())) if others else None
            if copy:
                copy.rename(self.path / copy.name.removeprefix(".partial-"))
            for link in self._copied_links():
                self._delete(link)
            self._link("latest", ours)
            self._link("best", best_step)
        self.read_again()
        if ours in self._catalogue:
            self.latest = ours, (self.path / step_name(ours) / MANIFEST).stat().st_mtime
        return aside

    def read_again(self) -> None:
        self._catalogue = {saved.step: saved for saved in read_catalogue(self.path, skipping=StokerError)}
        self._opened = {}

    def add(self, partial: Path, step: int, best_step: int | None) -> None:
        """Give a complete checkpoint its name."""
        self.check_owner()
        final, replaced = self.path / step_name(step), self.path / f".replaced-{step_name(step)}"
        if again := final.exists():
            final.rename(replaced)
        partial.rename(final)
        self._opened = {}
        self._link("latest", step)
        self._link("best", best_step)
        sync(self.path)
        self.latest = step, time()
        self._catalogue[step] = Saved(final.name, read_manifest(final))
        if again:
            self._clear(replaced)

    def prune(self, keep: int, pinned: Collection[int]) -> None:
        """Delete the checkpoints that `retention` does not keep."""
        for saved in retention.to_prune(list(self._catalogue.values()), keep, pinned):
            del self._catalogue[saved.step]
            if saved.is_in(self.path):
                with writing(self.path):
                    self._delete(self.path / saved.folder, saved.manifest)
                    self._delete_unused_frozen()

    def _copy_best(self, checkpoint: Checkpoint, others: dict[int, Path]) -> Path | None:
        """Copy the run's best checkpoint under a hidden name, unless it can be taken out of `others`."""
        try:
            best = _best_of(checkpoint)
        except Damaged as error:
            log.warning(f"warning: {error}; this run has no best checkpoint until it beats that score")
            return None
        if not best:
            return None
        with suppress(KeyError, Damaged):
            if Checkpoint.open(others[best.step]).manifest == best.manifest:
                del others[best.step]
                return None
        self._copy_frozen(best)
        (copy := self.path / f".partial-{step_name(best.step)}").mkdir()
        for name in *best.manifest["sha256"], MANIFEST:
            sync(shutil.copyfile(best.path / name, copy / name))
        return copy

    def _copy_frozen(self, checkpoint: Checkpoint) -> None:
        """Copy the frozen weights, so that this run does not depend on the folder that it resumed from."""
        for file in checkpoint.frozen_files:
            ours = self.path / FROZEN / file.name
            if not (ours.exists() and (ours.samefile(file) or checksums([ours]) == [ours.stem])):
                ours.parent.mkdir(exist_ok=True)
                sync(copy := shutil.copyfile(file, ours.with_name(f".partial-{file.stem}")))
                copy.replace(ours)
                sync(ours.parent)

    def _delete_unused_frozen(self) -> None:
        """Delete the frozen weights that no checkpoint names, not even one that is set aside or renamed."""
        unused = {file.stem: file for file in (self.path / FROZEN).glob("*") if _OURS.fullmatch(file.name)}
        manifests = self.path.glob(f"**/{MANIFEST}")
        with suppress(StokerError):  # a damaged manifest may name any file, and someone may repair it
            while unused and (manifest := next(manifests, None)):
                for checksum in read_manifest(manifest.parent).get(FROZEN, ()):
                    unused.pop(checksum, None)
            for file in unused.values():
                file.unlink()

    def _copied_links(self) -> list[Path]:
        """`best` and `latest` are symlinks. A copy of a run that follows links makes them folders."""
        copies = []
        for path in (self.path / name for name in _LINKS):
            with suppress(Damaged, OSError):  # a folder with no manifest is the user's
                if not path.is_symlink() and read_manifest(path):
                    copies.append(path)
        return copies

    def _delete(self, path: Path, manifest: dict[str, Any] | None = None) -> None:
        """Rename the checkpoint first, so that no reader finds it half deleted."""
        self._clear(path.rename(self.path / f".pruned-{path.name}"), manifest)

    def _clear(self, hidden: Path, manifest: dict[str, Any] | None = None) -> None:
        """Delete a checkpoint that has been renamed. What the user or the job has put in it is kept."""
        if hidden.is_symlink():  # the user has moved the checkpoint to another disk
            return hidden.unlink()
        with suppress(Damaged):  # without a manifest, any file may be another's
            ours = (manifest or read_manifest(hidden))["sha256"]
            for file in [*(one for one in hidden.iterdir() if one.name in ours), hidden / MANIFEST]:
                file.unlink()
        if not any(hidden.iterdir()):
            return hidden.rmdir()
        name = hidden.name.partition("-")[2]
        kept = hidden.rename(self._free_name(f"kept-from-{name}"))
        log.info(f"moved the files in {name} that were no part of the checkpoint to {kept}")

    def _free_name(self, stem: str) -> Path:
        return next(path for n in itertools.count(1) if not (path := self.path / f"{stem}-{n}").exists())

    def _link(self, name: str, step: int | None) -> None:
        """Links are only for people, so none is made if the file system lacks them or the name is taken."""
        link, fresh = self.path / name, self.path / f".link-{name}"
        if os.path.lexists(link) and not _is_our_link(link):
            return
        fresh.unlink(missing_ok=True)
        with suppress(OSError):
            if step is not None and (self.path / step_name(step)).exists():
                fresh.symlink_to(step_name(step))
                fresh.replace(link)
                return
        link.unlink(missing_ok=True)


def _is_our_link(path: Path) -> bool:
    return path.is_symlink() and bool(STEP_NAME.fullmatch(path.readlink().name))
