"""FSDP2's objects for parameters and their groups, to which it offers no public way."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def keep_dtypes(units: Sequence[nn.Module], exempt: Collection[Tensor]) -> list[nn.Parameter]:
    """All-gather the `exempt` parameters in their own dtypes, whatever their unit's policy says.

    Returns all parameters of the units that have a mixed-precision policy.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy  # which takes a second

    as_stored = MixedPrecisionPolicy(reduce_dtype=torch.float32)
    mixed = [one for group in _groups(units) for one in group.fsdp_params if one.mp_policy.param_dtype]
    for one in mixed:
        if one.sharded_param in exempt:
            one.init_dtype_attrs = partial(_with_policy, one.init_dtype_attrs, as_stored)
    return [one.sharded_param for one in mixed]


def update_gradient_dtypes(units: Sequence[nn.Module]) -> None:
    """FSDP takes the dtypes from the trainable parameters once, and would not notice an unfrozen block."""
    for group in _groups(units):
        group.lazy_init()


def set_resharding(units: Sequence[nn.Module], on: bool) -> None:
    """FSDP's own switches would not do: after a backward pass within a forward, it reshards regardless."""
    for group in _groups(units):
        if on:
            del group.reshard
        else:
            group.reshard = lambda: None


def copy_attributes(source: Tensor, target: Tensor) -> None:
    """Copy a job's attributes, such as `_no_weight_decay`, but not the marks that FSDP and torch set."""
    vars(target).update(
        {key: value for key, value in vars(source).items() if not key.startswith(("_fsdp", "_is_param"))}
    )


def _groups(units: Sequence[Any]) -> list[Any]:
    return [group for unit in units if (group := unit._get_fsdp_state()._fsdp_param_group)]


def _with_policy(init_dtype_attrs: Callable[[Any], None], policy: Any, _: Any) -> None:
    init_dtype_attrs(policy)
