"""What one rank asks for between steps, all ranks do: compare the replicas, save, or end the run."""

import math
from enum import IntEnum
from time import monotonic

from trainer.ranks.group import Group
from trainer.stateful import Stateful


class RunRequest(IntEnum):
    """Each request includes the requests before it."""

    NONE = 0
    COMPARE = 1
    SAVE = 2
    STOP = 3


class RunRequests(Stateful):
    def __init__(self, group: Group) -> None:
        self.pending = RunRequest.NONE
        """What the job has asked for on this rank, which the other ranks do not know yet."""
        self.from_outside: set[RunRequest] = set()
        """Requests of a clock, a signal or `stoker save`. Any thread may add to them."""
        self.agreed = RunRequest.NONE
        self.was_stopping = False
        """Whether the job had asked to stop when the checkpoint that the run resumes from was written."""
        self._group = group

    def __bool__(self) -> bool:
        """Whether this rank has a request that the other ranks do not know yet."""
        return bool(self.pending or self.from_outside)

    def ask(self, request: RunRequest) -> None:
        self.pending = max(self.pending, request)

    def agree(self) -> None:
        """Take the largest of all ranks' requests. This is a collective."""
        while self.from_outside:
            self.ask(self.from_outside.pop())
        self.agreed = max(self.agreed, RunRequest(self._group.max_async(int(self.pending))()))
        self.pending = RunRequest.NONE

    def fulfil(self, request: RunRequest) -> None:
        if self.agreed <= request:
            self.agreed = RunRequest.NONE

    def state_dict(self) -> dict[str, bool]:
        return {"stop": self.agreed is RunRequest.STOP}

    def load_state_dict(self, saved: dict[str, bool]) -> None:
        self.was_stopping = saved["stop"]


class Alarm:
    """Makes a request once its time has come. Only rank 0's alarms are checked, since clocks differ."""

    def __init__(self, requests: RunRequests, request: RunRequest) -> None:
        self._requests, self._request, self._due = requests, request, math.inf

    def set(self, seconds: float) -> None:
        self._due = monotonic() + seconds

    def check(self) -> None:
        """The watchdog's thread calls this, so that no step has to read the clock."""
        if monotonic() >= self._due:
            self._due = math.inf
            self._requests.from_outside.add(self._request)
