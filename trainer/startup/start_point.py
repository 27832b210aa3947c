"""Chooses the checkpoint that a run starts from: its own newest, `--resume`, `--init`, or none."""

import logging
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from loader_workers import StokerError
from trainer import migrations
from trainer.config.resolve import Locations
from trainer.config.run_config import LENGTH, TRAINING, RunConfig
from trainer.mirror.download import CheckpointUrl, open_location
from trainer.mirror.urls import as_path, is_url, split
from trainer.ranks.group import Group
from trainer.storage.checkpoint import Checkpoint
from trainer.storage.checkpoint_folder import CheckpointFolder, find_checkpoint
from trainer.storage.lineage import Lineage, SourceCheckpoint
from trainer.storage.run_folder import RunFolder
from trainer.train_state import Purpose, TrainState

log = logging.getLogger("stoker")

_OF_THE_FOLDER = (*LENGTH, "checkpoint.")


@dataclass(frozen=True)
class StartPoint:
    purpose: Purpose | None = None
    """None for a run that starts from nothing."""
    path: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The checkpoint's options."""
    given: list[str] | None = None
    """The options that the user had given, or None if the checkpoint does not tell."""
    in_place: bool = False
    """The checkpoint is in this run's own folder."""
    ranks: int | None = None
    """How many ranks wrote the checkpoint, or None if it does not tell."""
    step: int = 0
    amendments: list[dict[str, Any]] = field(default_factory=list)
    """The run's, oldest first, as `Amendment.record` gave them."""
    # Only rank 0 has the rest.
    checkpoint: Checkpoint | None = None
    lineage: Lineage = field(default_factory=Lineage)
    origin: str = ""
    """A hash of the path given to `--resume`, in a run whose lineage lacks that checkpoint."""
    unasked_mirror: str = ""
    """The mirror that has restored the run into an empty folder, unless `--resume` named that mirror."""

    @classmethod
    def at(cls, checkpoint: Checkpoint, purpose: Purpose, **rest: Any) -> "StartPoint":
        path, options, metadata = str(checkpoint.path), checkpoint.options, checkpoint.metadata
        known = {key: metadata[key] for key in ("given", "ranks", "step")}
        known["amendments"] = metadata["amendments"] if purpose is Purpose.RESUME else []
        return cls(purpose, path, options, checkpoint=checkpoint, **known, **rest)

    @property
    def resumes(self) -> bool:
        return self.purpose is Purpose.RESUME

    def earlier_values(self, config: RunConfig) -> dict[str, list[Any]] | None:
        """The values that the training options and the length have had, or None if they are not known."""
        if not (self.checkpoint and self.resumes):
            return {}
        if (earlier := self.checkpoint.metadata["earlier"]) is None:
            return None
        changed = config.changed(
            self.options, [key for key in self.options if key.startswith(TRAINING + LENGTH)]
        )
        return earlier | {key: [*earlier.get(key, ()), value] for key, value in changed.items()}

    def broadcast(self, group: Group) -> "StartPoint":
        """Rank 0's start point."""
        sent = [self.path, self.options, self.given, self.in_place, self.ranks, self.step, self.amendments]
        purpose, *rest = group.broadcast([self.purpose and self.purpose.name, *sent])
        return self if group.rank == 0 else StartPoint(purpose and Purpose[purpose], *rest)

    def open_state(self, group: Group) -> TrainState:
        return TrainState(group, self.purpose, self.path, self.checkpoint)


class NamedCheckpoints:
    """Opens what `--resume` or `--init` names, which is a path or a URL."""

    def __init__(self, checkpoints: CheckpointFolder, tick: Callable[[], None]) -> None:
        """`tick` is called while a store is waited for."""
        self._tick, self._has_downloaded = tick, False
        # The run's folder has room for a checkpoint, and the next start clears this away after a kill.
        self._downloads = checkpoints.path / ".partial-download"

    def open(self, location: str, best: bool, folder: RunFolder) -> tuple[Checkpoint, str]:
        """The checkpoint, and its path or URL. A download locks the run's folder first."""
        if is_url(location):
            folder.lock()
            self._has_downloaded = True
        return open_location(location, best, self._downloads, self._tick, with_best=not best)

    def sources(self, location: str, best: bool, branch: str | None = None) -> list[SourceCheckpoint]:
        """The checkpoints that `open` may give. A URL's are not verified, so they may be damaged."""
        if is_url(location):
            found = CheckpointUrl(location, best, self._tick).manifests()
        else:
            found = [find_checkpoint(as_path(location), best)]
        return [SourceCheckpoint.of(one, as_path(location), branch) for one in found]

    def delete_download(self) -> None:
        if self._has_downloaded:
            shutil.rmtree(self._downloads, ignore_errors=True)


def find_start_point(
    folder: RunFolder,
    checkpoints: CheckpointFolder,
    locations: Locations,
    named: NamedCheckpoints,
    mirror: str | None = None,
) -> StartPoint:
    """`mirror` is given if everything in the folder has just been restored from that mirror."""
    init = locations.init
    if locations.resume:
        return _for_resume(folder, checkpoints, named, locations.resume, locations.branch)
    if newest := checkpoints.newest():
        if init and not _began_from(newest, named, init):
            holder, option = (f"the mirror {mirror}", "--mirror") if mirror else (folder.path, "--out")
            raise StokerError(
                f"{holder} holds a run that did not begin from the weights in {init}; "
                f"to go on with that run leave out --init, or for a new one give another {option}"
            )
        return _going_on_from(newest)
    if not init:
        return StartPoint()
    checkpoint, shown = named.open(init, True, folder)
    start = StartPoint.at(checkpoint, Purpose.INIT, lineage=Lineage(init=_source(checkpoint, shown, init)))
    return replace(start, path=shown)


def _source(checkpoint: Checkpoint, shown: str, location: str, branch: str | None = None) -> SourceCheckpoint:
    return SourceCheckpoint.of(replace(checkpoint, path=Path(shown)), as_path(location), branch)


def _going_on_from(newest: Checkpoint) -> StartPoint:
    origin = newest.metadata["origin"]
    return StartPoint.at(newest, Purpose.RESUME, in_place=True, lineage=Lineage.of(newest), origin=origin)


def _for_resume(
    folder: RunFolder, checkpoints: CheckpointFolder, named: NamedCheckpoints, resume: str, branch: str | None
) -> StartPoint:
    """After a crash the same command runs again, and it must not lose the steps that the run has taken."""
    try:
        newest = checkpoints.newest()
    except StokerError:
        newest = None
    if newest and _descends_from(newest, named, resume, branch):
        log.info(
            f"step {newest.step} was reached by this same --resume, so the run goes on from there; "
            f"to go back to {resume} again, give a new --branch"
        )
        return _going_on_from(newest)
    checkpoint, shown = named.open(resume, False, folder)
    lineage, source = Lineage.of(checkpoint), _source(checkpoint, shown, resume, branch)
    if in_place := checkpoint.path.parent.resolve() == checkpoints.path.resolve():
        run = Lineage.of(newest or checkpoint).run  # the named checkpoint may be a copy of another run's best
        lineage = replace(lineage, run=run, resume=replace(source, run=run))
    else:
        lineage = Lineage(resume=source, init=lineage.init)
    start = replace(StartPoint.at(checkpoint, Purpose.RESUME, in_place=in_place, lineage=lineage), path=shown)
    return _with_later_options(start, newest) if in_place and newest else start


def _with_later_options(start: StartPoint, newest: Checkpoint) -> StartPoint:
    """Going back changes neither how long the run should be, nor which checkpoints it keeps."""
    later = {key: value for key, value in newest.options.items() if key.startswith(_OF_THE_FOLDER)}
    given = [key for key in newest.metadata["given"] or () if key in later]
    return replace(
        start, options={**start.options, **later}, given=None if start.given is None else start.given + given
    )


def _descends_from(newest: Checkpoint, named: NamedCheckpoints, location: str, branch: str | None) -> bool:
    resume = as_path(location)
    if newest.metadata["origin"]:
        return migrations.is_origin(newest.metadata, resume) and not branch
    if not (source := Lineage.of(newest).resume):
        return False
    try:
        return source.is_what_gave(named.sources(location, False, branch)[0])
    except StokerError:  # the source has been deleted since
        is_own = source.run == Lineage.of(newest).run
        same_run = is_own or _name_same_run(resume, newest.options["resume"])
        return source.name == resume.name and same_run and branch in (None, source.branch)


def _began_from(newest: Checkpoint, named: NamedCheckpoints, init: str) -> bool:
    if not (source := Lineage.of(newest).init):
        return False
    if not source.weights:
        return source.name == str(as_path(init))
    try:
        return any(source.weights == one.weights for one in named.sources(init, best=True))
    except StokerError:
        return source.name == as_path(init).name and _name_same_run(as_path(init), newest.options["init"])


def _name_same_run(now: Path, before: str | None) -> bool:
    """Every run has a checkpoint named `best`, so the name of the run's folder must agree too."""
    one, other = (Path(split(f"/{path}")[0]).name for path in (now, as_path(before) if before else now))
    return one in (other, now.name)  # `now.name` matches if the path is itself a run's folder
