"""Refuses, before the first step, a model that could not be trained or saved."""

from functools import cache

import safetensors.torch
import torch
from torch import Tensor, nn

from loader_workers import StokerError


def check_model(model: nn.Module, may_be_empty: bool) -> None:
    """`may_be_empty` allows tensors on the meta device, if a checkpoint would give them their values."""
    state = model.state_dict()
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise StokerError(
                f"{name} belongs to a lazy module, and has no shape yet; "
                "in the job's model function, call the model once on an example input"
            )
        if tensor.is_meta and not may_be_empty:
            raise StokerError(
                f"{name} is on the meta device; the job's model function must give it values, "
                "or be a trainer.MetaModel"
            )
        if tensor.is_meta and name not in state:
            raise StokerError(
                f"{name} is on the meta device, but not in the model's state_dict, so no checkpoint could "
                "give it values; make it on the CPU"
            )
    for name, value in state.items():
        if not isinstance(value, Tensor):
            raise StokerError(f"the model's state {name} is not a tensor; keep such state in `run.state`")
        if value.layout != torch.strided or not _can_be_saved(value.dtype):
            raise StokerError(
                f"a checkpoint cannot hold {name}, since safetensors lacks "
                f"{value.dtype if value.layout == torch.strided else value.layout}; give it another type, "
                "or if it is a constant buffer, register it with persistent=False"
            )


@cache
def _can_be_saved(dtype: torch.dtype) -> bool:
    try:
        safetensors.torch.load(safetensors.torch.save({"": torch.empty(2, 2, dtype=dtype)}))
    except (KeyError, RuntimeError, safetensors.SafetensorError):
        return False
    return True
