"""Stopping is a decision of all the ranks, taken between steps."""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType

import torch.distributed as dist

from loader_workers.errors import Starved
from trainer.group import Group
from trainer.watch import Watch

_READY, _WAITING, _STARVED, _SIGNALLED = range(4)
_SIGNALS = signal.SIGTERM, signal.SIGINT


class Stopped(Exception):
    """Raised on every rank at the same point, where the run's state is whole and can be saved."""

    def __init__(self, reason: str, signal_number: int = 0) -> None:
        super().__init__(reason)
        self.signal_number = signal_number


class Stop:
    def __init__(self, group: Group) -> None:
        self.signal_number = 0
        self._group = group
        self._early: Callable[[], int] | None = None
        self._may_leave = False

    def listen(self, watch: Watch) -> None:
        for number in _SIGNALS:
            signal.signal(number, self._signalled)
        if self._group.size > 1:
            # The handler cannot run while this thread is in a collective, but the pipe is written at once.
            pipe = os.pipe()
            for end in pipe:
                os.set_blocking(end, False)
            signal.set_wakeup_fd(pipe[1], warn_on_full_buffer=False)
            watch.on_tick.append(partial(self._relay, pipe[0]))

    def check(self) -> None:
        """End a wait or a pass over the data, if asked to stop. A step that has begun must finish."""
        if self.signal_number and self._may_leave:
            raise Starved("asked to stop")

    def vote_early(self, ready: bool, send: Callable[[int], Callable[[], int]]) -> None:
        """Say now whether the next step may begin. `send` may find the votes' sum, or the largest."""
        self._early = send(_READY if ready and not self.signal_number else _WAITING)

    def all_ready(self) -> bool:
        early, self._early = self._early, None
        return early is not None and early() == _READY

    def together(self, work: Callable[[], object]) -> None:
        """Do work that waits for loaders. Raises `Stopped` if any rank is starved or signalled."""
        reason, outer, self._may_leave = "", self._may_leave, True
        try:
            work()
        except Starved as error:
            reason = str(error)
        finally:
            self._may_leave = outer
        vote = _SIGNALLED + self.signal_number if self.signal_number else _STARVED if reason else _READY
        verdict = self._group.largest(vote)()
        if verdict >= _SIGNALLED:
            raise Stopped(signal.Signals(verdict - _SIGNALLED).name, verdict - _SIGNALLED)
        if verdict == _STARVED:
            raise Stopped(next(filter(None, self._group.gather(reason))))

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
