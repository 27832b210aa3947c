"""What a rank does once the run has failed: tell the other ranks, save what it can, and say why, once."""

import json
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import Enum, auto
from typing import Any, Protocol

from loader_workers import StokerError
from trainer.ranks.parent_link import ParentLink
from trainer.ranks.rendezvous import RankInfo, Rendezvous
from trainer.ranks.roll_call import Offer, RollCall
from trainer.ranks.training_thread import TrainingThread

LOCKSTEP_ADVICE = (
    "If the model or the loss calls a collective, as SyncBatchNorm does, give the Job lockstep=True."
)
_MISMATCH_SIGNS = ("the run stalled", "/gloo/transport/", "Timed out waiting")
"""Parts of the messages that ranks end with when their collectives do not match."""
_STOP_SECONDS = 10.0


class Cause(Enum):
    """The first rank to fail decides the cause for all ranks."""

    ERROR = auto()
    """A rank has raised. The run ends."""
    LOST_RANK = auto()
    """The survivors save the last whole step. If the lost rank is replaced, all ranks start again."""
    STALL = auto()
    """The ranks that can be interrupted save the last whole step, and the run ends."""
    REPLICAS_DIFFER = auto()
    """All ranks start again, from the newest copy of a state on which they agreed."""


class Rescuer(Protocol):
    def offer(self, is_still: bool) -> Offer:
        """`is_still` is whether the training thread has left the state alone."""

    def save_whole_step(self, roll: RollCall, cause: Cause) -> None: ...

    def save_held_copy(self, cause: Cause) -> None: ...


class Failure:
    def __init__(self, info: RankInfo, rendezvous: Rendezvous, parent: ParentLink, prints: bool) -> None:
        """Without `prints`, the caller shows `messages`."""
        self.messages: list[str] | None = None
        """Why the run has failed, if it has."""
        self.cause = Cause.ERROR
        self.restarts = False
        """The ranks' parents will start them again, so the run has not failed for good."""
        self.on_failure: list[Callable[[list[str]], None]] = []
        """Called with every rank's messages before this rank ends, also if it `restarts`."""
        self.advice = ""
        """A likely cause, for the report of a stall or of a collective that gloo gave up."""
        self.hosts: list[str] = []
        """Each rank's host, once the ranks have met."""
        self.rescuer: Rescuer | None = None
        self.thread = TrainingThread()
        self._info, self._rendezvous, self._parent, self._prints = info, rendezvous, parent, prints
        self._store, self._lock = rendezvous.line, threading.Lock()

    def check(self) -> None:
        """Raise in the training thread, if the run has failed."""
        if self.messages is not None:
            raise StokerError("\n".join(self.messages))

    def name(self, ranks: Iterable[int]) -> str:
        """Such as "rank 2 on gpu-7"."""
        return ", ".join(f"rank {rank}" + (f" on {self.hosts[rank]}" if self.hosts else "") for rank in ranks)

    def is_posted(self) -> bool:
        """Whether any rank has failed."""
        return self._store.check(["failure"])

    def handle(self, message: str | None, cause: Cause, secondary: bool) -> bool:
        """Any thread may call this. Only a rank's first call counts, and returns True.

        One rank prints the first failure. Later messages are only logged, unless they are `secondary`.
        """
        with self._lock:
            if self.messages is not None:
                return False
            self.messages = [message] if message else []
            first_rank, message = self._post(message or "", cause, secondary)
            if self.cause is Cause.ERROR:
                self._announce(first_rank, message)
                self._save(None)
            else:
                self._regroup(message)
            for callback in self.on_failure:
                with suppress(Exception):  # as on a full disk; the message has been printed already
                    callback(self.messages)
            return True

    def _post(self, message: str, cause: Cause, secondary: bool) -> tuple[int, str]:
        """Returns the rank that failed first, and its message."""
        if self.advice and any(sign in message for sign in _MISMATCH_SIGNS):
            message += f"\n{self.advice}"
        first: Any = [self._info.rank, cause.name, message]
        with suppress(RuntimeError):  # the store may have died with its host
            first = json.loads(self._store.compare_set("failure", "", json.dumps(first)))
            if message and first[0] != self._info.rank and not secondary:
                self._store.append("messages", json.dumps(message) + "\n")
        first_rank, self.cause = first[0], Cause[first[1]]
        return first_rank, first[2]

    def _later_messages(self) -> list[str]:
        with suppress(RuntimeError):
            if (self._info.rank == 0 or not self._prints) and self._store.check(["messages"]):
                return [json.loads(line) for line in self._store.get("messages").splitlines()]
        return []

    def _regroup(self, message: str) -> None:
        is_still = self.thread.stop(_STOP_SECONDS)
        offer = self.rescuer.offer(is_still) if self.rescuer else Offer()
        roll = RollCall(self._info, self._rendezvous, offer, self._parent.comes_back)
        self._save(None if self.cause is Cause.REPLICAS_DIFFER else roll)
        if self.cause is Cause.REPLICAS_DIFFER:
            self.restarts = roll.is_complete
        elif self.cause is Cause.LOST_RANK:
            self.restarts = roll.is_rank_replaced()
            if self._parent.cells.is_orphaned:
                message = "torchrun has ended"
            elif roll.has_store and roll.missing:
                advice = f"\n{self.advice}" if self.advice and self.advice in message else ""
                message = f"lost contact with {self.name(roll.missing)}{advice}"
        self._announce(min(roll.offers), message)

    def _save(self, roll: RollCall | None) -> None:
        if self.rescuer:
            if roll:
                self.rescuer.save_whole_step(roll, self.cause)
            with suppress(Exception):  # as on a full disk
                self.rescuer.save_held_copy(self.cause)

    def _announce(self, speaker: int, message: str) -> None:
        """Tell the parent what comes next. The rank `speaker` prints the message, unless the run goes on."""
        self.messages = list(dict.fromkeys([message, *self._later_messages()]))
        if self.restarts:
            self._parent.cells.wants_restart = True
            return
        self._parent.cells.status = 1
        if speaker == self._info.rank and self._prints:
            print(f"error: {message}", file=sys.stderr, flush=True)
