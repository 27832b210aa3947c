"""Obeys SIGUSR1, `stoker save` and `stoker stop`. The commands leave a file in the run's folder."""

import signal
from contextlib import suppress
from pathlib import Path

from loader_workers import StokerError
from trainer.ranks.rank import Rank
from trainer.ranks.requests import RunRequest
from trainer.ranks.training_thread import in_main_thread
from trainer.reporting.status import RunStatus
from trainer.storage.records import SAVE_REQUEST, STOP_REQUEST


def save_on_sigusr1(rank: Rank) -> None:
    """Unless the job, or the program that calls `fit`, has its own use for the signal."""
    if in_main_thread() and signal.getsignal(signal.SIGUSR1) in (signal.SIG_DFL, signal.SIG_IGN):
        signal.signal(signal.SIGUSR1, lambda *_: rank.requests.from_outside.add(RunRequest.SAVE))


class RequestFiles:
    """Only rank 0 has this."""

    def __init__(self, folder: Path, rank: Rank, status: RunStatus, command_began: float) -> None:
        """A request that is older than the command was meant for an earlier command."""
        self._save, self._stop = folder / SAVE_REQUEST, folder / STOP_REQUEST
        self._rank, self._status = rank, status
        self._step_to_save: int | None = None
        for request in self._save, self._stop:
            with suppress(FileNotFoundError):
                if request.stat().st_mtime < command_began:
                    request.unlink()

    def check(self) -> None:
        """The watchdog's thread calls this."""
        with suppress(OSError, StokerError):
            if self._stop.exists():
                self._rank.stopper.ask()
            if self._save.exists():
                self._serve_save()

    def clear(self) -> None:
        """The run has ended with a checkpoint, which is all that either request asks for."""
        for request in self._save, self._stop:
            request.unlink(missing_ok=True)

    def _serve_save(self) -> None:
        is_new, saved = self._step_to_save is None, self._status.latest_checkpoint
        wanted = self._step_to_save = (
            self._rank.progress.step if self._step_to_save is None else self._step_to_save
        )
        if saved and saved[0] >= wanted:
            self._status.write()
            self._save.unlink()
            self._step_to_save = None
        elif is_new:
            self._rank.requests.from_outside.add(RunRequest.SAVE)
