"""Where a training run keeps its results, from choosing its first checkpoint to waiting for its last."""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from time import monotonic, time
from typing import Any

from loader_workers import StokerError
from trainer.config.resolve import Locations
from trainer.mirror import urls
from trainer.mirror.download import RemoteRun
from trainer.mirror.restore import Restore
from trainer.mirror.store_process import StoreProcess
from trainer.mirror.uploader import Uploader
from trainer.progress import RunProgress
from trainer.ranks.time_limit import command_start, process_start
from trainer.reporting.setbacks import Setbacks
from trainer.reporting.status import Best, RunStatus
from trainer.startup.other_runs import check_is_no_mirror
from trainer.startup.process import RankProcess
from trainer.startup.start_point import NamedCheckpoints, StartPoint, find_start_point
from trainer.storage.checkpoint_folder import CheckpointFolder
from trainer.storage.checkpoint_writer import CheckpointWriter
from trainer.storage.manifest import step_name
from trainer.storage.records import LIVE_STATES, read_status
from trainer.storage.run_folder import RunFolder, writing
from trainer.storage.shared_folder import SharedFolder

log = logging.getLogger("stoker")

ONE_TRY_SECONDS = 15.0
"""How long a run waits for the mirror after a failure or Ctrl-C. torchrun allows a rank 30 s in all."""
_QUIET_SECONDS = 2.0


class RunStorage:
    """Every rank calls the public methods, in the order in which they are defined."""

    def __init__(self, process: RankProcess, locations: Locations) -> None:
        self.folder: RunFolder | None = None
        """None except on rank 0."""
        if process.group.rank == 0:
            self.folder = process.cleanup.enter_context(closing(RunFolder(locations.out)))
        check_owner = self.folder.ownership.check if self.folder else lambda: None
        self.checkpoints = CheckpointFolder(locations.out / "checkpoints", check_owner)
        self.writer: CheckpointWriter | None = None
        """Rank 0 has a writer, and under `--checkpoint.sharded` every rank does."""
        self._process, self._locations = process, locations
        # The store's waits have deadlines of their own, so no rank's watchdog may count them as a stall.
        self._excuse_wait = process.watchdog.waiting_for_data
        self._named = NamedCheckpoints(self.checkpoints, self._excuse_wait)
        self._restore: Restore | None = None
        self._uploader: Uploader | None = None
        self._awaits_mirror, self._writers = False, 1
        if self.folder:
            process.console.folder = self.folder
            process.cleanup.callback(self._delete_downloads)
            # A rank that the watchdog ends does not clean up.
            process.failure.on_failure.append(lambda _: self._delete_downloads())

    def find_start(self) -> StartPoint:
        start = self._find_start(self.folder) if self.folder else StartPoint()
        start = start.broadcast(self._process.group)
        if not self._locations.mirror:  # with a mirror, rank 0 gets the run on any host
            self._refuse_newer_work_elsewhere()
        return start

    def latest_options(self) -> dict[str, Any]:
        """The options of the run's latest start, which may have saved nothing. Empty except on rank 0."""
        holder = self._restore or self.folder
        return holder.read_config() if holder else {}

    def open(self, sharded: bool, has_time_limit: bool) -> None:
        """Lock the folder and make the writer, once the options have been checked."""
        if self._restore and self._uploader:
            self._uploader.speed = self._restore.try_writing(with_bytes=has_time_limit)
        if self.folder:
            self.folder.lock()
            self.checkpoints.check_writable()
        self._writers = self._process.group.size if sharded else 1
        if self.folder or sharded:
            shared = SharedFolder(self.checkpoints.path, self._process.group) if sharded else None
            writer = self.writer = CheckpointWriter(self.checkpoints, shared)
            self._process.cleanup.callback(writer.close)
            if self._uploader:
                writer.on_saved.append(self._uploader.saved)
                self._process.failure.on_failure.append(self._wait_after_failure)

    def last_status(self, start: StartPoint) -> dict[str, Any]:
        """The status that this run left in its folder, which is empty for a new run. A collective."""
        status = read_status(self.folder.path) if self.folder else {}
        ended_unsaved = status.get("checkpoint_step") is None and status.get("state") in (
            *LIVE_STATES,
            "failed",
        )
        is_ours = {"step", "updated"} <= status.keys() and (start.in_place or ended_unsaved)
        return self._process.group.broadcast(status if is_ours else {})

    def make_status(
        self, progress: RunProgress, target_steps: int | None, best: Best, setbacks: Setbacks
    ) -> RunStatus:
        writer = self.writer if self.folder else None
        return RunStatus(progress, target_steps, best, setbacks, self.folder, writer, self._uploader)

    def accept(self, start: StartPoint, options: Mapping[str, Any], step: int, best_step: int | None) -> None:
        """The run will go on from `step`. Only now are its checkpoints and records changed."""
        if not self.folder:
            return
        with writing(self.folder.path):
            self.folder.ownership.claim()
        if self._restore:
            self._restore.accept()
        aside = self.checkpoints.continue_from(start.checkpoint if start.resumes else None, best_step)
        self.folder.rewind(step if start.in_place else None, aside)
        self.folder.write_config(options)
        self._named.delete_download()
        if self._uploader:
            self._uploader.start(start.lineage.run, start.in_place)
            self._awaits_mirror = True

    def seconds_to_finish(self) -> float:
        """How long it would take from copying the state now until `finish` has returned. Any rank may ask."""
        if not (writer := self.writer):
            return 0.0
        seconds, size_bytes = writer.seconds_to_write(), writer.size_bytes * self._writers
        if self._uploader:
            seconds += self._uploader.seconds_to_upload(size_bytes, writer.frozen_bytes, seconds)
        return seconds

    def finish(self, seconds: float, retry: bool, interrupted: Callable[[], bool]) -> str | None:
        """The last checkpoint is on disk. Waits up to `seconds`, and returns what the mirror then lacks.

        Ctrl-C ends the wait. If Ctrl-C is what stopped the run, the mirror still gets one try.
        """
        if interrupted():
            problem = self._wait_for_mirror(min(seconds, ONE_TRY_SECONDS), retry=False)
        else:
            problem = self._wait_for_mirror(seconds, retry, interrupted)
        return self._process.group.broadcast(problem)

    def _find_start(self, folder: RunFolder) -> StartPoint:
        locations = self._locations
        if locations.resume and locations.init:
            raise StokerError("give --resume or --init, not both")
        for location in filter(None, (locations.mirror, locations.resume, locations.init)):
            urls.checked(location)
        if folder.path.exists():  # a new folder is made only for a download, or once the options are checked
            check_is_no_mirror(folder)
            folder.lock()
            self.checkpoints.recover()
            _refuse_restart_after_unmirrored(folder)
        if not locations.mirror:
            return find_start_point(folder, self.checkpoints, locations, self._named)

        store = StoreProcess(urls.checked(locations.mirror))
        self._uploader = self._process.cleanup.enter_context(closing(Uploader(store, folder.path)))
        restore = self._restore = Restore(RemoteRun(store, self._excuse_wait), folder, self.checkpoints)
        resume = locations.resume and restore.in_folder(locations.resume)
        names_mirror, locations = resume != locations.resume, locations._replace(resume=resume)
        restore.run(locations.resume)
        mirror = store.url if restore.tentative else None
        start = find_start_point(folder, self.checkpoints, locations, self._named, mirror)
        restore.check_belongs_to(start.lineage.run)
        start = replace(start, unasked_mirror=mirror) if mirror and not names_mirror else start
        if start.in_place and start.checkpoint and start.checkpoint.step in restore.steps:
            return replace(start, path=f"{store.url}/checkpoints/{step_name(start.checkpoint.step)}")
        return start

    def _refuse_newer_work_elsewhere(self) -> None:
        """If `--out` is on each host's own disk, a restart may make another host rank 0."""
        group = self._process.group
        newest = group.all_gather(-1 if group.info.local_rank else max(self.checkpoints.steps(), default=-1))
        if (step := max(newest)) > newest[0]:
            raise StokerError(
                f"rank {newest.index(step)}'s host has step {step} in {self._locations.out}, but rank 0's "
                "has not, and only rank 0 reads the run. Put --out on a shared disk, or keep each host's "
                "rank with torchrun's --node-rank; if that folder holds another run, move it away"
            )

    def _delete_downloads(self) -> None:
        self._named.delete_download()
        if self._restore:
            self._restore.undo()

    def _wait_after_failure(self, _: list[str]) -> None:
        if self._process.failure.restarts:  # the next start uploads what is missing
            return
        if problem := self._wait_for_mirror(ONE_TRY_SECONDS, retry=False):
            log.error(problem)

    def _wait_for_mirror(
        self, seconds: float, retry: bool, interrupted: Callable[[], bool] = lambda: False
    ) -> str | None:
        """Returns what the mirror lacks afterwards, if anything."""
        if not (self._uploader and self._awaits_mirror):
            return None
        self._awaits_mirror, url, announced = False, self._uploader.status().url, False

        def goes_on(waited: float) -> bool:
            nonlocal announced
            self._excuse_wait()
            if waited > _QUIET_SECONDS and not announced:
                announced = True
                log.info(f"waiting up to {seconds:.0f} s for the mirror {url}")
            return not interrupted()

        done, status = self._uploader.wait(seconds, goes_on, retry), self._uploader.status()
        if status.lag_seconds:
            has = "" if status.step is None else f" (its newest is step {status.step})"
            lacks = f"THE LAST CHECKPOINT IS NOT IN THE MIRROR {url}{has}"
        elif status.step is None:  # the run has failed before its first save
            return None
        elif done:
            log.info(f"step {status.step} is in the mirror {url}")
            return None
        else:
            lacks = f"the mirror {url} has step {status.step}, but not all earlier checkpoints and metrics"
        cut_short = "the wait was interrupted" if interrupted() else f"copying took over {seconds:.0f} s"
        why = (status.error or cut_short).removeprefix(f"{url}: ")
        cure = "" if self._uploader.is_refused else "; to complete the mirror, give the same command again"
        return f"{lacks}: {why}. Keep {self._locations.out}{cure}"


def _refuse_restart_after_unmirrored(folder: RunFolder) -> None:
    """torchrun starts its ranks again after any failure, and each time they would wait for the mirror.

    A run that a signal has stopped goes on, since that is how torchrun changes the number of machines.
    """
    status = read_status(folder.path)
    if status.get("state") == "unmirrored" and not (status["stopped_by"] or "").startswith("SIG"):
        ended = monotonic() - (time() - status["updated"])
        if command_start() < ended < process_start(os.getpid()):
            raise StokerError(
                f"the run in {folder.path} has already ended, with an incomplete mirror, and is not restarted"
            )
