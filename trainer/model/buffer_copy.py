"""Copies of all that a forward pass may change in a model's `state_dict`: buffers and extra state."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from trainer.compat.modules import EXTRA_STATE, buffers_of, is_persistent

BufferValues = Mapping[str, Tensor | None]


def named_buffers(model: nn.Module) -> Iterator[tuple[str, Tensor | None]]:
    """The saved buffers. Unlike torch's method, this includes extra state and buffers that are None."""
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        for name, buffer in buffers_of(module).items():
            if is_persistent(module, name):
                yield prefix + name, buffer
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            yield prefix + EXTRA_STATE, module.get_extra_state()


def copy_buffers(model: nn.Module) -> BufferValues:
    return {name: None if one is None else one.detach().clone() for name, one in named_buffers(model)}


@torch.no_grad()
def restore_buffers(model: nn.Module, values: BufferValues) -> None:
    """A buffer whose shape or dtype has changed since the copy is replaced, and not overwritten."""
    for name, value in values.items():
        path, _, leaf = name.rpartition(".")
        module = model.get_submodule(path)
        buffer = buffers_of(module).get(leaf)
        if value is None:
            buffers_of(module)[leaf] = None
        elif leaf == EXTRA_STATE:
            module.set_extra_state(value.to(module.get_extra_state().device, copy=True))
        elif buffer is not None and (buffer.shape, buffer.dtype) == (value.shape, value.dtype):
            buffer.copy_(value)
        else:
            neighbour = next(model.parameters(), value) if buffer is None else buffer
            buffers_of(module)[leaf] = value.to(neighbour.device, copy=True)


class BufferSnapshot:
    """A model's buffers as they are now, to compare with or to go back to."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._values = model, copy_buffers(model)
        self._numbers = {
            owner: {key: value for key, value in vars(owner).items() if type(value) is int}
            for owner in map(self._owner, self._values)
        }

    def changed(self) -> list[str]:
        buffers = dict(named_buffers(self._model))
        return [name for name, before in self._values.items() if not _same(before, buffers.get(name))]

    def restore(self, of_classes_in: str = "") -> None:
        """Restore all buffers, or only those of modules whose classes come from the named package."""
        buffers, values = dict(named_buffers(self._model)), {}
        for name, before in self._values.items():
            owner = self._owner(name)
            if any(kind.__module__.startswith(of_classes_in) for kind in type(owner).__mro__):
                values[name] = before
                if getattr(before, "shape", None) != getattr(buffers.get(name), "shape", None):
                    vars(owner).update(self._numbers[owner])  # a cache that has grown also keeps its length
        restore_buffers(self._model, values)

    def _owner(self, name: str) -> nn.Module:
        return self._model.get_submodule(name.rpartition(".")[0])


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    return first.dtype == second.dtype and torch.equal(first, second)
