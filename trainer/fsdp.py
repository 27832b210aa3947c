"""`--parallel fsdp`: parameters, gradients and optimizer state sharded over the ranks with FSDP2."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from loader_workers import StokerError
from trainer.group import talking
from trainer.reduce import Header


def shard_model(model: nn.Module, device: torch.device) -> None:
    """Each block of an `nn.ModuleList` is gathered on its own, and all the rest together."""
    for name, parameter in model.named_parameters():
        if not parameter.ndim:
            raise StokerError(
                f"--parallel fsdp cannot shard {name}, which has no dimension; give it the shape (1,)"
            )
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    owners: dict[int, int] = {}
    for _, parameter in model.named_parameters(remove_duplicate=False):
        owners[id(parameter)] = owners.get(id(parameter), 0) + 1
    # A block that shares a parameter with anything stays with the rest.
    blocks = [
        one for one in _blocks(model) if {owners[id(parameter)] for parameter in one.parameters()} == {1}
    ]
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
        assert isinstance(module, FSDPModule)
        module.set_gradient_divide_factor(1.0)  # sums; the update divides once, by the count
        module.set_force_sum_reduction_for_comms(True)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield child
        else:
            yield from _blocks(child)


class Shards:
    """The `Reducer` for a sharded model. FSDP sums the gradients; this sums the rest."""

    def __init__(self, parameters: Sequence[Any]) -> None:
        self._parameters = parameters
        self.header = Header(torch.zeros(Header.SIZE + 1, dtype=torch.float64, device=parameters[0].device))

    def begin(self, batches: int) -> int:
        self.header.numbers.zero_()
        return batches

    def backward(self, objective: Tensor, last: bool) -> None:
        objective.backward()

    def end_round(self) -> None:
        pass

    def finish(self) -> Tensor:
        squares = self.header.own[0].add_(torch.nn.utils.get_total_norm(self._local()).double().square())
        with talking():
            dist.all_reduce(self.header.numbers)
        return squares.sqrt()

    def scale(self, factor: Tensor) -> None:
        torch._foreach_mul_(self._local(), factor.float())

    def _local(self) -> list[Tensor]:
        return [one.grad.to_local() for one in self._parameters if one.grad is not None]
