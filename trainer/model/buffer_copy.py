"""Copies of all that a forward pass may change in a model's `state_dict`: buffers and extra state."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

EXTRA_STATE = "_extra_state"
"""The last part of the name under which torch keeps the result of `get_extra_state`."""

BufferValues = Mapping[str, Tensor | None]


def named_buffers(model: nn.Module) -> Iterator[tuple[str, Tensor | None]]:
    """Unlike the model's own method, it has extra state and buffers that are None, and only what is saved."""
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        for name, buffer in module._buffers.items():
            if name not in module._non_persistent_buffers_set:
                yield prefix + name, buffer
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            yield prefix + EXTRA_STATE, module.get_extra_state()


def copy_buffers(model: nn.Module) -> BufferValues:
    return {name: None if one is None else one.detach().clone() for name, one in named_buffers(model)}


@torch.no_grad()
def restore_buffers(model: nn.Module, values: BufferValues) -> None:
    """A buffer that has another shape by now is replaced."""
    for name, value in values.items():
        path, _, leaf = name.rpartition(".")
        module = model.get_submodule(path)
        buffer = module._buffers.get(leaf)
        if value is None:
            module._buffers[leaf] = None
        elif leaf == EXTRA_STATE:
            module.set_extra_state(value.clone())
        elif buffer is not None and (buffer.shape, buffer.dtype) == (value.shape, value.dtype):
            buffer.copy_(value)
        else:
            neighbour = next(model.parameters(), value) if buffer is None else buffer
            module._buffers[leaf] = value.to(neighbour.device, copy=True)
