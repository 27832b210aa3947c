"""Makes an optimizer that was not written for shards give the result that it gives on whole tensors.

Arithmetic and reductions on DTensors are right. But `.item()` gives one shard's number, assigning to `.data`
does nothing, random numbers repeat in each shard, and a write through an index changes a copy.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Muon, Optimizer
from torch.overrides import TorchFunctionMode

from loader_workers import StokerError
from trainer.compat.optim import has_step_hooks
from trainer.parallel.base import is_custom
from trainer.ranks.shards import copy_shard, is_sharded

_READS = {
    "item",
    "tolist",
    "numpy",
    "__array__",
    "__float__",
    "__int__",
    "__bool__",
    "__index__",
    "__format__",
}
_DRAWS = {"rand_like", "randn_like", "randint_like", "bernoulli", "normal"}
_DRAWS_IN_PLACE = {"normal_", "uniform_", "bernoulli_", "exponential_", "random_"}
_INDEXING = {"__getitem__", "__setitem__", "select", "narrow"}


@contextmanager
def step_on_shards(optimizer: Optimizer) -> Iterator[None]:
    try:
        if type(optimizer) is Muon and not has_step_hooks(optimizer):
            with _MuonOnWholeMatrices():
                yield
        elif is_custom(optimizer):
            with _AsIfWhole():
                yield
            shard_state(optimizer)
        else:
            yield
    except RuntimeError as error:
        if not re.search("DTensor|[Ss]harding", str(error)):
            raise
        raise _unsupported(f"does what torch cannot do to a sharded tensor: {error}") from None


def shard_state(optimizer: Optimizer) -> None:
    """Shard an optimizer's state as its parameters are, since a checkpoint holds and restores rows.

    A product of matrices, as in Muon, may leave partial sums, and a job's own code leaves whole tensors.
    """
    for parameter, state in optimizer.state.items():
        for key, value in state.items() if isinstance(state, dict) and is_sharded(parameter) else ():
            if isinstance(value, Tensor) and value.shape == parameter.shape:
                state[key] = _sharded_like(parameter, value)


class _AsIfWhole(TorchFunctionMode):
    """Every rank runs the same optimizer step, so any operation in it may all-gather."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if not (args and is_sharded(tensor := args[0])):
            return func(*args, **kwargs)
        if name in _READS:
            return func(tensor.full_tensor(), *args[1:], **kwargs)
        if name == "__set__" and func.__self__.__name__ == "data":
            tensor.detach().copy_(_sharded_like(tensor, args[1]))
            return None
        if name in _INDEXING and tensor.ndim:
            raise _unsupported("indexes a sharded tensor; do that in the job's step")
        if name in _DRAWS or name in _DRAWS_IN_PLACE:
            wholes = (one.full_tensor() if is_sharded(one) else one for one in args)
            drawn = _sharded_like(tensor, func(*wholes, **kwargs))
            return drawn if name in _DRAWS else tensor.copy_(drawn)
        return func(*args, **kwargs)


class _MuonOnWholeMatrices(TorchFunctionMode):
    """torch's Muon casts each update to bf16, orthogonalizes it, and adds the result to the parameter.

    On shards, orthogonalizing takes 11 to 16 collectives, rounds partial sums to bf16, and fails for a matrix
    of one row. So the cast all-gathers the update, and the addition takes this rank's rows.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.bfloat16 and is_sharded(args[0]):
            return args[0].bfloat16().full_tensor()
        if func is Tensor.add_ and is_sharded(args[0]) and isinstance(args[1], Tensor):
            args = args[0], _sharded_like(*args)
        return func(*args, **kwargs or {})


def _sharded_like(like: Any, value: Any) -> Tensor:
    if is_sharded(value):
        same = value.placements == like.placements
        return value if same else value.redistribute(placements=like.placements)
    copy_shard(sharded := torch.empty_like(like, dtype=value.dtype), value)
    return sharded


def _unsupported(what: str) -> StokerError:
    return StokerError(f"--parallel fsdp does not support this optimizer, or a hook on it, which {what}")
