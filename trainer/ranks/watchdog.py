"""A thread that notices a failure elsewhere, a lost rank or a stall, whatever the training thread does."""

import itertools
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

from trainer.ranks.failure import Cause, Failure
from trainer.ranks.parent_link import ParentLink
from trainer.ranks.peer_monitor import PeerMonitor
from trainer.ranks.rendezvous import RankInfo, Rendezvous
from trainer.ranks.store_line import StoreSilent

log = logging.getLogger("stoker")

STARTUP_SECONDS = 600.0
CLEAN_UP_SECONDS = 20
TICK_SECONDS = 0.5
_ORPHAN_SECONDS = 3.0
"""If torchrun has died, a rank that is idle for this long is not waited for to finish its step."""
_STACK_FRAMES = 12
_DEBUGGERS = ("bdb", "_pydevd_bundle")  # of pdb and its kin; of PyCharm and VS Code


class Watchdog:
    def __init__(
        self, info: RankInfo, rendezvous: Rendezvous, parent: ParentLink, embedded: bool = False
    ) -> None:
        """The training thread makes this. If `embedded`, a failure ends only that thread's command."""
        self.limit_seconds = STARTUP_SECONDS
        self.failure = Failure(info, rendezvous, parent, prints=not embedded)
        self.store = rendezvous.line
        self.store_is_silent = False
        self.on_tick: list[Callable[[], None]] = []
        """Called from the watchdog's thread. They may use `store`."""
        self.peers: PeerMonitor | None = None
        self._info, self._rendezvous, self._parent, self._embedded = info, rendezvous, parent, embedded
        self._activity, self._heartbeats, self._waiting_for_data = "starting", 0, False
        self._idle_seconds, self._seen_heartbeats, self._seen_data_waits = 0.0, 0, 0
        self._woken, self._closed = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="stoker-watchdog", daemon=True)
        self._thread.start()

    def heartbeat(self, activity: str) -> None:
        """Record progress, and what a stall report should say that this rank is doing."""
        if self.failure.messages is not None:
            self.failure.check()
        self._activity = activity
        self._heartbeats += 1

    def waiting_for_data(self) -> None:
        """This rank waits for loaders. That wait has its own deadline, so no rank counts it as a stall."""
        self._waiting_for_data = True

    def wake(self) -> None:
        self._woken.set()

    def end(self, message: str | None, cause: Cause = Cause.ERROR) -> None:
        """Called from the watchdog's thread: fail, and end this rank wherever its training thread is."""
        thread = self.failure.thread
        if not self.failure.handle(message, cause, secondary=True) or thread.has_left:
            return  # the training thread ends the rank
        if self._embedded:
            if thread.stop(CLEAN_UP_SECONDS) or self._info.size == 1:
                return
            # Its launcher would wait for ever.
            print(
                "error: the run has failed, and this rank cannot be interrupted", file=sys.stderr, flush=True
            )
        sys.stdout.flush()
        os._exit(1)

    def close(self) -> None:
        self._closed = True
        self.wake()
        self._thread.join()
        self.store.close()

    def _run(self) -> None:
        while self._pause(TICK_SECONDS):
            try:
                self._tick()
            except RuntimeError as error:
                # The store's host may only have finished first. An orphan can stop without the store.
                if self._pause(2 * TICK_SECONDS) and not self._parent.cells.is_orphaned:
                    why = str(error).splitlines()[0]
                    self.end(f"lost contact with torchrun's store: {why}", Cause.LOST_RANK)

    def _pause(self, seconds: float) -> bool:
        """Returns whether there is still a run to watch."""
        if self.failure.messages is None and not self._closed:
            self._woken.wait(seconds)
            self._woken.clear()
        return self.failure.messages is None and not self._closed

    def _tick(self) -> None:
        if self._parent.cells.is_orphaned and self._idle_seconds > _ORPHAN_SECONDS:
            return self.end("lost contact with torchrun", Cause.LOST_RANK)
        # A failure that another rank has posted counts before this one.
        if self.peers and (rank := self.peers.lost_rank) is not None:
            return self.end(f"lost contact with {self.failure.name([rank])}", Cause.LOST_RANK)
        for callback in self._count_idle_time, *self.on_tick:
            with suppress(StoreSilent):
                callback()
        try:
            self._look_in_store()
            self.store_is_silent = False
        except StoreSilent:
            if not (self.store_is_silent or self._info.local_rank):
                log.warning(f"warning: torchrun's store on {os.environ['MASTER_ADDR']} does not answer")
            self.store_is_silent = True
        if self._idle_seconds > self.limit_seconds:
            self.end(self._stall(), Cause.STALL)

    def _count_idle_time(self) -> None:
        """In ticks, so that time for which the whole run was suspended does not count."""
        excused = self._waiting_for_data or bool(
            self._idle_seconds and _is_in_debugger(self.failure.thread.frame)
        )
        is_idle = not excused and self._heartbeats == self._seen_heartbeats
        self._waiting_for_data, self._seen_heartbeats = False, self._heartbeats
        self._idle_seconds = self._idle_seconds + TICK_SECONDS if is_idle else 0.0
        if (data_waits := self.store.add("data_waits", int(excused))) != self._seen_data_waits:
            self._idle_seconds, self._seen_data_waits = 0.0, data_waits

    def _look_in_store(self) -> None:
        if self.failure.is_posted():
            return self.end(None)
        if self.store.check(["stalled"]):
            return self.end(self._stall(), Cause.STALL)
        # Once this rank has finished, a new name is that rank's next `fit`.
        replaced = self._rendezvous.replaced({0, (self._info.rank + 1) % self._info.size})
        if replaced and not (self.peers and self.peers.expecting_exit):
            self.end(f"rank {replaced[0]} was started again, so its old peers end too", Cause.LOST_RANK)

    def _stall(self) -> str:
        """Collect what every rank is doing. A rank that does not answer is the likely cause."""
        stack = "".join(traceback.format_stack(self.failure.thread.frame, _STACK_FRAMES)).rstrip()
        reports = [f"rank {rank} is frozen or cut off" for rank in range(self._info.size)]
        reports[self._info.rank] = f"rank {self._info.rank} is {self._activity}:\n{stack}"
        keys = [f"stack/{rank}" for rank in range(self._info.size)]
        with suppress(RuntimeError):
            self.store.set(keys[self._info.rank], reports[self._info.rank].encode(errors="replace"))
            self.store.set("stalled", "")
            for _ in range(10):
                if not self.store.check(keys):
                    time.sleep(TICK_SECONDS)
            for rank, key in enumerate(keys):
                if self.store.check([key]):
                    reports[rank] = self.store.get(key).decode()
        return "\n".join(
            [f"the run stalled for {self.limit_seconds:g} s (--stall_timeout_seconds)", *reports]
        )


def _is_in_debugger(innermost: FrameType) -> bool:
    modules = (frame.f_globals.get("__name__") or "" for frame, _ in traceback.walk_stack(innermost))
    # A debugger that only launched the program is further out than any of Stoker's frames.
    inner = itertools.takewhile(lambda name: not name.startswith("trainer.startup"), modules)
    return any(name.partition(".")[0] in _DEBUGGERS for name in inner)
