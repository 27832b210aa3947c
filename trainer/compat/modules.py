"""The tables in which an `nn.Module` keeps its parameters, buffers, children and hooks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

EXTRA_STATE = "_extra_state"
"""The last part of the key under which a `state_dict` has the result of `get_extra_state`."""
Convolution = nn.modules.conv._ConvNd


def buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own table, which also has the buffers that are None. Writing to it replaces a buffer."""
    return module._buffers


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def attributes_of(module: nn.Module) -> dict[str, Any]:
    """Like `vars`, but with each parameter, buffer and child under its own name."""
    attributes = {**vars(module), **module._parameters, **module._buffers, **module._modules}
    for table in "_parameters", "_buffers", "_modules":
        del attributes[table]
    return attributes


def forward_hooks(module: nn.Module) -> list[dict[int, Callable[..., Any]]]:
    """The module's own tables of pre-hooks and of hooks, by id. Replacing an entry replaces the hook."""
    return [module._forward_pre_hooks, module._forward_hooks]


@contextmanager
def rnn_weights_released(model: nn.Module) -> Iterator[None]:
    """An RNN has weak references to its weights, and torch refuses to swap a tensor that has any."""
    layers = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
    for layer in layers:
        layer._flat_weight_refs = []
    yield
    for layer in layers:
        layer._init_flat_weights()
