"""`--parallel fsdp`: parameters, gradients and optimizer state sharded over the ranks with FSDP2."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from loader_workers import StokerError
from loader_workers.protocol.nest import map_tensors
from trainer.config.options import Options
from trainer.job import Job
from trainer.parallel.base import Parallelism
from trainer.parallel.reducer import ReducedTotals, Reducer
from trainer.ranks.group import Group, catch_lost_rank


class FullySharded(Parallelism):
    """FSDP2 and DTensor are imported where they are used, since that takes a second."""

    lockstep = True
    fuses_sgd = False
    compiles_loss = False

    def check(self, job: Job, options: Options) -> None:
        for what, used in {
            "a job's own step": job.step,
            "a job's own validate": job.validate,
            "hooks": job.hooks,
            "--average.decay": options.average.decay,
        }.items():
            if used:
                raise StokerError(f"--parallel fsdp does not support {what}")

    def prepare(self, model: nn.Module, device: torch.device) -> None:
        """Each block of an `nn.ModuleList` is all-gathered on its own, and all the rest together."""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import FSDPModule, fully_shard

        for name, parameter in model.named_parameters():
            if not parameter.ndim:
                raise StokerError(
                    f"--parallel fsdp cannot shard {name}, which has no dimension; give it the shape (1,)"
                )
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        owners = Counter(id(one) for _, one in model.named_parameters(remove_duplicate=False))
        # A block with a tied parameter stays with the rest.
        blocks = [block for block in _blocks(model) if {owners[id(one)] for one in block.parameters()} == {1}]
        for module in (*blocks, model):
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
            assert isinstance(module, FSDPModule)
            module.set_gradient_divide_factor(1.0)  # sum, since the update divides once, by the count
            module.set_force_sum_reduction_for_comms(True)

    def reducer(self, parameters: Sequence[Tensor], group: Group, subset: bool) -> Reducer:
        return ShardReducer(parameters)

    def to_stored(self, state: Any, keep: bool) -> Any:
        from torch.distributed.tensor import DTensor

        def unshard(tensor: Tensor) -> Tensor | None:
            if not isinstance(tensor, DTensor):
                return tensor
            whole = tensor.full_tensor()
            return whole.cpu() if keep else None

        return map_tensors(unshard, state)

    def from_stored(self, tensor: Tensor, parameter: Any) -> Tensor:
        from torch.distributed.tensor import DTensor, distribute_tensor

        if not isinstance(parameter, DTensor):
            return super().from_stored(tensor, parameter)
        mesh, placements = parameter.device_mesh, parameter.placements
        return distribute_tensor(tensor, mesh, placements, src_data_rank=None).clone()


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield child
        else:
            yield from _blocks(child)


class ShardReducer(Reducer):
    """FSDP reduce-scatters the gradients. This all-reduces the totals and the squared gradient norm."""

    totals: ReducedTotals

    def __init__(self, parameters: Sequence[Any]) -> None:
        self._parameters = parameters
        self.totals = ReducedTotals(
            torch.zeros(ReducedTotals.SIZE + 1, dtype=torch.float64, device=parameters[0].device)
        )

    def backward(self, objective: Tensor, last: bool) -> None:
        objective.backward()

    def finish(self) -> Tensor:
        squares = self.totals.extra[0].add_(torch.nn.utils.get_total_norm(self._local()).double().square())
        with catch_lost_rank():
            dist.all_reduce(self.totals.numbers)
        return squares.sqrt()

    def scale(self, factor: Tensor | float) -> None:
        torch._foreach_mul_(self._local(), factor.float() if isinstance(factor, Tensor) else factor)

    def _local(self) -> list[Tensor]:
        return [one.grad.to_local() for one in self._parameters if one.grad is not None]
