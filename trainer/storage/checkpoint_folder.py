"""A run's `checkpoints` folder: finding the one to resume from, adding new ones, and pruning."""

import itertools
import logging
import re
import shutil
import threading
from collections.abc import Mapping
from pathlib import Path
from time import time
from typing import Any

from loader_workers import StokerError
from trainer.storage.checkpoint import MANIFEST, WEIGHTS, Checkpoint, Damaged, Snapshot, read_manifest, sync
from trainer.storage.run_folder import writing

log = logging.getLogger("stoker")


def find_checkpoint(path: Path, best: bool = False) -> Checkpoint:
    """The checkpoint at `path`; or, in a run's folder, its newest or (if it has one) its `best`."""
    if (path / MANIFEST).exists() or (path / WEIGHTS).exists():
        return Checkpoint.open(path.resolve())
    folder = CheckpointFolder(path if path.name == "checkpoints" else path / "checkpoints")
    if best and (folder.path / "best").exists():
        try:
            return Checkpoint.open((folder.path / "best").resolve())
        except Damaged as error:
            log.warning(f"warning: {error}; using the newest")
    checkpoint = folder.newest()
    if not checkpoint:
        raise StokerError(
            f"{path} holds no checkpoint" if path.exists() else f"{path}: No such file or directory"
        )
    return checkpoint


class CheckpointFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.latest: tuple[int, float] | None = None
        """The step and time of the newest checkpoint that is safely on disk."""
        self._snapshot = Snapshot()
        self._writer: threading.Thread | None = None
        self._error: Exception | None = None

    def steps(self) -> dict[int, Path]:
        found = (path for path in self.path.glob("step-*") if re.fullmatch(r"step-\d+", path.name))
        return dict(sorted((int(path.name[5:]), path) for path in found))

    def newest(self) -> Checkpoint | None:
        """The newest that is not damaged. Raises if all are, since starting over would hide the loss."""
        paths = list(self.steps().values())
        while paths:
            try:
                return Checkpoint.open(paths.pop())
            except Damaged as error:
                if not paths:
                    raise StokerError(
                        f"{error}, and there is no earlier one; to start over, give another --out"
                    ) from None
                log.warning(f"warning: {error}; using the one before it")
        return None

    def recover(self) -> None:
        """Clear away what a killed writer left. Only the holder of the folder's lock may."""
        for replaced in self.path.glob(".replaced-*"):
            if not (original := self.path / replaced.name.removeprefix(".replaced-")).exists():
                replaced.rename(original)
        for pattern in ".replaced-*", ".partial-*", ".pruned-*":
            for leftover in self.path.glob(pattern):
                shutil.rmtree(leftover)

    def continue_from(self, checkpoint: Checkpoint | None, best_step: int | None) -> None:
        """Move the checkpoints that the run does not descend from to `set-aside-N`, and fix the links."""
        with writing(self.path):
            self.path.mkdir(exist_ok=True)
            ours = checkpoint.step if checkpoint and checkpoint.path.parent.samefile(self.path) else -1
            others = [path for step, path in self.steps().items() if step > ours]
            if others:
                aside = next(
                    path for n in itertools.count(1) if not (path := self.path / f"set-aside-{n}").exists()
                )
                aside.mkdir()
                for path in reversed(others):
                    path.rename(aside / path.name)
                log.info(f"moved {', '.join(path.name for path in others)} to {aside}")
            self._link("latest", ours)
            self._link("best", best_step)
        if checkpoint and ours >= 0:
            self.latest = ours, (checkpoint.path / MANIFEST).stat().st_mtime

    def reserve(self, parts: Mapping[str, Any]) -> None:
        """Before the first `add`, allocate the memory for such parts in the background."""
        sizes = Snapshot.sizes(parts)
        self._writer = threading.Thread(target=self._snapshot.reserve, args=(sizes,), name="stoker-save")
        self._writer.start()

    def add(
        self, parts: Mapping[str, Any], metadata: Mapping[str, Any], best_step: int | None, keep: int
    ) -> None:
        """Copy a `TrainState`'s parts, and write them in the background."""
        self.wait()
        self._snapshot.take(parts)
        self._writer = threading.Thread(
            target=self._write, args=(metadata, best_step, keep), name="stoker-save"
        )
        self._writer.start()

    @property
    def busy(self) -> bool:
        return self._writer is not None and self._writer.is_alive()

    def check(self) -> None:
        if self._error:
            raise self._error

    def wait(self) -> None:
        if self._writer:
            self._writer.join()
        self.check()

    def _write(self, metadata: Mapping[str, Any], best_step: int | None, keep: int) -> None:
        final = self._folder(metadata["step"])
        partial, replaced = (self.path / f".{kind}-{final.name}" for kind in ("partial", "replaced"))
        try:
            with writing(final):
                self._snapshot.write(partial, metadata)
                if final.exists():
                    final.rename(replaced)
                partial.rename(final)
                self._link("latest", metadata["step"])
                self._link("best", best_step)
                sync(self.path)
                self.latest = metadata["step"], time()
                self._prune(best_step, keep)
        except Exception as error:
            self._error = error
        self.recover()

    def _prune(self, best_step: int | None, keep: int) -> None:
        for step, path in list(self.steps().items())[:-keep]:
            try:
                if step != best_step and not read_manifest(path)["milestone"]:
                    path.rename(
                        self.path / f".pruned-{path.name}"
                    )  # so that a half-deleted one is never found
            except StokerError:
                continue  # it may be a milestone, and someone may be able to repair it

    def _link(self, name: str, step: int | None) -> None:
        link, fresh = self.path / name, self.path / f".{name}"
        if link.is_dir() and not link.is_symlink():  # a copy that followed the links
            link.rename(self.path / f".pruned-{name}")
        if step is None or not self._folder(step).exists():
            link.unlink(missing_ok=True)
            return
        fresh.unlink(missing_ok=True)
        fresh.symlink_to(self._folder(step).name)
        fresh.replace(link)

    def _folder(self, step: int) -> Path:
        return self.path / f"step-{step:08d}"
