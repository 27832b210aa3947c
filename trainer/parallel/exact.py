"""`--parallel exact`: data parallelism in which the number of ranks changes no bit of the weights."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from loader_workers import StokerError
from trainer.job import Job
from trainer.options import RunOptions
from trainer.parallel.base import Parallelism
from trainer.parallel.buckets import BucketReducer
from trainer.parallel.reducer import clear_gradients
from trainer.ranks.group import Group, catch_lost_rank


class Exact(Parallelism):
    is_exact = True
    single_threaded = True  # CPU kernels split their sums by thread, and torchrun sets the count by ranks
    independent_micro_batches = True

    def configure(self, job: Job, options: RunOptions) -> None:
        super().configure(job, options)
        if job.lockstep:
            raise StokerError(
                "--parallel exact does not support a lockstep job, whose result depends on the ranks"
            )

    def bucket_reducer(self, parameters: Sequence[Tensor], group: Group, subset: bool) -> BucketReducer:
        return ExactReducer(parameters, group, subset)


class ExactReducer(BucketReducer):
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
        return max(1, self._group.max_async(batches)())

    def backward(self, objective: Tensor, last: bool) -> None:
        super().backward(objective, last=False)

    def end_round(self) -> None:
        self._mark_used()
        for bucket, total, slices in zip(self._buckets, self._sums, self._slices, strict=True):
            if self._group.size > 1:
                with catch_lost_rank():
                    dist.all_to_all_single(slices, bucket.flat)
            for piece in slices.chunk(self._group.size):
                total += piece
        self.totals.clear()
        clear_gradients(self._parameters)

    def _bucket_bytes(self) -> float:
        return float("inf")  # nothing overlaps, so fewer collectives are better

    def _reduce(self) -> None:
        for bucket, total in zip(self._buckets, self._sums, strict=True):
            if self._group.size == 1:
                bucket.flat.copy_(total)
            else:
                with catch_lost_rank():
                    dist.all_gather(list(bucket.flat.chunk(self._group.size)), total)
