"""Where a training run keeps its results, from choosing its first checkpoint to waiting for its last."""

import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from loader_workers import StokerError
from trainer.mirror import urls
from trainer.mirror.download import RemoteRun
from trainer.mirror.history import History
from trainer.mirror.restore import Restore
from trainer.mirror.store_process import StoreProcess
from trainer.mirror.uploader import Uploader
from trainer.progress import Progress
from trainer.reporting.status import Status
from trainer.startup.configure import Locations
from trainer.startup.process import RankProcess
from trainer.startup.start_point import NamedCheckpoints, StartPoint, find_start_point
from trainer.storage.checkpoint_folder import CheckpointFolder
from trainer.storage.checkpoint_writer import CheckpointWriter
from trainer.storage.manifest import step_name
from trainer.storage.run_folder import RunFolder, writing
from trainer.storage.shared_folder import SharedFolder

log = logging.getLogger("stoker")

AFTER_FAILURE_SECONDS = 15.0
"""How long a run that has failed waits for the mirror. torchrun allows a rank 30 s in all."""
_QUIET_SECONDS = 2.0


class RunStorage:
    """Every rank calls its methods, in the order in which they stand."""

    def __init__(self, process: RankProcess, locations: Locations) -> None:
        self.folder: RunFolder | None = None
        """Only rank 0 has it."""
        self.checkpoints = CheckpointFolder(locations.out / "checkpoints")
        self.writer: CheckpointWriter | None = None
        """Rank 0 has one, and under `--checkpoint.sharded` every rank."""
        self._process, self._locations = process, locations
        # The store's waits have deadlines of their own, so no rank's watchdog may count them as a stall.
        self._excuse_wait = process.watchdog.waiting_for_data
        self._named = NamedCheckpoints(self.checkpoints, self._excuse_wait)
        self._restore: Restore | None = None
        self._uploader: Uploader | None = None
        self._awaits_mirror = False
        if process.group.rank == 0:
            self.folder = process.cleanup.enter_context(closing(RunFolder(locations.out)))
            process.console.folder = self.folder
            process.cleanup.callback(self._delete_downloads)
            # A rank that the watchdog ends does not clean up.
            process.watchdog.on_failure.append(lambda _: self._delete_downloads())

    def find_start(self) -> StartPoint:
        start = self._find_start(self.folder) if self.folder else StartPoint()
        return start.broadcast(self._process.group)

    def open(self, sharded: bool) -> None:
        """Once the options have been checked."""
        if self.folder:
            self.folder.lock()
            self.checkpoints.check_writable()
        if self.folder or sharded:
            shared = SharedFolder(self.checkpoints.path, self._process.group) if sharded else None
            writer = self.writer = CheckpointWriter(self.checkpoints, shared)
            self._process.cleanup.callback(writer.close)
            self._process.watchdog.on_failure.append(lambda _: writer.write_after_failure())
            if self._uploader:
                writer.on_saved.append(self._uploader.saved)
                self._process.watchdog.on_failure.append(
                    lambda _: self._wait_for_mirror(AFTER_FAILURE_SECONDS, retry=False)
                )

    def make_status(
        self, progress: Progress, target_steps: int | None, best: Callable[[], tuple[float, int] | None]
    ) -> Status:
        writer = self.writer if self.folder else None
        return Status(progress, target_steps, best, self.folder, writer, self._uploader)

    def accept(self, start: StartPoint, step: int, best_step: int | None) -> None:
        """The run will go on from `step`. Only now are its checkpoints and records changed."""
        if not self.folder:
            return
        if self._restore:
            self._restore.accept()
        with writing(self.checkpoints.path):  # also without --mirror, which a later start may give again
            history = History(self.checkpoints.path)
            if start.in_place:
                history.go_on_from(step)
            else:
                history.clear()
        aside = self.checkpoints.continue_from(start.checkpoint if start.resumes else None, best_step)
        self.folder.rewind(step if start.in_place else None, aside)
        self._named.delete_download()
        if self._uploader:
            self._uploader.start(start.lineage.run, start.in_place)
            self._awaits_mirror = True

    def seconds_to_finish(self) -> float:
        """How long it would take from copying the state now until `finish` has returned. Any rank may ask."""
        seconds = self.writer.seconds_to_write() if self.writer else 0.0
        return seconds + (self._uploader.seconds_to_upload(seconds) if self._uploader else 0.0)

    def finish(self, seconds: float) -> None:
        """The last checkpoint is on disk. This may take `seconds` more."""
        self._wait_for_mirror(seconds, retry=True)

    def _find_start(self, folder: RunFolder) -> StartPoint:
        locations = self._locations
        if locations.resume and locations.init:
            raise StokerError("give --resume or --init, not both")
        for location in filter(None, (locations.mirror, locations.resume, locations.init)):
            urls.checked(location)
        if folder.path.exists():  # a new folder is made only for a download, or once the options are checked
            folder.lock()
            self.checkpoints.recover()
        if not locations.mirror:
            start = find_start_point(folder, self.checkpoints, locations, self._named)
            if start.in_place and (before := start.options.get("mirror")):
                log.warning(
                    f"warning: this run was mirrored to {before}, and without --mirror it no longer is"
                )
            return start

        store = StoreProcess(urls.checked(locations.mirror))
        self._uploader = self._process.cleanup.enter_context(closing(Uploader(store, folder.path)))
        restore = self._restore = Restore(RemoteRun(store, self._excuse_wait), folder, self.checkpoints)
        locations = locations._replace(resume=locations.resume and restore.in_folder(locations.resume))
        restore.run(locations.resume)
        mirror = store.url if restore.tentative else None
        start = find_start_point(folder, self.checkpoints, locations, self._named, mirror)
        restore.check_belongs_to(start.lineage.run)
        if start.in_place and start.checkpoint and start.checkpoint.step in restore.steps:
            return replace(start, path=f"{store.url}/checkpoints/{step_name(start.checkpoint.step)}")
        return start

    def _delete_downloads(self) -> None:
        self._named.delete_download()
        if self._restore:
            self._restore.undo()

    def _wait_for_mirror(self, seconds: float, retry: bool) -> None:
        if not (self._uploader and self._awaits_mirror):
            return
        self._awaits_mirror, url, announced = False, self._uploader.status().url, False

        def tick(waited: float) -> None:
            nonlocal announced
            self._excuse_wait()
            if waited > _QUIET_SECONDS and not announced:
                announced = True
                log.info(f"waiting up to {seconds:.0f} s for the mirror {url}")

        done = self._uploader.wait(seconds, tick, retry)
        status, advice = self._uploader.status(), "to complete it, give the same command again"
        why = status.error or f"the copying did not end within {seconds:.0f} s"
        if status.lag_seconds:
            has = "" if status.step is None else f" (its newest is step {status.step})"
            log.warning(
                f"warning: THE LAST CHECKPOINT IS NOT IN THE MIRROR {url}{has}: {why}. "
                f"Keep {self._locations.out}; {advice}"
            )
        elif status.step is not None and not done:
            log.warning(
                f"warning: the mirror {url} has step {status.step}, but may lack earlier checkpoints or the "
                f"last metrics: {why}; {advice}"
            )
        elif status.step is not None:
            log.info(f"step {status.step} is in the mirror {url}")
