"""Tries a data set's example again. `loader_workers.store.retries` says which errors pass."""

import threading
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import TypeVar

from loader_workers.credentials import hide
from loader_workers.randomness.global_rng import restore_states, save_states
from loader_workers.store.retries import EXAMPLE_PAUSES_SECONDS, asked_seconds, is_transient
from loader_workers.store.throttling import Patience, wait_until

_Result = TypeVar("_Result")


class Retries:
    """The retries of one permit."""

    def __init__(self, on_progress: Callable[[], object]) -> None:
        self.lines: list[str] = []
        """One for each error that was retried."""
        self._on_progress = on_progress
        self._tries = Counter[str]()
        self._patience = defaultdict[str, Patience](Patience)

    def allow(self, error: BaseException, what: str) -> bool:
        """Whether to try `what` again after this error. If so, it has paused."""
        if asked := asked_seconds(error):
            if (seconds := self._patience[what].next_pause(asked)) is None:
                return False
            self._note(error, what)
            return wait_until(time.monotonic() + seconds, threading.Event())
        transient = is_transient(error)
        if self._tries[what] == len(EXAMPLE_PAUSES_SECONDS) or not (transient or _may_be_transient(error)):
            return False
        self._note(error, what)
        if transient:
            time.sleep(EXAMPLE_PAUSES_SECONDS[self._tries[what]])
            self._on_progress()
        self._tries[what] += 1
        return True

    def call(self, work: Callable[[], _Result], what: str) -> _Result:
        """Each try starts with the global random generators as they were before the first."""
        states = save_states()
        while True:
            try:
                return work()
            except Exception as error:
                if not self.allow(error, what):
                    raise
            restore_states(states)

    def _note(self, error: BaseException, what: str) -> None:
        self.lines.append(" ".join(hide(f"{what}: {type(error).__name__}: {error}").split())[:300])
        self._on_progress()


def _may_be_transient(error: BaseException) -> bool:
    """A bare `OSError` does not tell, so it is retried with no pause. From Pillow it means a damaged file."""
    if type(error) is not OSError or error.errno is not None:
        return False
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return not (frames and frames[-1].f_globals.get("__name__", "").startswith("PIL."))
