"""Graceful stops, on a signal or with no batch to be had. The ranks vote, and all stop at one step."""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType

import torch.distributed as dist

from loader_workers.errors import Starved
from trainer.ranks.group import Group
from trainer.ranks.watchdog import Watchdog

_READY, _WAITING, _STARVED, _SIGNALLED = range(4)
_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP


class Stopped(Exception):
    """Raised on every rank at the same point, where the run's state is consistent and can be saved."""

    def __init__(self, reason: str, signal_number: int = 0) -> None:
        super().__init__(reason)
        self.signal_number = signal_number


class Stopper:
    def __init__(self, group: Group) -> None:
        self.signal_number = 0
        self._group = group
        self._early_vote: Callable[[], int] | None = None
        self._interruptible = False

    def listen(self, watchdog: Watchdog) -> None:
        for number in _SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) == signal.SIG_DFL:  # and not under nohup
                signal.signal(number, self._signalled)
        if self._group.size > 1:
            # Python's handler cannot run while this thread is in a collective, but the wakeup pipe is
            # written at once, and the watchdog's thread reads it.
            pipe = os.pipe()
            for end in pipe:
                os.set_blocking(end, False)
            signal.set_wakeup_fd(pipe[1], warn_on_full_buffer=False)
            watchdog.on_tick.append(partial(self._relay, pipe[0]))

    def check(self) -> None:
        """End a wait or a pass over the data, if asked to stop. A step that has begun must finish."""
        if self.signal_number and self._interruptible:
            raise Starved("asked to stop")

    def vote_early(self, ready: bool, send: Callable[[int], Callable[[], int]]) -> None:
        """Vote during this step on whether the next may begin. `send` reduces the votes, by sum or by max."""
        self._early_vote = send(_READY if ready and not self.signal_number else _WAITING)

    def all_ready(self) -> bool:
        """Whether there was an early vote, and every rank was ready."""
        early, self._early_vote = self._early_vote, None
        return early is not None and early() == _READY

    def wait_together(self, work: Callable[[], object]) -> None:
        """Do work that waits for loaders. Raises `Stopped` if any rank is starved or signalled."""
        reason, outer, self._interruptible = "", self._interruptible, True
        try:
            work()
        except Starved as error:
            reason = str(error)
        finally:
            self._interruptible = outer
        vote = _SIGNALLED + self.signal_number if self.signal_number else _STARVED if reason else _READY
        result = self._group.max_async(vote)()
        if result >= _SIGNALLED:
            raise Stopped(signal.Signals(result - _SIGNALLED).name, result - _SIGNALLED)
        if result == _STARVED:
            raise Stopped(next(filter(None, self._group.all_gather(reason))))

    def _relay(self, pipe: int, store: dist.Store) -> None:
        """Pass a signal on to ranks that did not get it, and may be waiting for batches that never come."""
        with suppress(BlockingIOError):
            for number in set(os.read(pipe, 4096)).intersection(_SIGNALS):
                store.set("signal", str(number))
        if not self.signal_number and store.check(["signal"]):
            self.signal_number = int(store.get("signal"))

    def _signalled(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)  # a second Ctrl-C does not wait
        self.signal_number = number
