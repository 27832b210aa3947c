"""What a rank and its parent tell each other. `trainer.recovery.parent` has the parent's side."""

import ctypes
import json
import mmap
import os
import sys
import tempfile
from contextlib import suppress
from typing import Any, NamedTuple

NONE = -1


class _Cells(ctypes.Structure):
    step: int
    """The steps that the rank has finished. It keeps its value until the next rank begins to train."""
    first_step: int
    """The step at which the rank began to train, or `NONE`."""
    status: int
    """The exit status that the rank has announced, or `NONE`. To end without one is to crash."""
    wants_restart: int
    is_stopping: int
    """A signal has told the parent to stop, so it will fork no other rank."""
    is_orphaned: int
    """torchrun has died, and the parent has told the rank to stop."""

    _fields_ = [
        (name, ctypes.c_int64)
        for name in ("step", "first_step", "status", "wants_restart", "is_stopping", "is_orphaned")
    ]


class Restart(NamedTuple):
    """What a parent tells a rank that takes another's place."""

    reason: str
    """Empty if the fault was another rank's."""
    time: float
    """When training was interrupted, on the clock of `monotonic`."""
    fruitless: int
    """How many attempts in a row have ended without getting further."""


class ParentLink:
    """A rank with no parent has a link too, which nobody reads."""

    def __init__(self, exists: bool = False) -> None:
        self.exists = exists
        self.preloaded = frozenset(sys.modules)
        """The modules that every rank has from its parent."""
        self.restart: Restart | None = None
        self.cells = _Cells.from_buffer(mmap.mmap(-1, ctypes.sizeof(_Cells)))
        self.cells.step = self.cells.first_step = self.cells.status = NONE
        self._notes = tempfile.TemporaryFile("a+b", buffering=0) if exists else None  # noqa: SIM115

    @property
    def comes_back(self) -> bool:
        """Whether the parent would fork this rank again."""
        return self.exists and not self.cells.is_stopping and self.cells.status == NONE

    def note(self, **facts: Any) -> None:
        """Leave JSON values for the parent, and for the ranks that follow this rank."""
        if self._notes:
            self._notes.write(b"\n" + json.dumps(facts).encode())

    def notes(self) -> dict[str, Any]:
        """The latest value of each fact."""
        facts: dict[str, Any] = {}
        if self._notes:
            descriptor = self._notes.fileno()
            for line in os.pread(descriptor, os.fstat(descriptor).st_size, 0).splitlines():
                with suppress(ValueError):  # a kill can cut a line short
                    facts |= json.loads(line)
        return facts
