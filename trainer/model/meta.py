"""`MetaModel`: a model that is made without memory for its parameters, and then filled shard by shard."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from loader_workers import StokerError
from trainer.compat.modules import is_persistent
from trainer.job import Data, needs_arguments
from trainer.model.weights import parameters_by_key
from trainer.ranks.shards import allocate, copy_shard, is_sharded, local, replace_data

_NOT_SAVED = "but no checkpoint holds it; give it its value in the constructor, or make it persistent"


@dataclass(frozen=True)
class MetaModel:
    """A `Job.model` that no rank has to hold whole. Calling it gives the whole model."""

    make: Callable[..., nn.Module]
    """Makes the model, as a `Job.model` does. The parameters go to the meta device; the buffers do not."""
    weights: Callable[..., Iterable[tuple[str, Tensor]]]
    """Given the model (and the `Data`, if it takes that), yields each parameter's name and whole value.

    It runs with the same seed on every rank, and only when no checkpoint has the weights. It may also yield
    buffers. If it yields two values for one tensor, the later value counts.
    """

    def __call__(self, data: Data | None = None) -> nn.Module:
        model = self.make_empty(data)
        empty = empty_tensors(model)
        allocate(model, torch.device("cpu"))
        self.fill(model, data, empty)
        return model

    def make_empty(self, data: Data | None) -> nn.Module:
        # Without gradients, since a graph, as from `weight_norm`, would keep a parameter from being filled.
        with register_module_parameter_registration_hook(_to_meta), torch.no_grad():
            model = self.make(data) if needs_arguments(self.make, 1) else self.make()
        for name, buffer in _unsaved_buffers(model).items() if isinstance(model, nn.Module) else ():
            if buffer.is_meta:
                raise StokerError(f"the buffer {name} is on the meta device, {_NOT_SAVED}")
        return model

    def fill(self, model: nn.Module, data: Data | None, empty: Iterable[str]) -> None:
        """`empty` names the tensors that have no value yet."""
        targets: dict[str, Any] = {
            **dict(model.named_parameters(remove_duplicate=False)),
            **dict(model.named_buffers(remove_duplicate=False)),
            **parameters_by_key(model),
        }
        missing, unsaved = {targets[name]: name for name in empty}, _unsaved_buffers(model)
        for tensor in missing:
            if tensor.is_floating_point():
                local(tensor).fill_(torch.nan)  # so that a value computed from an empty tensor is noticed
        own = {_memory(one) for one in missing} - {0}
        values = self.weights(model, data) if needs_arguments(self.weights, 2) else self.weights(model)
        if not isinstance(values, Iterable):
            raise StokerError("a MetaModel's weights must yield (name, tensor) pairs, not change the model")
        for name, value in values:
            if name not in targets:
                raise StokerError(f"the job gave a weight named {name}, which the model does not have")
            if value.is_meta or value.shape != targets[name].shape:
                what = "is on the meta device" if value.is_meta else f"has the shape {tuple(value.shape)}"
                raise StokerError(
                    f"the job's value for {name} {what}; the model needs one of {tuple(targets[name].shape)}"
                )
            if is_sharded(value) or _memory(value) in own or value.isnan().any():
                raise StokerError(
                    f"the job's value for {name} has NaN, or comes from one of the model's own tensors, "
                    "which may be sharded and empty; make a new one, as with torch.randn(parameter.shape)"
                )
            if name in unsaved and not torch.equal(unsaved[name], value.to(unsaved[name])):
                raise StokerError(f"the job gave a new value for the buffer {name}, {_NOT_SAVED}")
            copy_shard(targets[name], value.detach())
            missing.pop(targets[name], None)
        if names := list(missing.values()):
            more = f", nor for {len(names) - 1} more" if len(names) > 1 else ""
            raise StokerError(f"the job gave no value for {names[0]}{more}")


def empty_tensors(model: nn.Module) -> list[str]:
    return [name for name, one in (*model.named_parameters(), *model.named_buffers()) if one.is_meta]


def _unsaved_buffers(model: nn.Module) -> dict[str, Tensor]:
    return {
        f"{prefix}.{name}".lstrip("."): buffer
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        if not is_persistent(module, name)
    }


def _memory(tensor: Tensor) -> int:
    return local(tensor).untyped_storage().data_ptr()


def _to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    # In place, since a constructor may go on using the object that it has registered.
    if type(parameter) is nn.Parameter and not parameter.is_meta:
        replace_data(parameter, torch.empty_like(parameter, device="meta"))
