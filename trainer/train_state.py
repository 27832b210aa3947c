"""`TrainState`: all that a checkpoint holds, and the one place where a checkpoint is checked and restored."""

from enum import Enum
from typing import Any, TypeVar

from loader_workers import StokerError
from loader_workers.protocol import nest
from trainer.ranks.group import Group
from trainer.stateful import Mismatch, Stateful
from trainer.storage.checkpoint import Checkpoint, StoredParts

Part = TypeVar("Part", bound=Stateful)


class Purpose(Enum):
    """What a checkpoint is opened for. Each value completes the message "cannot ... PATH"."""

    RESUME = "resume from"
    """Restores every part."""
    INIT = "start from"
    """Restores the parts that are added with `for_init`. The model gets the averaged weights."""
    EVALUATE = "use"
    """Restores every part that is added. The model gets the averaged weights."""


class TrainState:
    """The named parts of a run's state.

    A part is restored as it is added, since later parts are built from earlier ones: the model from the
    vocabulary, and the optimizer from the model. Only rank 0 reads files, and it broadcasts what it read.
    """

    def __init__(
        self, group: Group, purpose: Purpose | None, path: str, checkpoint: Checkpoint | None
    ) -> None:
        """A new run has no `purpose`. Only rank 0 has the `checkpoint` at `path`."""
        self.purpose = purpose
        self._group, self._path = group, path
        self._stored = StoredParts(checkpoint, averaged=purpose is not Purpose.RESUME) if checkpoint else {}
        self._parts: dict[str, Stateful] = {}
        self._closed = False

    def add(self, name: str, part: Part, *, for_init: bool = False) -> Part:
        """Save `part` in every checkpoint from now on, and check and restore it from the one that is open.

        A part that the checkpoint lacks, because an earlier release wrote it, keeps its initial state.
        """
        assert name not in self._parts, f"two parts are named {name}"
        assert not self._closed, f"{name} is added after `close_checkpoint`, so it would never be restored"
        self._parts[name] = part
        if self.purpose is None or (self.purpose is Purpose.INIT and not for_init):
            return part
        if not self._group.broadcast(name in self._stored):
            return part
        saved = self._stored.get(name) if part.large else self.saved(name)
        try:
            if self._group.rank == 0 or not part.large:
                part.check(saved)
            part.load_state_dict(saved)
        except Mismatch as error:
            raise StokerError(f"cannot {self.purpose.value} {self._path}: {error}") from None
        return part

    def saved(self, name: str) -> Any:
        """What the open checkpoint holds for a small part, on every rank."""
        # A copy, or a few small views would keep the memory of the optimizers' state alive.
        return self._group.broadcast(nest.loads(nest.dumps(self._stored.get(name))))

    def close_checkpoint(self) -> None:
        """Free what was read, once every part has been added."""
        self.purpose, self._stored, self._closed = None, {}, True

    def state_dict(self) -> dict[str, Any]:
        """Every part's state by name. Every rank must call it."""
        return {name: part.state_dict() for name, part in self._parts.items()}
