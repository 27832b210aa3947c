"""The survivors of a lost rank save the last whole step. They cannot rely on collectives or on the store."""

import logging
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from loader_workers.errors import StokerError, explain
from trainer.mirror.download import RemoteRun
from trainer.mirror.folder import MirrorFolder
from trainer.mirror.store_process import StoreProcess
from trainer.mirror.uploader import Uploader
from trainer.options import RunOptions
from trainer.periodic.checkpointer import Checkpointer
from trainer.periodic.tasks import PeriodicTasks
from trainer.ranks.failure import Cause
from trainer.ranks.parent_link import ParentLink
from trainer.ranks.rank import Rank
from trainer.ranks.roll_call import Offer, RollCall
from trainer.ranks.watchdog import STARTUP_SECONDS
from trainer.recovery.whole_step import NotWhole
from trainer.storage.checkpoint_folder import CheckpointFolder
from trainer.storage.checkpoint_writer import CheckpointWriter
from trainer.storage.records import LOG, amend_status, dated
from trainer.storage.run_folder import RunFolder

log = logging.getLogger("stoker")

UNRECORDED = "unrecorded"
"""The part that only a survivor's checkpoint has. See `PeriodicTasks.unrecorded`."""
_POLL_SECONDS = 0.005


class Rescue:
    """The survivors take the folder's lock in turn, rank 0 first, and each writes unless its step is there.

    So a survivor that dies as it writes is followed by the next.
    """

    def __init__(
        self,
        restore: Callable[[], str],
        parent: ParentLink,
        checkpointer: Checkpointer,
        tasks: PeriodicTasks,
        rank: Rank,
        options: RunOptions,
        folder: RunFolder | None,
        writer: CheckpointWriter | None,
    ) -> None:
        """This is a collective. `restore` is as `WholeStep.restore`. Only rank 0 has a `folder`."""
        assert options.out
        self._parent = parent
        self._restore, self._checkpointer, self._tasks, self._rank = restore, checkpointer, tasks, rank
        self._options, self._writer, self._first_step = options, writer, rank.progress.step
        self._folder = folder or RunFolder(options.out.absolute())
        self._start = rank.group.broadcast(folder and folder.ownership.start)
        sees_folder = rank.group.all_gather(self._folder.ownership.join(self._start))
        self._first_outsider = sees_folder.index(False) if False in sees_folder else None

    def offer(self, is_still: bool) -> Offer:
        self._rank.group.is_alone = is_still
        sees_folder = self._folder.ownership.join(self._start)
        try:
            if not is_still:
                raise NotWhole("the survivors could not be interrupted")
            return Offer(self._rank.progress.step, self._restore(), sees_folder)
        except Exception as error:
            self._note_obstacle(str(error) if isinstance(error, NotWhole) else explain(error))
            return Offer(sees_folder=sees_folder)

    def save_whole_step(self, roll: RollCall, cause: Cause) -> None:
        mine = roll.offers[self._rank.group.rank]
        try:
            if self._writer:
                self._writer.settle()
                if roll.missing and self._options.checkpoint.sharded:  # the copy lacks that rank's shards
                    self._writer.drop_held()
            if mine.step is None or mine.step == self._first_step or self._is_disputed(roll):
                return
            if mine.sees_folder:
                self._save_in_folder(roll, cause)
            elif self._options.mirror and self._rank.group.rank == self._uploading_rank(roll):
                self._save_in_mirror(self._options.mirror)
            elif not any(offer.sees_folder for offer in roll.offers.values()):
                self._note_obstacle("no survivor could reach the run's folder")
        except Exception as error:
            self._note_obstacle(f"saving failed: {explain(error)}")
            log.warning(f"warning: step {mine.step} was not saved: {explain(error)}")

    def save_held_copy(self, cause: Cause) -> None:
        if self._writer:
            # A checkpoint would keep a job that fails at once from being corrected in the same folder.
            if cause is Cause.ERROR and self._checkpointer.holds_little_work:
                self._writer.drop_held()
            self._writer.write_after_failure()

    def _note_obstacle(self, why: str) -> None:
        """If steps are lost, the new ranks say why."""
        self._parent.note(obstacle=why)

    def _is_disputed(self, roll: RollCall) -> bool:
        """Whether two survivors differ at one step. Their gradients have then reached all ranks."""
        states = {(offer.step, offer.checksum) for offer in roll.offers.values() if offer.step is not None}
        is_disputed = len(states) > len({step for step, _ in states})
        if is_disputed:
            self._note_obstacle("the survivors' replicas differed")
        return is_disputed

    def _uploading_rank(self, roll: RollCall) -> int | None:
        """One rank may write to the mirror, and only if no survivor can reach the run's folder."""
        if any(offer.sees_folder for offer in roll.offers.values()):
            return None
        return roll.first_whole if roll.has_store else self._first_outsider

    def _save_in_folder(self, roll: RollCall, cause: Cause) -> None:
        rank, writer, ownership = self._rank.group.rank, self._writer, self._folder.ownership
        with ExitStack() as stack:
            if rank or not writer:
                stack.callback(ownership.unlock)
                if cause is Cause.STALL and 0 in roll.missing:  # a stuck rank 0 keeps the lock for ever
                    has_turn = rank == roll.first_whole
                else:
                    has_turn = self._takes_lock()
                if not has_turn:
                    return
                writer = CheckpointWriter(
                    CheckpointFolder(self._folder.path / "checkpoints", ownership.check)
                )
            if self._is_needed(writer.folder.steps()):
                self._write(writer, self._checkpointer.keep if self._tasks.may_prune else None)
                step = self._rank.progress.step
                log.warning(said := f"saved step {step} in {writer.folder.path}")
                if rank:
                    self._folder.append(LOG, dated(f"rank {rank}: {said}"))
                    amend_status(self._folder.path, step=step, checkpoint_step=step)

    def _takes_lock(self) -> bool:
        deadline = time.monotonic() + STARTUP_SECONDS
        while True:
            self._folder.ownership.check()
            with suppress(StokerError):
                self._folder.ownership.lock()
                return True
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)

    def _save_in_mirror(self, url: str) -> None:
        with ExitStack() as stack:
            self._folder.path.mkdir(parents=True, exist_ok=True)
            scratch = Path(stack.enter_context(TemporaryDirectory(prefix=".partial-", dir=self._folder.path)))
            uploader = stack.enter_context(closing(Uploader(store := StoreProcess(url), scratch)))
            mirrored = RemoteRun(store, lambda: None).call(MirrorFolder.contents).live()
            if not self._is_needed([saved.step for saved in mirrored]):
                return
            (scratch / "checkpoints").mkdir()
            run = self._write(CheckpointWriter(CheckpointFolder(scratch / "checkpoints")), keep=None)
            uploader.start(run, in_place=True)
            uploader.wait(self._options.mirror_wait_seconds, lambda _: True, retry=False)
            if (status := uploader.status()).lag_seconds:
                raise StokerError(status.error or f"copying it to the mirror {url} took too long")
            log.warning(f"saved step {status.step} in the mirror {url}")

    def _is_needed(self, saved_steps: Collection[int]) -> bool:
        """If the best checkpoint or a milestone died with rank 0, the run must go back to make it again."""
        step, newest = self._rank.progress.step, max(saved_steps, default=-1)
        if lost := [one for one in self._checkpointer.irreplaceable if newest < one < step]:
            self._note_obstacle(f"the checkpoint of step {lost[0]} must be kept, and was not yet written")
        return step > newest and not lost

    def _write(self, writer: CheckpointWriter, keep: int | None) -> str:
        """Returns the run's name."""
        self._rank.requests.agree()  # so that this rank's `run.stop()` in the last whole step counts
        unrecorded = {UNRECORDED: self._tasks.unrecorded()}
        files, metadata = self._checkpointer.files_of_one_rank(self._tasks.position(), unrecorded)
        writer.write_alone(files, metadata, keep)
        return metadata["lineage"]["run"]
