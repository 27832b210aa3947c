"""Chooses the checkpoint that a run starts from: its own newest, `--resume`, `--init`, or none."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from loader_workers import StokerError
from loader_workers.protocol import messages
from trainer.ranks.group import Group
from trainer.startup.configure import Locations
from trainer.storage.checkpoint import Checkpoint
from trainer.storage.checkpoint_folder import CheckpointFolder, find_checkpoint
from trainer.storage.lineage import Lineage, Source
from trainer.storage.run_folder import RunFolder
from trainer.train_state import Purpose, TrainState

log = logging.getLogger("stoker")

_OF_THE_FOLDER = ("steps", "epochs", "checkpoint.")


@dataclass(frozen=True)
class StartPoint:
    purpose: Purpose | None = None
    """None for a run that starts from nothing."""
    path: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The checkpoint's."""
    given: list[str] | None = None
    """Those of its options that the user gave. Release 080d4e2 did not record that."""
    in_place: bool = False
    """The checkpoint is in this run's own folder."""
    # Only rank 0 has the rest.
    checkpoint: Checkpoint | None = None
    lineage: Lineage = field(default_factory=Lineage)
    origin: str = ""
    """Release 080d4e2's record of `--resume`: a hash of its path."""

    @classmethod
    def at(cls, checkpoint: Checkpoint, purpose: Purpose, **rest: Any) -> "StartPoint":
        given = checkpoint.manifest.get("given")
        return cls(purpose, str(checkpoint.path), checkpoint.options, given, checkpoint=checkpoint, **rest)

    @property
    def resumes(self) -> bool:
        return self.purpose is Purpose.RESUME

    def broadcast(self, group: Group) -> "StartPoint":
        """Rank 0's start point."""
        sent = [self.purpose and self.purpose.name, self.path, self.options, self.given, self.in_place]
        purpose, *rest = group.broadcast(sent)
        return self if group.rank == 0 else StartPoint(purpose and Purpose[purpose], *rest)

    def open_state(self, group: Group) -> TrainState:
        return TrainState(group, self.purpose, self.path, self.checkpoint)


def find_start_point(folder: RunFolder, checkpoints: CheckpointFolder, locations: Locations) -> StartPoint:
    resume, init = (Path(one).expanduser() if one else None for one in (locations.resume, locations.init))
    if resume and init:
        raise StokerError("give --resume or --init, not both")
    if folder.path.exists():  # a new folder is made only once the options have been checked
        folder.lock()
        checkpoints.recover()
    if resume:
        return _for_resume(checkpoints, resume, locations.branch)
    if newest := checkpoints.newest():
        if init and not _began_from(newest, init):
            raise StokerError(
                f"{folder.path} holds a run that did not begin from the weights in {init}; "
                "to go on with that run leave out --init, or for a new one give another --out"
            )
        return _going_on_from(newest)
    if not init:
        return StartPoint()
    named = find_checkpoint(init, best=True)
    return StartPoint.at(named, Purpose.INIT, lineage=Lineage(init=Source.of(named, init)))


def _going_on_from(newest: Checkpoint) -> StartPoint:
    origin = newest.manifest["origin"]
    return StartPoint.at(newest, Purpose.RESUME, in_place=True, lineage=Lineage.of(newest), origin=origin)


def _for_resume(checkpoints: CheckpointFolder, resume: Path, branch: str | None) -> StartPoint:
    """After a crash the same command runs again, and must not lose what it has done since."""
    try:
        newest = checkpoints.newest()
    except StokerError:
        newest = None
    if newest and _descends_from(newest, resume, branch):
        log.info(
            f"step {newest.step} was reached by this same --resume, so the run goes on from there; "
            f"to go back to {resume} again, give a new --branch"
        )
        return _going_on_from(newest)
    named = find_checkpoint(resume)
    lineage, source = Lineage.of(named), Source.of(named, resume, branch)
    if in_place := named.path.parent.resolve() == checkpoints.path.resolve():
        lineage = replace(lineage, resume=replace(source, run=lineage.run))
    else:
        lineage = Lineage(resume=source, init=lineage.init)
    start = StartPoint.at(named, Purpose.RESUME, in_place=in_place, lineage=lineage)
    return _with_later_options(start, newest) if in_place and newest else start


def _with_later_options(start: StartPoint, newest: Checkpoint) -> StartPoint:
    """Going back changes neither how long the run should be, nor which checkpoints it keeps."""
    later = {key: value for key, value in newest.options.items() if key.startswith(_OF_THE_FOLDER)}
    given = [key for key in newest.manifest.get("given", ()) if key in later]
    return replace(
        start, options={**start.options, **later}, given=None if start.given is None else start.given + given
    )


def _descends_from(newest: Checkpoint, resume: Path, branch: str | None) -> bool:
    if origin := newest.manifest["origin"]:
        same = origin == messages.digest(os.fsencode(resume.absolute())) or newest.options["resume"] == str(
            resume
        )
        return same and not branch
    if not (source := Lineage.of(newest).resume):
        return False
    try:
        return source.is_what_gave(Source.of(find_checkpoint(resume), resume, branch))
    except StokerError:  # it has been deleted since
        return source.name == resume.name and branch in (None, source.branch)


def _began_from(newest: Checkpoint, init: Path) -> bool:
    if not (source := Lineage.of(newest).init):
        return False
    if not source.weights:
        return source.name == str(init)
    try:
        return source.weights == Source.of(find_checkpoint(init, best=True), init).weights
    except StokerError:
        return source.name == init.name
