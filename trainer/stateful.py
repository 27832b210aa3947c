"""The interface of everything that a checkpoint holds. `TrainState` saves and restores these parts."""

from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from loader_workers import StokerError

TO_AMEND = "To go on with the change, give --amend with a new label"


class Mismatch(StokerError):
    """A part's saved state does not fit this run. `TrainState` adds the checkpoint's path."""


class Stateful:
    """One part of a checkpoint. All ranks call its methods in one order, so they may be collectives."""

    large: ClassVar[bool] = False
    """The state is about the model's size, and the same on every rank apart from sharding. Its tensors may be
    saved shard by shard, and may come back as `SavedTensor`s, to be read one at a time."""

    def state_dict(self) -> Any:
        """The state, as a nest. Only rank 0's is written, so gather whatever differs between ranks."""
        raise NotImplementedError

    def check(self, saved: Any) -> None:
        """Raise `Mismatch` if this run cannot take over the saved state."""

    def load_state_dict(self, saved: Any) -> None:
        raise NotImplementedError


Part = TypeVar("Part", bound=Stateful)


class NamedParts(dict[str, Part], Stateful):
    """Several parts that a checkpoint holds as one, such as a part for each optimizer."""

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self.items()}

    def check(self, saved: Mapping[str, Any]) -> None:
        for name, part in self.items():
            part.check(saved[name])

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for name, part in self.items():
            part.load_state_dict(saved[name])


class SavedTensor:
    """A checkpoint's tensor that has not been read yet. All ranks must read the same tensors in one order."""

    def __init__(self, dtype: torch.dtype, shape: Any) -> None:
        self.dtype, self.shape = dtype, torch.Size(shape)

    def __getitem__(self, rows: Any) -> Tensor:
        """Reads a slice of the first dimension, or with `...` all of it, into new memory on the CPU."""
        raise NotImplementedError
