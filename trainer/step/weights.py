"""The model's weights as a part of the checkpoint."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from loader_workers import StokerError
from trainer.ranks.group import Group
from trainer.stateful import Mismatch, Stateful


class ModelWeights(Stateful):
    """Restored before the model is moved to its device or sharded."""

    large = True

    def __init__(self, model: nn.Module, group: Group) -> None:
        self._model, self._group = model, group

    def synchronize(self) -> None:
        """Give every rank the weights that rank 0 initialised."""
        tensors = self.state_dict()
        broadcast_into(tensors, tensors, self._group)

    def state_dict(self) -> dict[str, Tensor]:
        state = self._model.state_dict()
        for name, value in state.items():
            if not isinstance(value, Tensor):
                raise StokerError(f"the model's state {name} is not a tensor; keep such state in `run.state`")
        return state

    def check(self, saved: Mapping[str, Tensor]) -> None:
        ours = {name: tuple(value.shape) for name, value in self.state_dict().items()}
        theirs = {name: tuple(value.shape) for name, value in saved.items()}
        if wrong := [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]:
            more = f", and {len(wrong) - 1} more differ" if len(wrong) > 1 else ""
            raise Mismatch(
                f"its weights do not fit the model: {wrong[0]} is {theirs.get(wrong[0], 'missing')} there "
                f"but {ours.get(wrong[0], 'missing')} in the model{more}"
            )

    def load_state_dict(self, saved: Mapping[str, Tensor] | None) -> None:
        tensors = self.state_dict()
        broadcast_into(tensors, saved, self._group)
        # Most of those are the model's own tensors. This delivers the copies, as from `get_extra_state`.
        self._model.load_state_dict(tensors, strict=False)


@torch.no_grad()
def broadcast_into(targets: Mapping[str, Tensor], sources: Mapping[str, Tensor] | None, group: Group) -> None:
    """Fill every rank's targets from rank 0's sources, one at a time, to bound the memory."""
    for name, target in targets.items():
        target.copy_(group.broadcast(sources and sources[name]))
