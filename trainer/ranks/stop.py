"""Graceful stops: on a signal, near the time limit, with no batch to be had, or on request.

All ranks stop together.
"""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from types import FrameType
from typing import Any

from loader_workers.errors import Starved
from trainer.ranks.group import Group
from trainer.ranks.store_line import StoreLine
from trainer.ranks.time_limit import TimeLimit
from trainer.ranks.watchdog import Watchdog

_READY, _WAITING, _STARVED, _OUT_OF_TIME, _ASKED, _SIGNALLED = range(6)
"""The votes, of which the largest counts. A signal's number is added to `_SIGNALLED`."""
STOP_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP
TIME_LIMIT = "--time_limit"


class Stopped(Exception):
    """Raised on every rank at the same point, where the run's state is consistent and can be saved."""

    def __init__(self, reason: str, signal_number: int = 0, failed: bool = True) -> None:
        super().__init__(reason)
        self.signal_number, self.failed = signal_number, failed


class Stopper:
    def __init__(self, group: Group) -> None:
        self.time_limit: TimeLimit | None = None
        self._group = group
        self._wish = _READY  # unless this rank has been signalled or is out of time
        self._early_vote: Callable[[], int] | None = None
        self._early_result = _WAITING
        self._interruptible = False

    def listen(self, watchdog: Watchdog, cleanup: ExitStack, on_second_interrupt: Any) -> None:
        """`on_second_interrupt` is the handler for another Ctrl-C, which does not wait for a save."""
        if self._group.size > 1:
            watchdog.on_tick.append(partial(self._relay, watchdog.store))
        if threading.current_thread() is not threading.main_thread():  # which alone may set handlers
            return
        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) == signal.SIG_DFL:  # and not under nohup
                signal.signal(number, partial(self._signalled, on_second_interrupt))
        if self._group.size > 1:
            # Python's handler cannot run while this thread is in a collective, but the wakeup pipe is
            # written at once, and the watchdog's thread reads it.
            pipe = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            for end in pipe:
                cleanup.callback(os.close, end)
            cleanup.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(pipe[1], warn_on_full_buffer=False))
            watchdog.on_tick.insert(0, partial(self._read_signals, pipe[0]))

    def ask(self) -> None:
        """For `stoker stop`. Any thread may call this."""
        if self._wish < _ASKED:
            self._wish = _ASKED

    @property
    def is_signalled(self) -> bool:
        return self._wish >= _SIGNALLED

    def wants_to_stop(self) -> bool:
        """This also looks at the clock. Call it only where `wait_together` follows, or is under way."""
        if self.time_limit and not self._wish:
            self.time_limit.note_chance_to_stop()
            if self.time_limit.is_near():
                self._wish = max(self._wish, _OUT_OF_TIME)  # a signal may have just come
        return bool(self._wish)

    def check(self) -> None:
        """End a wait or a pass over the data, if asked to stop. A step that has begun must finish."""
        if self._interruptible and self.wants_to_stop():
            raise Starved("asked to stop")

    def vote_early(self, ready: bool, send: Callable[[int], Callable[[], int]]) -> None:
        """Vote during this step on whether the next may begin. `send` reduces the votes, by sum or by max."""
        ready = ready and not self._wish and not (self.time_limit and self.time_limit.is_near(chances=2))
        self._early_vote = send(_READY if ready else _WAITING)

    def all_ready(self) -> bool:
        """Whether there was an early vote, and every rank was ready."""
        if early := self._early_vote:
            self._early_vote, self._early_result = None, early()
        return self._early_result == _READY

    def begin_step(self) -> None:
        self._early_vote, self._early_result = None, _WAITING
        if self.time_limit:
            self.time_limit.note_chance_to_stop()
            self.time_limit.begin_step()

    def wait_together(self, work: Callable[[], object]) -> None:
        """Do work that waits for loaders. Raises `Stopped` if any rank is starved or wants to stop."""
        reason, outer, self._interruptible = "", self._interruptible, True
        try:
            work()
        except Starved as error:
            reason = str(error)
        finally:
            self._interruptible = outer
        result = self._group.max_async(
            self._wish if self.wants_to_stop() else _STARVED if reason else _READY
        )()
        if result >= _SIGNALLED:
            raise Stopped(signal.Signals(result - _SIGNALLED).name, result - _SIGNALLED, failed=False)
        if result == _OUT_OF_TIME:
            raise Stopped(TIME_LIMIT, failed=False)
        if result == _ASKED:
            raise Stopped("stoker stop", failed=False)
        if result == _STARVED:
            raise Stopped(next(filter(None, self._group.all_gather(reason))))

    @property
    def interrupted(self) -> bool:
        """Whether Ctrl-C is the latest signal that this rank knows of."""
        return self._wish == _SIGNALLED + signal.SIGINT

    def signal_received(self) -> int:
        """The signal that any rank has received, however late, or else 0. This is a collective."""
        return max(0, self._group.max_async(self._wish)() - _SIGNALLED)

    def _read_signals(self, pipe: int) -> None:
        with suppress(OSError):
            for number in set(os.read(pipe, 4096)).intersection(STOP_SIGNALS):
                self._wish = _SIGNALLED + number

    def _relay(self, store: StoreLine) -> None:
        """Pass a stop on to the other ranks, which may be waiting for batches that never come."""
        if self._wish:
            store.set("stop", str(self._wish))
        elif store.check(["stop"]):
            self._wish = max(int(store.get("stop")), self._wish)

    def _signalled(self, on_second_interrupt: Any, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            signal.signal(number, on_second_interrupt)
        self._wish = _SIGNALLED + number
