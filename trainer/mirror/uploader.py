"""Rank 0's thread that has the store process update the mirror after each save, and again after a failure."""

import logging
import secrets
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

from loader_workers.errors import StokerError, explain
from trainer.mirror.errors import NoAnswer, Refused
from trainer.mirror.folder import Speed
from trainer.mirror.holding import HELD
from trainer.mirror.store_process import TICK_SECONDS, StoreProcess
from trainer.mirror.update import RunStart, update

log = logging.getLogger("stoker")

SILENCE_SECONDS = 300.0
"""After this long with no progress, an upload begins again on new connections."""
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 30.0
_REQUESTS_IN_TURN = 20
"""About how many requests follow one another between a run's last save and its end."""
_LEAST_SECONDS = 1.0


@dataclass(frozen=True)
class MirrorStatus:
    url: str
    step: int | None
    """The step of the newest checkpoint that this start has put in the mirror, or found there."""
    lag_seconds: float
    """How long ago the run first saved something newer than the mirror has. 0 if it is up to date."""
    error: str | None
    """Why the last try failed."""
    complete: bool
    """The mirror has every checkpoint that it should, and nothing is left to copy."""


class Uploader:
    def __init__(self, store: StoreProcess, out: Path) -> None:
        self.speed = Speed()
        """As measured by the trial write at the start."""
        self._store, self._out = store, out.absolute()
        self._thread: threading.Thread | None = None
        self._changed = threading.Condition()
        self._asked = self._answered = self._failed = 0  # requests for an update are numbered
        self._unmirrored: list[tuple[int, float]] = []  # the number and time of each request for a save
        self._step: int | None = None
        self._error: Exception | None = None
        self._upload_seconds = 0.0
        self._has_claimed = self._closed = self._hurried = False

    def start(self, run: str, in_place: bool) -> None:
        start = RunStart(self._out, run, secrets.token_hex(8), in_place)
        if in_place:
            self.saved()
        self._thread = threading.Thread(target=self._run, args=[start], name="stoker-mirror", daemon=True)
        self._thread.start()

    def saved(self) -> None:
        """Ask for an update, since the folder has a new checkpoint."""
        with self._changed:
            self._asked += 1
            self._unmirrored.append((self._asked, monotonic()))
            self._changed.notify_all()

    def status(self) -> MirrorStatus:
        with self._changed:
            lag = monotonic() - self._unmirrored[0][1] if self._unmirrored else 0.0
            error = explain(self._error) if self._error else None
            return MirrorStatus(self._store.url, self._step, lag, error, self._answered == self._asked)

    @property
    def is_refused(self) -> bool:
        """Whether the mirror must not be written to, so that trying again cannot help."""
        return isinstance(self._error, Refused)

    def seconds_to_upload(self, size_bytes: int, frozen_bytes: int, seconds_to_write: float) -> float:
        """An estimate for one more checkpoint, after any upload under way. It is 0 for a failing store."""
        if self._error:
            return 0.0
        size_bytes += frozen_bytes if self._step is None else 0  # sent with the first checkpoint
        # Verifying the files takes about as long as writing them did.
        each = self._upload_seconds or size_bytes * self.speed.seconds_per_byte + seconds_to_write
        requests = max(_LEAST_SECONDS, _REQUESTS_IN_TURN * self.speed.seconds_per_request)
        return each * (1 + (self._answered < self._asked)) + requests

    def wait(self, seconds: float, goes_on: Callable[[float], bool], retry: bool = True) -> bool:
        """Returns whether the mirror is up to date. `goes_on` is asked often, with the seconds so far."""
        began = monotonic()
        with self._changed:
            self._asked += 1  # for the last metrics
            asked, self._hurried = self._asked, True
            self._changed.notify_all()
            while self._thread and self._answered < asked and (waited := monotonic() - began) < seconds:
                is_futile = self._failed >= asked and (not retry or self.is_refused)
                if is_futile or not goes_on(waited):
                    break
                self._changed.wait(min(TICK_SECONDS, seconds - waited))
            return self._answered >= asked

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._store.interrupt()
        if self._thread:
            self._thread.join()
        self._store.close()
        if self._thread:  # otherwise the folder may be another run's
            shutil.rmtree(self._out / "checkpoints" / HELD, ignore_errors=True)

    def _run(self, start: RunStart) -> None:
        pause, silence = 0.0, SILENCE_SECONDS
        while asked := self._next_request(pause):
            try:
                self._update(asked, silence, start)
                pause = 0.0
            except Exception as error:
                pause = min(max(2 * pause, _FIRST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
                if isinstance(error, NoAnswer):  # a store that is only slow must get through in the end
                    silence *= 2
                self._note_failure(asked, error)

    def _next_request(self, pause: float) -> int | None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._hurried, pause)
            self._changed.wait_for(lambda: self._closed or self._answered < self._asked)
            self._hurried = False
            return None if self._closed else self._asked

    def _update(self, asked: int, silence: float, start: RunStart) -> None:
        def on_news(news: dict[str, Any]) -> None:
            self._has_claimed |= "claimed" in news
            if "warning" in news:
                _warn(news["warning"])
            if "step" in news:
                with self._changed:
                    self._step, self._upload_seconds = news["step"], news.get("seconds", self._upload_seconds)
                    self._unmirrored = [one for one in self._unmirrored if one[0] > asked]

        done = self._store.call(partial(update, start=start, has_claimed=self._has_claimed), silence, on_news)
        if self._error:
            with suppress(StokerError):
                log.info(f"the mirror {self._store.url} works again")
        with self._changed:
            self._error = None
            if done:
                self._answered = asked
            self._changed.notify_all()

    def _note_failure(self, asked: int, error: Exception) -> None:
        if not self._closed and type(error) is not type(self._error):
            _warn(f"checkpoints are not reaching the mirror, and training goes on: {explain(error)}")
        with self._changed:
            if not self._closed:
                self._error, self._failed = error, asked
            self._changed.notify_all()


def _warn(message: str) -> None:
    with suppress(StokerError):  # train.log is on a full disk, which the run will find out by itself
        log.warning(f"warning: {message}")
