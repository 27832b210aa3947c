"""Where a training run keeps its results, from choosing its first checkpoint to waiting for its last."""

from collections.abc import Callable
from contextlib import closing

from trainer.progress import Progress
from trainer.reporting.status import Status
from trainer.startup.configure import Locations
from trainer.startup.process import RankProcess
from trainer.startup.start_point import StartPoint, find_start_point
from trainer.storage.checkpoint_folder import CheckpointFolder
from trainer.storage.checkpoint_writer import CheckpointWriter
from trainer.storage.run_folder import RunFolder
from trainer.storage.shared_folder import SharedFolder


class RunStorage:
    """Every rank calls its methods, in the order in which they stand."""

    def __init__(self, process: RankProcess, locations: Locations) -> None:
        self.folder: RunFolder | None = None
        """Only rank 0 has it."""
        self.checkpoints = CheckpointFolder(locations.out / "checkpoints")
        self.writer: CheckpointWriter | None = None
        """Rank 0 has one, and under `--checkpoint.sharded` every rank."""
        self._process, self._locations = process, locations
        if process.group.rank == 0:
            self.folder = process.cleanup.enter_context(closing(RunFolder(locations.out)))
            process.console.folder = self.folder

    def find_start(self) -> StartPoint:
        start = StartPoint()
        if self.folder:
            start = find_start_point(self.folder, self.checkpoints, self._locations)
        return start.broadcast(self._process.group)

    def open(self, sharded: bool) -> None:
        """Once the options have been checked."""
        if self.folder:
            self.folder.lock()
            self.checkpoints.check_writable()
        if self.folder or sharded:
            shared = SharedFolder(self.checkpoints.path, self._process.group) if sharded else None
            writer = self.writer = CheckpointWriter(self.checkpoints, shared)
            self._process.watchdog.on_failure.append(lambda _: writer.write_after_failure())

    def make_status(
        self, progress: Progress, target_steps: int | None, best: Callable[[], tuple[float, int] | None]
    ) -> Status:
        return Status(progress, target_steps, best, self.folder, self.writer if self.folder else None)

    def accept(self, start: StartPoint, step: int, best_step: int | None) -> None:
        """The run will go on from `step`. Only now are its checkpoints and records changed."""
        if self.folder:
            aside = self.checkpoints.continue_from(start.checkpoint if start.resumes else None, best_step)
            self.folder.rewind(step if start.in_place else None, aside)

    def seconds_to_finish(self) -> float:
        """How long it would take from copying the state now until `finish` has returned. Any rank may ask."""
        return self.writer.seconds_to_write() if self.writer else 0.0

    def finish(self, seconds: float) -> None:
        """The last checkpoint is on disk. This may take `seconds` more."""
