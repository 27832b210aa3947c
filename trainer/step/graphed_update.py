"""`--cuda_graphs`: an update as a graph for each micro-batch, and a graph from the gradients to the weights.

Between the graphs, gradients are accumulated and all-reduced as usual, for any micro-batches and ranks.
"""

import logging
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from loader_workers import StokerError
from trainer.compat.modules import EXTRA_STATE
from trainer.compat.transformers import as_if_capturing
from trainer.graphs.graph import Graph, GraphCache, refuse_cudnn_dropout
from trainer.graphs.micro_batches import MicroBatchGraphs
from trainer.graphs.result import Result
from trainer.job import Loss
from trainer.model.buffers import named_buffers
from trainer.options import RunOptions
from trainer.parallel.base import is_custom
from trainer.parallel.buckets import BucketReducer
from trainer.parallel.reducer import clear_gradients
from trainer.step.gradient_hooks import hooks_seeing_means
from trainer.step.parameters import TrainedParameters
from trainer.step.scaling import Number
from trainer.step.update import StepNumbers, Updater

log = logging.getLogger("stoker")

_FP32_ROUNDING, _OTHER_ROUNDING = 1e-4, 2e-2


def tolerance_for(options: RunOptions) -> float:
    """How far a replay may be from an eager run. A compiled loss may get new kernels after a capture."""
    if options.deterministic and not options.compile:
        return 0.0
    return _FP32_ROUNDING if options.precision == "fp32" else _OTHER_ROUNDING


class GraphedUpdater(Updater):
    """Whatever has no graph yet runs the same code eagerly, and so the same kernels."""

    _reducer: BucketReducer

    def __init__(self, *arguments: Any, tolerance: float, job_state: Callable[[], Any], **named: Any) -> None:
        """The other arguments are `Updater`'s."""
        super().__init__(*arguments, **named)
        for name, _ in named_buffers(self._model):
            if name.endswith(EXTRA_STATE):
                raise StokerError(f"--cuda_graphs does not support extra state ({name}); make it a buffer")
        refuse_cudnn_dropout(self._model)
        self._job_state = job_state
        self._loss: Any = None
        self._micro_batches = MicroBatchGraphs(
            self._gradients, self._roots, tolerance, self._device, self._progress
        )
        self._steps = GraphCache[Graph[StepNumbers]]()
        self._scalars: dict[Hashable, tuple[Tensor, Number]] = {}
        if not _can_capture(self.optimizer):
            log.info(
                f"--cuda_graphs captures forward and backward, but not this {type(self.optimizer).__name__}: "
                "only torch's fused SGD, Adam and AdamW, without hooks, can skip a step on the GPU"
            )

    def drop_graphs(self) -> None:
        self._micro_batches.check_all()
        self._clear()

    def _clear(self) -> None:
        self._micro_batches.clear()
        self._steps.clear()

    def _make_reducer(self, trained: TrainedParameters) -> BucketReducer:
        return self._parallelism.bucket_reducer(trained.parameters, self._group, subset=False)

    def _track_parameters(self, followers: tuple[Updater, ...]) -> None:
        before = self._reducer
        super()._track_parameters(followers)
        if self._reducer is not before:
            self._clear()

    def _micro_batch(
        self, function: Callable[[Any, Any], Loss], batch: Any, seed: int, real: bool, last: bool
    ) -> None:
        self._loss = function
        result = self._micro_batches.run(batch, seed)
        self._timer.enter("backward")
        self._add_to_sums(result.loss())
        self._reducer.add_gradients(result.gradients)

    def _gradients(self, batch: Any) -> Result:
        """This micro-batch's own gradients. The sums of the earlier micro-batches stay in `.grad`."""
        sums = [one.grad for one in self._parameters]
        clear_gradients(self._parameters)
        with as_if_capturing():
            loss = self._forward(self._loss, batch)
            if loss.total.requires_grad:
                with hooks_seeing_means(self._parameters, self._loss_scale, loss.count, loss.count):
                    inputs = self._parameters if self._trained.subset else None
                    self._loss_scale.apply(loss.total).backward(inputs=inputs)
        gradients = [None if one.grad is None else one.grad.to_dense() for one in self._parameters]
        for parameter, total in zip(self._parameters, sums, strict=True):
            parameter.grad = total
        return Result.of(loss, gradients)

    def _roots(self) -> Mapping[str, Any]:
        return {"model": self._model, "run.state": self._job_state(), "the loss": self._loss}

    def _step(self, average_weight: Number) -> StepNumbers:
        optimizers = self._trained.optimizers
        if not all(map(_can_capture, optimizers)):
            return self._step_eagerly(average_weight)
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        rates = [self._on_device(number, group["lr"]) for number, group in enumerate(groups)]
        weight = self._on_device("average", average_weight if self._average.enabled else 0.0)
        step = partial(super()._step, weight)
        settings = [
            [value for key, value in group.items() if key not in ("params", "lr")] for group in groups
        ]
        key = repr(settings), tuple(one.grad is None for one in self._parameters)
        if key not in self._steps:
            capture = self._steps.is_warm(key)
            with _overridden(groups, rates, capture):
                if not capture:
                    return step()
                self._steps[key] = Graph(step, self._steps.pool())
        return self._steps[key].replay()

    def _step_eagerly(self, average_weight: Number) -> StepNumbers:
        addresses = [one.data_ptr() for one in self._parameters]
        numbers = super()._step(average_weight)
        if addresses != [one.data_ptr() for one in self._parameters]:
            raise StokerError(
                "--cuda_graphs needs parameters that stay where they are, but the optimizer "
                "assigns to their `.data`; change them in place, as with `copy_`"
            )
        return numbers

    def _on_device(self, name: Hashable, value: Number) -> Tensor:
        """A number that changes from step to step, at an address that does not."""
        tensor, held = self._scalars.get(name) or (
            torch.empty((), dtype=torch.float32, device=self._device.torch),
            None,
        )
        if isinstance(value, Tensor) or value != held:
            self._scalars[name] = tensor.fill_(value), value
        return tensor


def _can_capture(optimizer: Optimizer) -> bool:
    plain = type(optimizer) in (SGD, Adam, AdamW) and not is_custom(optimizer)
    return plain and all(group["fused"] for group in optimizer.param_groups)


@contextmanager
def _overridden(groups: list[dict[str, Any]], rates: list[Tensor], capturable: bool) -> Iterator[None]:
    """Set the rates for one step only, so that schedulers and checkpoints see the job's own groups."""
    before = [dict(group) for group in groups]
    for group, rate in zip(groups, rates, strict=True):
        group["lr"] = rate
        if "capturable" in group:
            group["capturable"] = capturable
    try:
        yield
    finally:
        for group, settings in zip(groups, before, strict=True):
            group.update(settings)
