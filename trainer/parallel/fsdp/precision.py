"""`--fsdp.mixed_precision`: all-gather in bf16 the parameters that autocast would cast to bf16 anyway.

FSDP's policy has one type for a whole block. That would round the weights of norms and embeddings, which
autocast uses in fp32, and BatchNorm would refuse them beside its fp32 statistics. So those parameters are
exempted one by one, and the forward pass computes what plain autocast does.
"""

from typing import Any

import torch
from torch import nn

from trainer.compat.fsdp import keep_dtypes
from trainer.compat.modules import Convolution
from trainer.compat.transformers import is_gpt2_linear

_CAST_BY_AUTOCAST = nn.Linear, Convolution, nn.MultiheadAttention
_NAMES = "weight", "bias", "in_proj_weight", "in_proj_bias", "q_proj_weight", "k_proj_weight", "v_proj_weight"


def policy_for(unit: nn.Module, mixed: bool) -> Any:
    """Autocast leaves float64 alone, and reducing it in fp32 would lose precision."""
    from torch.distributed.fsdp import MixedPrecisionPolicy

    if mixed and all(one.dtype != torch.float64 for one in unit.parameters() if type(one) is nn.Parameter):
        return MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
    return MixedPrecisionPolicy()


def exempt_parameters(model: nn.Module, units: list[Any]) -> list[nn.Parameter]:
    """Call this on the sharded model. Returns the parameters whose gradients are reduced in fp32.

    A block's gradients must have one dtype, so the gathered parameters need `grad_dtype` set to fp32.
    """
    exempt = {
        parameter
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        if not (name in _NAMES and parameter.dtype == torch.float32 and _is_cast(module))
    }
    return [parameter for parameter in keep_dtypes(units, exempt) if parameter.is_floating_point()]


def _is_cast(module: nn.Module) -> bool:
    return isinstance(module, _CAST_BY_AUTOCAST) or is_gpt2_linear(module)
