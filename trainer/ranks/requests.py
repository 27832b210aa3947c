"""`Run.save` and `Run.stop`: what one rank asks for, all ranks do."""

from collections.abc import Callable
from enum import IntEnum

from trainer.ranks.group import Group


class Request(IntEnum):
    """Each includes those before it."""

    NONE = 0
    SAVE = 1
    STOP = 2


class Requests:
    def __init__(self, group: Group) -> None:
        self.pending = Request.NONE
        """This rank's, which the others do not know yet."""
        self.agreed = Request.NONE
        self.on_stop: Callable[[], object] = lambda: None
        self._group = group

    def ask(self, request: Request) -> None:
        self.pending = max(self.pending, request)

    def agree(self) -> None:
        """A collective."""
        asked, self.pending = Request(self._group.max_async(int(self.pending))()), Request.NONE
        self.agreed = max(self.agreed, asked)
        if asked is Request.STOP:
            self.on_stop()

    def saved(self) -> None:
        if self.agreed is Request.SAVE:
            self.agreed = Request.NONE
