"""`Run.save` and `Run.stop`: what one rank asks for, all ranks do."""

from enum import IntEnum

from trainer.ranks.group import Group
from trainer.stateful import Stateful


class JobRequest(IntEnum):
    """Each request includes the requests before it."""

    NONE = 0
    SAVE = 1
    STOP = 2


class JobRequests(Stateful):
    def __init__(self, group: Group) -> None:
        self.pending = JobRequest.NONE
        """This rank's request, which the other ranks do not know yet."""
        self.agreed = JobRequest.NONE
        self.was_stopping = False
        """Whether the job had asked to stop when the checkpoint that the run resumes from was written."""
        self._group = group

    def ask(self, request: JobRequest) -> None:
        self.pending = max(self.pending, request)

    def agree(self) -> None:
        """Take the largest of all ranks' requests. This is a collective."""
        self.agreed = max(self.agreed, JobRequest(self._group.max_async(int(self.pending))()))
        self.pending = JobRequest.NONE

    def saved(self) -> None:
        if self.agreed is JobRequest.SAVE:
            self.agreed = JobRequest.NONE

    def state_dict(self) -> dict[str, bool]:
        return {"stop": self.agreed is JobRequest.STOP}

    def load_state_dict(self, saved: dict[str, bool]) -> None:
        self.was_stopping = saved["stop"]
