"""The model's weights as a part of the checkpoint."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainer.compat.modules import EXTRA_STATE
from trainer.model.buffers import named_buffers, restore_buffers
from trainer.ranks.group import Group, catch_lost_rank
from trainer.ranks.shards import copy_shard, is_sharded, local
from trainer.stateful import Mismatch, SavedTensor, Stateful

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
        """For each buffer, the name of its dtype and then its sizes."""
        return {
            name: None if one is None else [str(one.dtype), *one.shape]
            for name, one in named_buffers(self._model)
            if not name.endswith(EXTRA_STATE)
        }


class ModelWeights(Stateful):
    """A `MetaModel` is restored after it is sharded and on its device. Any other model is restored before."""

    large = True

    def __init__(self, model: nn.Module, group: Group) -> None:
        self._model, self._group = model, group

    def synchronize(self) -> None:
        """Give every rank the weights that rank 0 initialised."""
        if self._group.size > 1:
            self._restore(self._take_from_rank_0)

    def state_dict(self) -> dict[str, Tensor]:
        return self._model.state_dict()

    def check(self, saved: Mapping[str, SavedTensor]) -> None:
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

    def load_state_dict(self, saved: Mapping[str, SavedTensor]) -> None:
        self._restore(lambda name, _: saved[name])

    def _take_from_rank_0(self, name: str, tensor: Any) -> Tensor | None:
        if not is_sharded(tensor):
            return self._group.broadcast(None if self._group.rank else tensor)
        if tensor.device_mesh.ndim > 1 and local(tensor).numel():
            with catch_lost_rank():
                dist.broadcast(local(tensor), group=tensor.device_mesh.get_group(0), group_src=0)
        return None

    @torch.no_grad()
    def _restore(self, value_of: Callable[[str, Tensor], Any]) -> None:
        """`value_of(name, tensor)` gives a whole value, or None to leave the tensor as it is."""
        tensors = self.state_dict()
        for name, target in tensors.items():  # one at a time, to bound the memory
            value = value_of(name, target)
            if name.endswith(EXTRA_STATE):
                tensors[name] = value[...].clone()
            elif value is not None:
                copy_shard(target, value)
        # Most entries are the model's own tensors. This delivers the copies, such as extra state.
        self._model.load_state_dict(tensors, strict=False)


def parameters_by_key(model: nn.Module) -> dict[str, nn.Parameter]:
    """A key is usually the parameter's name, but a wrapper such as `checkpoint_wrapper` leaves itself out."""
    named, keys = dict(model.named_parameters(remove_duplicate=False)), model.state_dict().keys()
    if named.keys() <= keys:
        return named
    renamed = model.state_dict(keep_vars=True).items()
    return {name: one for name, one in named.items() if name in keys} | {
        key: one for key, one in renamed if isinstance(one, nn.Parameter)
    }
