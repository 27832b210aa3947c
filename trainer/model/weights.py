"""The model's weights as a part of the checkpoint."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainer.model.buffer_copy import EXTRA_STATE, named_buffers, restore_buffers
from trainer.ranks.group import Group
from trainer.stateful import Mismatch, Stateful

_DTYPES = {str(one): one for one in vars(torch).values() if isinstance(one, torch.dtype)}


class BufferShapes(Stateful):
    """The buffers that training has resized. Restored before the weights, which must then fit exactly."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._as_made = self._shapes()

    def state_dict(self) -> dict[str, Any]:
        return {name: shape for name, shape in self._shapes().items() if shape != self._as_made.get(name)}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        modules = dict(self._model.named_modules())
        blank = {name: one and torch.zeros(one[1:], dtype=_DTYPES[one[0]]) for name, one in saved.items()}
        restore_buffers(
            self._model, {name: blank[name] for name in blank if name.rpartition(".")[0] in modules}
        )

    def _shapes(self) -> dict[str, list[Any] | None]:
        """Each after the name of its type."""
        return {
            name: None if one is None else [str(one.dtype), *one.shape]
            for name, one in named_buffers(self._model)
            if not name.endswith(EXTRA_STATE)
        }


class ModelWeights(Stateful):
    """Restored before the model is moved to its device or sharded."""

    large = True

    def __init__(self, model: nn.Module, group: Group) -> None:
        self._model, self._group = model, group

    def synchronize(self) -> None:
        """Give every rank the weights that rank 0 initialised."""
        if self._group.size > 1:
            self.load_state_dict(self.state_dict() if self._group.rank == 0 else None)

    def state_dict(self) -> dict[str, Tensor]:
        return self._model.state_dict()

    def check(self, saved: Mapping[str, Tensor]) -> None:
        ours, theirs = (
            {name: () if name.endswith(EXTRA_STATE) else tuple(one.shape) for name, one in side.items()}
            for side in (self.state_dict(), saved)
        )
        if wrong := [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]:
            more = f", and {len(wrong) - 1} more differ" if len(wrong) > 1 else ""
            raise Mismatch(
                f"its weights do not fit the model: {wrong[0]} is {theirs.get(wrong[0], 'missing')} there "
                f"but {ours.get(wrong[0], 'missing')} in the model{more}"
            )

    @torch.no_grad()
    def load_state_dict(self, saved: Mapping[str, Tensor] | None) -> None:
        tensors = self.state_dict()
        for name, target in tensors.items():  # one at a time, to bound the memory
            value = self._group.broadcast(saved and saved[name])
            tensors[name] = value.clone() if name.endswith(EXTRA_STATE) else target.copy_(value)
        # Most of those are the model's own tensors. This delivers the copies, as from `get_extra_state`.
        self._model.load_state_dict(tensors, strict=False)
