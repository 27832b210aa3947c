"""The interface of everything that a checkpoint holds. `TrainState` saves and restores these parts."""

from typing import Any, ClassVar

from loader_workers import StokerError


class Mismatch(StokerError):
    """A part's saved state does not fit this run. `TrainState` adds the checkpoint's path."""


class Stateful:
    """One part of a checkpoint. All ranks call its methods in one order, so they may be collectives."""

    large: ClassVar[bool] = False
    """Its saved state is not broadcast. Only rank 0 calls `check`, and the other ranks' `load_state_dict`
    gets None, so that the part can send its tensors one at a time."""

    def state_dict(self) -> Any:
        """The state, as a nest. Only rank 0's is written, so gather whatever differs between ranks."""
        raise NotImplementedError

    def check(self, saved: Any) -> None:
        """Raise `Mismatch` if this run cannot take over the saved state."""

    def load_state_dict(self, saved: Any) -> None:
        raise NotImplementedError
