"""Finds a model's blocks, which FSDP all-gathers one at a time, and refuses parameters it cannot shard."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from loader_workers import StokerError


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The items of each `nn.ModuleList`, and the classes that transformers names in `_no_split_modules`."""
    named = {name for one in model.modules() for name in getattr(one, "_no_split_modules", None) or ()}
    owners = Counter(id(one) for _, one in model.named_parameters(remove_duplicate=False))
    # A block with a tied parameter stays with the rest.
    return [
        one for one in _candidates(model, named) if {owners[id(each)] for each in one.parameters()} == {1}
    ]


def _candidates(module: nn.Module, named: Collection[str]) -> Iterator[nn.Module]:
    for child in module.children():
        is_item = isinstance(module, nn.ModuleList) and not _is_container(child)
        holds_named = any(type(one).__name__ in named for one in child.modules())
        if type(child).__name__ in named or (is_item and not holds_named):
            yield child
        else:
            yield from _candidates(child, named)


def _is_container(module: nn.Module) -> bool:
    """It is not called, so FSDP would never gather it."""
    containers = nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict
    return isinstance(module, containers) or type(module).forward is nn.Module.forward


def fsdp_groups(units: Sequence[Any]) -> list[Any]:
    """FSDP's own object for each sharded module's parameters, to which it has no public way."""
    return [group for unit in units if (group := unit._get_fsdp_state()._fsdp_param_group)]


def gradient_hook_refusal(name: str) -> str:
    return (
        f"--parallel fsdp would not call the gradient hook on {name}, since it computes with a gathered "
        "copy; register the hook on a tensor in `forward`, or on the optimizer"
    )


def check_parameters(model: nn.Module, blocks: Sequence[nn.Module]) -> None:
    block_of = {one: block for block in blocks for one in block.parameters()}
    first: dict[nn.Module | None, tuple[str, torch.dtype]] = {}
    for name, parameter in model.named_parameters():
        if not parameter.ndim:
            raise StokerError(
                f"--parallel fsdp cannot shard {name}, which has no dimension; give it the shape (1,)"
            )
        if not parameter.is_contiguous():
            raise StokerError(f"--parallel fsdp cannot shard {name}, which is not contiguous")
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            raise StokerError(gradient_hook_refusal(name))
        if parameter.requires_grad:
            other, dtype = first.setdefault(block_of.get(parameter), (name, parameter.dtype))
            if dtype != parameter.dtype:
                raise StokerError(
                    f"--parallel fsdp cannot shard {other} and {name} together, since they are {dtype} and "
                    f"{parameter.dtype}; give them one type, or put each in a block of an nn.ModuleList"
                )
