"""Summing gradients over micro-batches and ranks, in an order that a restart cannot change.

torch's DDP regroups its buckets after the first step, so a resumed run would sum in another order;
and it cannot serve a rank that has no micro-batch. These buckets are fixed.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from loader_workers import StokerError
from trainer.group import Group, talking
from trainer.reduce import Header, clear, header_dtype

BUCKET_BYTES = 16 << 20
_EXCHANGE_BYTES = 2 << 20  # over all ranks. Below this, gloo's ring takes longer for its hops than its bytes
_ALIGN = 16  # elements, so that fused kernels can use vector loads


class _Bucket:
    """Parameters of one type, whose gradients are views of one flat tensor."""

    def __init__(self, parameters: list[Tensor], like: Tensor, tail: int, multiple: int) -> None:
        self.parameters = parameters
        sizes = [one.numel() + -one.numel() % _ALIGN for one in parameters]
        end = sum(sizes)
        self.flat = like.new_zeros(end + tail + -(end + tail) % multiple)
        self.gradients, self.tail = self.flat[:end], self.flat[end : end + tail]
        self.views = [
            # The parameter's own layout, channels-last for one, as fused optimizers require.
            piece.as_strided(one.shape, torch.empty_like(one, device="meta").stride())
            for one, piece in zip(parameters, self.gradients.split(sizes) if sizes else [], strict=True)
        ]
        self.awaited = 0

    def squares(self, dtype: torch.dtype) -> Tensor:
        gradients = self.gradients
        if gradients.is_cpu and gradients.dtype == dtype:  # BLAS takes half the time
            return gradients.dot(gradients)
        return torch.linalg.vector_norm(gradients, dtype=dtype).square()


class Buckets:
    """Reduces each bucket as soon as the step's last backward pass has filled it.

    The header, with which parameters were used, rides at the end of the last bucket, so an update of
    a small model is one collective.
    """

    def __init__(self, parameters: Sequence[Tensor], group: Group, subset: bool) -> None:
        """With `subset`, the model has other parameters, whose gradients must not be computed."""
        self._parameters, self._group = list(parameters), group
        self._inputs = self._parameters if subset else None
        self._buckets = _divide(self._parameters, self._bucket_bytes(), group.size)
        self.header = Header(self._buckets[-1].tail)
        self._homes = {
            id(parameter): (place, view)
            for place, bucket in enumerate(self._buckets)
            for parameter, view in zip(bucket.parameters, bucket.views, strict=True)
        }
        self._arrived: set[int] = set()
        self._updating = self._overlapping = self._used_all = False
        self._works: list[Any] = []
        self._hooks = [one.register_post_accumulate_grad_hook(self._on_gradient) for one in parameters]

    def begin(self, batches: int) -> int:
        self.header.numbers.zero_()
        self._updating, self._used_all = True, False
        return batches

    def backward(self, objective: Tensor, last: bool) -> None:
        self._overlapping = last and len(self._buckets) > 1
        self._arrived.clear()
        for bucket in self._buckets:
            bucket.awaited = len(bucket.parameters)
        if objective.requires_grad:
            objective.backward(inputs=self._inputs)
        self._overlapping = False

    def end_round(self) -> None:
        pass

    def finish(self) -> Tensor:
        self._reduce()
        self._updating = False
        # As in plain PyTorch, a parameter that no micro-batch used has no gradient, and so no
        # weight decay. Finding out costs a device sync, but only on a rank that missed one.
        users = [1] * len(self._parameters) if self._used_all else self.header.own.tolist()
        for parameter, count in zip(self._parameters, users, strict=True):
            if count and parameter.grad is None:
                parameter.grad = self._homes[id(parameter)][1]
        squares = [bucket.squares(self.header.numbers.dtype) for bucket in self._buckets]
        return (squares[0] if len(squares) == 1 else torch.stack(squares).sum()).sqrt()

    def scale(self, factor: Tensor) -> None:
        for bucket in self._buckets:
            if bucket.views:  # not the padding between them, where a NaN would stay for good
                torch._foreach_mul_(bucket.views, factor)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _bucket_bytes(self) -> float:
        return BUCKET_BYTES

    def _complete(self) -> None:
        """Note which parameters have a gradient here. The others' places still hold an old one."""
        used = [one.grad is not None for one in self._parameters]
        if all(used):
            self._used_all = True
            self.header.own.fill_(1)
        else:
            self.header.own.copy_(torch.tensor(used, dtype=self.header.own.dtype), non_blocking=True)
            torch._foreach_zero_([self._homes[id(one)][1] for one in self._parameters if one.grad is None])

    def _reduce(self) -> None:
        self._complete()
        flat, ranks = self._buckets[0].flat, self._group.size
        small = len(self._buckets) == 1 and flat.nbytes * ranks <= _EXCHANGE_BYTES
        if small and flat.is_cpu and self._group.few:
            flat.copy_(functools.reduce(torch.add, self._group.exchange(flat)))
            return
        with talking():
            while len(self._works) < len(self._buckets):
                self._launch()
            for work in self._works:
                work.wait()
        self._works.clear()

    def _on_gradient(self, parameter: Any) -> None:
        if not self._updating or parameter.grad is None:  # a custom function may give it none
            return
        home, view = self._homes[id(parameter)]
        if parameter.grad is not view:  # a first gradient is copied in, so nothing needs zeroing
            parameter.grad = view.copy_(parameter.grad.detach().to_dense())
        if not self._overlapping:
            return
        if home < len(self._works):
            raise StokerError(
                "a parameter got two gradients in one backward pass; checkpoint with use_reentrant=False"
            )
        if id(parameter) not in self._arrived:
            self._arrived.add(id(parameter))
            self._buckets[home].awaited -= 1
        # Always in the same order, whichever parameters this rank happens to use.
        while len(self._works) < len(self._buckets) - 1 and not self._buckets[len(self._works)].awaited:
            self._launch()

    def _launch(self) -> None:
        self._works.append(dist.all_reduce(self._buckets[len(self._works)].flat, async_op=True))


class ExactBuckets(Buckets):
    """Adds micro-batch gradients in the order of their positions, whichever rank computed them.

    In each round every rank computes one micro-batch, and each rank adds up one slice of them all.
    A rank without a micro-batch sends zeros, which change no bit of a sum that began at +0.
    """

    def __init__(self, parameters: Sequence[Tensor], group: Group, subset: bool) -> None:
        super().__init__(parameters, group, subset)
        self._sums = [torch.zeros_like(bucket.flat.chunk(group.size)[0]) for bucket in self._buckets]
        self._slices = [
            torch.empty_like(bucket.flat) if group.size > 1 else bucket.flat for bucket in self._buckets
        ]

    def begin(self, batches: int) -> int:
        super().begin(batches)
        for total in self._sums:
            total.zero_()
        return max(1, self._group.largest(batches)())

    def backward(self, objective: Tensor, last: bool) -> None:
        super().backward(objective, last=False)

    def end_round(self) -> None:
        self._complete()
        for bucket, total, slices in zip(self._buckets, self._sums, self._slices, strict=True):
            if self._group.size > 1:
                with talking():
                    dist.all_to_all_single(slices, bucket.flat)
            for piece in slices.chunk(self._group.size):
                total += piece
        self.header.numbers.zero_()
        clear(self._parameters)

    def _bucket_bytes(self) -> float:
        return float("inf")  # nothing overlaps, so fewer collectives are better

    def _reduce(self) -> None:
        for bucket, total in zip(self._buckets, self._sums, strict=True):
            if self._group.size == 1:
                bucket.flat.copy_(total)
            else:
                with talking():
                    dist.all_gather(list(bucket.flat.chunk(self._group.size)), total)


def _divide(parameters: list[Tensor], limit: float, multiple: int) -> list[_Bucket]:
    """Buckets in about the order in which gradients arrive: last layer first."""
    groups: list[list[Tensor]] = []
    open_groups: dict[torch.dtype, tuple[list[Tensor], int]] = {}
    for parameter in reversed(parameters):
        members, size = open_groups.get(parameter.dtype, ([], 0))
        if not members or size >= limit:
            members, size = [], 0
            groups.append(members)
        members.append(parameter)
        open_groups[parameter.dtype] = members, size + parameter.nbytes
    header = parameters[0].new_empty(0, dtype=header_dtype(parameters))
    last = groups.pop() if groups[-1][0].dtype == header.dtype else []
    buckets = [_Bucket(members, members[0], 0, multiple) for members in groups]
    return [*buckets, _Bucket(last, header, Header.SIZE + len(parameters), multiple)]
