"""Chooses the checkpoint that a run starts from: its own newest, `--resume`, `--init`, or none."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from loader_workers import StokerError
from loader_workers.protocol import messages
from trainer.ranks.group import Group
from trainer.storage.checkpoint import Checkpoint
from trainer.storage.checkpoint_folder import CheckpointFolder, find_checkpoint
from trainer.storage.run_folder import RunFolder
from trainer.train_state import Purpose, TrainState


@dataclass(frozen=True)
class StartPoint:
    purpose: Purpose | None = None
    """None for a run that starts from nothing."""
    path: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The checkpoint's."""
    in_place: bool = False
    """The checkpoint is in this run's own folder."""
    origin: str = ""
    """A hash of the path given to `--resume`. The checkpoints that descend from it carry it too."""
    checkpoint: Checkpoint | None = None
    """Only on rank 0."""

    @classmethod
    def at(
        cls, checkpoint: Checkpoint, purpose: Purpose, in_place: bool = False, origin: str = ""
    ) -> "StartPoint":
        return cls(purpose, str(checkpoint.path), checkpoint.options, in_place, origin, checkpoint)

    @property
    def resumes(self) -> bool:
        return self.purpose is Purpose.RESUME

    def broadcast(self, group: Group) -> "StartPoint":
        """Rank 0's start point."""
        sent = [self.purpose and self.purpose.name, self.path, self.options, self.in_place, self.origin]
        purpose, *rest = group.broadcast(sent)
        return self if group.rank == 0 else StartPoint(purpose and Purpose[purpose], *rest)

    def open_state(self, group: Group) -> TrainState:
        return TrainState(group, self.purpose, self.path, self.checkpoint)


def find_start_point(
    folder: RunFolder, checkpoints: CheckpointFolder, resume: Path | None, init: Path | None
) -> StartPoint:
    if resume and init:
        raise StokerError("give --resume or --init, not both")
    if folder.path.exists():  # a new folder is made only once the options have been checked
        folder.lock()
        checkpoints.recover()
    if resume:
        # After a crash the same command runs again, and must not lose what it has done since,
        # even if the checkpoint that it names has been pruned by then.
        origin = messages.digest(os.fsencode(resume.absolute()))
        newest = _newest_or_none(checkpoints)
        if newest and newest.manifest["origin"] == origin:
            return StartPoint.at(newest, Purpose.RESUME, in_place=True, origin=origin)
        named = find_checkpoint(resume)
        in_place = named.path.parent == checkpoints.path.resolve()
        return StartPoint.at(named, Purpose.RESUME, in_place, origin)
    if newest := checkpoints.newest():
        return StartPoint.at(newest, Purpose.RESUME, in_place=True, origin=newest.manifest["origin"])
    return StartPoint.at(find_checkpoint(init, best=True), Purpose.INIT) if init else StartPoint()


def _newest_or_none(checkpoints: CheckpointFolder) -> Checkpoint | None:
    try:
        return checkpoints.newest()
    except StokerError:
        return None
