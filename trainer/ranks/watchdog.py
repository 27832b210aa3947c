"""Ends every rank when one fails or the run stalls, and prints the cause once."""

import itertools
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

import torch.distributed as dist

from loader_workers import StokerError
from trainer.ranks.group import Group
from trainer.ranks.rendezvous import RankInfo, Rendezvous

STARTUP_SECONDS = 600.0
_TICK_SECONDS = 0.5
_STACK_FRAMES = 12
_MISMATCH_SIGNS = ("the run stalled", "/gloo/transport/", "Timed out waiting")
"""Parts of the messages that ranks end with when their collectives do not match."""
_DEBUGGERS = ("bdb", "_pydevd_bundle")  # of pdb and its kin; of PyCharm and VS Code
_CLOSE_SECONDS = 2.0


class Watchdog:
    """A thread that ends this rank when another rank has failed, or when the run has stalled."""

    def __init__(
        self, info: RankInfo, rendezvous: Rendezvous, interrupt: Callable[[], object] | None = None
    ) -> None:
        """Given `interrupt`, the watchdog calls it in place of exiting, and the caller shows `messages`."""
        self.limit_seconds = STARTUP_SECONDS
        self.advice = ""
        """A likely cause, for the report of a stall or of a collective that gloo gave up."""
        self.messages: list[str] | None = None
        """Why the run has failed, if it has."""
        self.on_failure: list[Callable[[list[str]], None]] = []
        """Called with every rank's messages before this rank ends."""
        self.on_tick: list[Callable[[dist.Store], None]] = []
        """Called from the watchdog's thread, with its connection to the store."""
        self.peers: PeerMonitor | None = None
        self._info, self._rendezvous, self._interrupt = info, rendezvous, interrupt
        self._store: Any = rendezvous.watchdog_store
        self._activity, self._heartbeats, self._waiting_for_data = "starting", 0, False
        self._training_thread = threading.get_ident()
        self._ending = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="stoker-watchdog", daemon=True)
        self._thread.start()

    def heartbeat(self, activity: str) -> None:
        """Record progress, and what a stall report should say that this rank is doing."""
        if self.messages is not None:  # as in a thread that no signal can interrupt
            raise StokerError("\n".join(self.messages))
        self._activity = activity
        self._heartbeats += 1

    def waiting_for_data(self) -> None:
        """This rank waits for loaders. That wait has its own deadline, so no rank counts it as a stall."""
        self._waiting_for_data = True

    def fail(self, message: str | None, secondary: bool = False) -> bool:
        """The first rank to fail prints its message. Later ranks log their messages, unless `secondary`.

        Only a rank's first call counts, and returns True.
        """
        with self._ending:
            if self.messages is not None:
                return False
            self._closed.set()
            if message and self.advice and any(sign in message for sign in _MISMATCH_SIGNS):
                message += f"\n{self.advice}"
            first, messages = True, [message] if message else []
            with suppress(RuntimeError):  # the store may have died with its host
                first = self._store.add("failures", 1) == 1
                if message and (first or not secondary):
                    self._store.append("messages", message.encode(errors="replace") + b"\0")
                if self._info.rank == 0 or self._interrupt:
                    messages = self._store.get("messages").decode().split("\0")[:-1]
            self.messages = list(dict.fromkeys(messages))
            if first and message and not self._interrupt:
                print(f"error: {message}", file=sys.stderr, flush=True)
            for callback in self.on_failure:
                with suppress(Exception):  # as on a full disk; the message has been printed already
                    callback(self.messages)
            return True

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _run(self) -> None:
        seen, idle_seconds = None, 0.0
        while not self._closed.wait(_TICK_SECONDS):
            try:
                excused = self._waiting_for_data or (idle_seconds and _is_in_debugger(self._training_frame()))
                data_waits = self._store.add("data_waits", int(bool(excused)))
                self._waiting_for_data = False
                # Counted in ticks, so that time for which the whole run was suspended does not count.
                idle_seconds = idle_seconds + _TICK_SECONDS if seen == (self._heartbeats, data_waits) else 0.0
                seen = self._heartbeats, data_waits
                for callback in self.on_tick:
                    callback(self._store)
                # Read first, since a rank that fails posts its message before it exits.
                lost_rank = self.peers.lost_rank if self.peers else None
                if self._store.check(["messages"]):
                    return self.end(None)
                if lost_rank is not None:
                    return self.end(f"lost contact with rank {lost_rank}")
                if idle_seconds > self.limit_seconds or self._store.check(["stalled"]):
                    return self.end(self._stall())
                rank = self._rendezvous.restarted_neighbour()
                # Once this rank has finished, the new name is the rank's next `fit`.
                has_finished = self.peers and self.peers.expecting_exit
                if rank is not None and not has_finished:
                    self.end(f"rank {rank} was started again, so its old peers end too")
            except RuntimeError as error:
                if not self._closed.wait(2 * _TICK_SECONDS):
                    self.end(f"lost contact with torchrun's store: {str(error).splitlines()[0]}")

    def _stall(self) -> str:
        """Collect what every rank is doing. A rank that does not answer is the likely cause."""
        stack = "".join(traceback.format_stack(self._training_frame(), _STACK_FRAMES)).rstrip()
        self._store.set(f"stack/{self._info.rank}", f"rank {self._info.rank} is {self._activity}:\n{stack}")
        self._store.set("stalled", "")
        keys = [f"stack/{rank}" for rank in range(self._info.size)]
        for _ in range(10):
            if not self._store.check(keys):
                time.sleep(_TICK_SECONDS)
        reports = [
            self._store.get(key).decode() if self._store.check([key]) else f"rank {rank} is frozen or cut off"
            for rank, key in enumerate(keys)
        ]
        return "\n".join(
            [f"the run stalled for {self.limit_seconds:g} s (--stall_timeout_seconds)", *reports]
        )

    def end(self, message: str | None) -> None:
        """Called from the watchdog's thread: fail, and end this rank wherever its training thread is."""
        if not self.fail(message, secondary=True):
            return  # the training thread is already ending the run
        if self._interrupt:
            self._interrupt()
            return
        sys.stdout.flush()
        os._exit(1)

    def _training_frame(self) -> FrameType:
        return sys._current_frames()[self._training_thread]


def _is_in_debugger(innermost: FrameType) -> bool:
    modules = (frame.f_globals.get("__name__") or "" for frame, _ in traceback.walk_stack(innermost))
    # A debugger that only launched the program is further out than any of Stoker's frames.
    inner = itertools.takewhile(lambda name: not name.startswith("trainer.startup"), modules)
    return any(name.partition(".")[0] in _DEBUGGERS for name in inner)


class PeerMonitor:
    """Notices that the previous rank has died, by its closed connection, even from within a collective.

    NCCL does not: over NVLink or shared memory, its kernels wait for a dead rank for ever.
    """

    def __init__(self, group: Group) -> None:
        self.lost_rank: int | None = None
        self.expecting_exit = False
        self._group = group
        self._thread = threading.Thread(target=self._watch, name="stoker-peer-monitor", daemon=True)
        if group.size > 1:
            self._thread.start()

    def finish_together(self) -> None:
        """Wait until every rank has finished. From then on, any of them may exit."""
        self.expecting_exit = True
        self._group.barrier()

    def close(self) -> None:
        """Also closes the group, since a thread that woke during shutdown would abort the process."""
        self.expecting_exit = True
        if self._thread.is_alive():
            self._group.disconnect()
            self._thread.join(_CLOSE_SECONDS)

    def _watch(self) -> None:
        rank = (self._group.rank - 1) % self._group.size
        self._group.wait_for_disconnect(rank)
        if not self.expecting_exit:
            self.lost_rank = rank
