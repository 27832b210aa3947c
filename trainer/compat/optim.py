"""An optimizer's hooks, the skip flag of its fused kernels, and a scheduler's state."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks


def has_step_hooks(optimizer: Optimizer) -> bool:
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    return any((*own, _global_optimizer_pre_hooks, _global_optimizer_post_hooks))


def fused_step_unless(optimizer: Any, skip: Tensor) -> None:
    """A fused kernel does nothing if `found_inf` is 1.0. That is how `GradScaler` skips a step."""
    if isinstance(optimizer, SGD):
        # A skipped first step would leave fused SGD's momentum uninitialised.
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if group["momentum"] and "momentum_buffer" not in optimizer.state[parameter]:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    optimizer.found_inf = skip
    optimizer.step()
    del optimizer.found_inf


def last_rates(scheduler_state: Mapping[str, Any]) -> list[Any]:
    """The learning rate that a scheduler last gave each parameter group, from its `state_dict`."""
    return scheduler_state.get("_last_lr", [])
