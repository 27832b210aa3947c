"""`--fsdp.mixed_precision`: all-gather in bf16 the parameters that autocast would cast to bf16 anyway.

FSDP's policy has one type for a whole block. That would round the weights of norms and embeddings, which
autocast uses in fp32, and BatchNorm would refuse them beside its fp32 statistics. So those are exempted, one
by one, and the forward pass computes what plain autocast does.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from trainer.parallel.fsdp_blocks import fsdp_groups

_CAST_BY_AUTOCAST = nn.Linear, nn.modules.conv._ConvNd, nn.MultiheadAttention
_LINEAR_OF_GPT2 = "transformers.pytorch_utils", "Conv1D"
_NAMES = "weight", "bias", "in_proj_weight", "in_proj_bias", "q_proj_weight", "k_proj_weight", "v_proj_weight"


def policy_for(unit: nn.Module, mixed: bool) -> Any:
    """Autocast leaves float64 alone, and reducing it in fp32 would lose precision."""
    from torch.distributed.fsdp import MixedPrecisionPolicy

    if mixed and all(one.dtype != torch.float64 for one in unit.parameters() if type(one) is nn.Parameter):
        return MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
    return MixedPrecisionPolicy()


def exempt_parameters(model: nn.Module, units: list[Any]) -> list[nn.Parameter]:
    """Call it on the sharded model. Returns the parameters whose gradients are reduced in fp32.

    A block's gradients must have one type, so their unsharded forms need `grad_dtype` set to that.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy

    exempt = {
        parameter
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        if not (name in _NAMES and parameter.dtype == torch.float32 and _is_cast(module))
    }
    as_stored = MixedPrecisionPolicy(reduce_dtype=torch.float32)
    mixed = [one for group in fsdp_groups(units) if group.mp_policy.param_dtype for one in group.fsdp_params]
    for one in mixed:
        if one.sharded_param in exempt:
            one.init_dtype_attrs = partial(_with_policy, one.init_dtype_attrs, as_stored)
    return [one.sharded_param for one in mixed if one.sharded_param.is_floating_point()]


def update_gradient_types(units: list[Any]) -> None:
    """FSDP takes them from the parameters that train, and would not notice that a block was unfrozen."""
    for group in fsdp_groups(units):
        group.lazy_init()


def _is_cast(module: nn.Module) -> bool:
    kind = type(module)
    return isinstance(module, _CAST_BY_AUTOCAST) or (kind.__module__, kind.__name__) == _LINEAR_OF_GPT2


def _with_policy(init_dtype_attrs: Callable[[Any], None], policy: Any, _: Any) -> None:
    init_dtype_attrs(policy)
