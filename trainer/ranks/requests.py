"""`Run.save` and `Run.stop`: what one rank asks for, all ranks do."""

from enum import IntEnum

from trainer.ranks.group import Group
from trainer.stateful import Stateful


class Request(IntEnum):
    """Each includes those before it."""

    NONE = 0
    SAVE = 1
    STOP = 2


class Requests(Stateful):
    def __init__(self, group: Group) -> None:
        self.pending = Request.NONE
        """This rank's, which the others do not know yet."""
        self.agreed = Request.NONE
        self.was_stopping = False
        """When the checkpoint that the run resumes from was written."""
        self._group = group

    def ask(self, request: Request) -> None:
        self.pending = max(self.pending, request)

    def agree(self) -> None:
        """A collective."""
        self.agreed = max(self.agreed, Request(self._group.max_async(int(self.pending))()))
        self.pending = Request.NONE

    def saved(self) -> None:
        if self.agreed is Request.SAVE:
            self.agreed = Request.NONE

    def state_dict(self) -> dict[str, bool]:
        return {"stop": self.agreed is Request.STOP}

    def load_state_dict(self, saved: dict[str, bool]) -> None:
        self.was_stopping = saved["stop"]
