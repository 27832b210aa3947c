"""`--parallel fsdp`: parameters, gradients and optimizer state sharded over the ranks with FSDP2."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from loader_workers import StokerError
from loader_workers.protocol.nest import map_tensors
from trainer.config.options import Options
from trainer.job import Job
from trainer.parallel.base import Parallelism
from trainer.parallel.fsdp_routes import Routes
from trainer.parallel.reducer import ReducedTotals, Reducer, norm_of, totals_dtype
from trainer.ranks.group import Group, catch_lost_rank
from trainer.ranks.shards import allocate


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

    def check_optimizer(self, optimizer: Optimizer) -> None:
        from torch.distributed.tensor import DTensor

        if isinstance(optimizer, torch.optim.Adafactor):
            raise StokerError("--parallel fsdp does not support Adafactor, whose statistics span the shards")
        if not all(isinstance(one, DTensor) for group in optimizer.param_groups for one in group["params"]):
            raise StokerError("--parallel fsdp does not support optimizing a tensor that is not in the model")

    def check_optimizer_state(self, name: str, parameter: Any, state: Any) -> None:
        from torch.distributed.tensor import DTensor

        def check(tensor: Tensor) -> Tensor:
            if isinstance(tensor, DTensor) != (tensor.shape == parameter.shape):
                raise StokerError(
                    f"--parallel fsdp does not support this optimizer: its state for {name} is not sharded "
                    "as that parameter is"
                )
            return tensor

        map_tensors(check, state)

    def prepare(self, model: nn.Module, device: torch.device, group: Group) -> None:
        """Each block of an `nn.ModuleList` is all-gathered on its own, and all the rest together."""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import FSDPModule, fully_shard

        owners = Counter(id(one) for _, one in model.named_parameters(remove_duplicate=False))
        # A block with a tied parameter stays with the rest.
        blocks = [block for block in _blocks(model) if {owners[id(one)] for one in block.parameters()} == {1}]
        _check_parameters(model, blocks)
        for module in model.modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                module.sparse = False  # the same gradient, in a form that can be reduce-scattered
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        for module in (*blocks, model):
            allocate(module, device)
            fully_shard(module, mesh=mesh, reshard_after_forward=module is not model)
            assert isinstance(module, FSDPModule)
            module.set_gradient_divide_factor(1.0)  # sum, since the update divides once, by the count
            module.set_force_sum_reduction_for_comms(True)
        self._routes = Routes(model, blocks, group)

    def end_evaluation_batch(self) -> None:
        self._routes.end_without_backward()

    def reducer(self, parameters: Sequence[Tensor], group: Group, subset: bool) -> Reducer:
        return ShardReducer(parameters, self._routes)

    def to_stored(self, state: Any, keep: bool) -> Any:
        from torch.distributed.tensor import DTensor

        def unshard(tensor: Tensor) -> Tensor | None:
            if not isinstance(tensor, DTensor):
                return tensor
            whole = tensor.full_tensor()
            return whole.cpu() if keep else None

        return map_tensors(unshard, state)


def _check_parameters(model: nn.Module, blocks: Sequence[nn.Module]) -> None:
    block_of = {one: block for block in blocks for one in block.parameters()}
    first: dict[nn.Module | None, tuple[str, torch.dtype]] = {}
    for name, parameter in model.named_parameters():
        if not parameter.ndim:
            raise StokerError(
                f"--parallel fsdp cannot shard {name}, which has no dimension; give it the shape (1,)"
            )
        if not parameter.is_contiguous():
            raise StokerError(f"--parallel fsdp cannot shard {name}, which is not contiguous")
        if parameter.requires_grad:
            other, dtype = first.setdefault(block_of.get(parameter), (name, parameter.dtype))
            if dtype != parameter.dtype:
                raise StokerError(
                    f"--parallel fsdp cannot shard {other} and {name} together, since they are {dtype} and "
                    f"{parameter.dtype}; give them one type, or put each in a block of an nn.ModuleList"
                )


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield child
        else:
            yield from _blocks(child)


class ShardReducer(Reducer):
    """FSDP reduce-scatters the gradients. This all-reduces the totals and the squared gradient norm."""

    totals: ReducedTotals

    def __init__(self, parameters: Sequence[Any], routes: Routes) -> None:
        self._parameters, self._routes, self._norm_dtype = parameters, routes, totals_dtype(parameters)
        self.totals = ReducedTotals(
            torch.zeros(ReducedTotals.SIZE + 1, dtype=torch.float64, device=parameters[0].device)
        )

    def backward(self, objective: Tensor, last: bool) -> None:
        self._routes.backward(objective)

    def finish(self) -> Tensor:
        squares = self.totals.extra[0].add_(norm_of(self._local(), self._norm_dtype) ** 2)
        with catch_lost_rank():
            dist.all_reduce(self.totals.numbers)
        return squares.sqrt()

    def scale(self, factor: Tensor | float) -> None:
        torch._foreach_mul_(
            self._local(), factor.to(self._norm_dtype) if isinstance(factor, Tensor) else factor
        )

    def _local(self) -> list[Tensor]:
        gradients = [one.grad.to_local() for one in self._parameters if one.grad is not None]
        return gradients or [self.totals.numbers.new_zeros(1, dtype=self._norm_dtype)]  # torch refuses none
