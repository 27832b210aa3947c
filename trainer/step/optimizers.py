"""Making a job's optimizers, and stepping them without a device sync."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from loader_workers import StokerError
from trainer.config.options import OptimOptions
from trainer.job import Job
from trainer.parallel.base import Parallelism

ADAMW_SETTINGS = ("lr", "betas", "eps", "weight_decay")


def make_optimizers(
    job: Job, optim: OptimOptions, model: nn.Module, parallelism: Parallelism
) -> dict[str, Optimizer]:
    if not job.optimizer:
        settings: dict[str, Any] = {name: getattr(optim, name) for name in ADAMW_SETTINGS}
        try:
            return {"main": AdamW(model.parameters(), fused=True, **settings)}
        except ValueError as error:
            raise StokerError(f"cannot make AdamW from the model and --optim.*: {error}") from None
    made = job.optimizer(model)
    optimizers = dict(made) if isinstance(made, Mapping) else {"main": made}
    if len(optimizers) > 1 and not job.step:
        raise StokerError(f"a job with {len(optimizers)} optimizers needs a step of its own")
    for optimizer in optimizers.values():
        if parallelism.fuses_sgd or not isinstance(optimizer, SGD):
            _fuse_on_gpu(optimizer)
    return optimizers


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def step_unless(optimizer: Any, skip: Tensor | float) -> None:
    """Step, unless `skip` is 1.0. Fused kernels read the flag on the device; for others the host must."""
    if not isinstance(skip, Tensor) or not all(group.get("fused") for group in optimizer.param_groups):
        if not skip:
            optimizer.step()
        return
    if isinstance(optimizer, SGD):
        # A skipped first step would leave fused SGD's momentum uninitialised.
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if group["momentum"] and "momentum_buffer" not in optimizer.state[parameter]:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    optimizer.found_inf = skip
    optimizer.step()
    del optimizer.found_inf


def _fuse_on_gpu(optimizer: Optimizer) -> None:
    """Where the job left the choice of kernel to torch, take the one that needs no device sync."""
    if type(optimizer) in (SGD, Adam, AdamW) and all(one.is_cuda for one in parameters_of(optimizer)):
        for group in optimizer.param_groups:
            plain = not group.get("dampening") and not group["differentiable"]
            if plain and group["fused"] is None and group["foreach"] is None:
                group["fused"] = True
