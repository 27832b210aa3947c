"""`update`: one optimizer's step, with accumulation, precision, reduction, clipping and skipping."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from loader_workers import StokerError
from loader_workers.seeds import derive
from trainer.buckets import Buckets, ExactBuckets
from trainer.device import Device
from trainer.group import Group
from trainer.job import Loss
from trainer.optimizers import parameters_of, step_unless
from trainer.options import Options
from trainer.reduce import Alone, Reducer, clear
from trainer.schedule import Schedule
from trainer.stop import Stopped
from trainer.sums import Sums, checked
from trainer.timing import Clock
from trainer.weights import Average, Buffers

_SCALE_GROWTH_STEPS = 2000


class Outcome(NamedTuple):
    skipped: float = 0.0
    loss: float = math.nan
    gradient_norm: float = math.nan


@dataclass(frozen=True)
class Rig:
    """What all of a run's optimizers work on."""

    model: nn.Module
    buffers: Buffers
    average: Average
    options: Options
    device: Device
    group: Group
    clock: Clock


class Updater:
    def __init__(self, rig: Rig, optimizer: Optimizer, schedule: Schedule, examples: int) -> None:
        """`examples` is roughly a step's count, which sets where fp16's loss scale starts."""
        self.optimizer, self.schedule = optimizer, schedule
        self.sums = Sums()
        self.skips = 0
        self.known = Outcome()
        """The latest outcome that the host has read."""
        self.rate = math.nan
        self._rig = rig
        self._pending: Callable[[], Sequence[float]] = lambda: self.known
        self._parameters: list[Tensor] = []
        self._reducer: Reducer
        # The loss is a sum, so it needs a smaller scale than a mean would.
        self._scale = torch.tensor(2.0 ** (16 - examples.bit_length()), device=rig.device.torch)
        self._good_steps = torch.zeros((), device=rig.device.torch)
        self._scaling = rig.options.precision == "fp16"

    def update(self, loss: Callable[[Any, Any], Loss], batches: Sequence[Any], seed: int) -> None:
        rig = self._rig
        self._track_parameters()
        clear(self._parameters)  # of whatever a job's own backward pass left
        before = rig.buffers.read()
        try:
            after = self._accumulate(loss, batches, seed, before)
        except Stopped:
            rig.buffers.write(before)
            raise
        rig.clock.enter("reduce")
        norm = self._reducer.finish()
        total, count = self._reducer.header.total, self._reducer.header.count
        rig.clock.enter("update")
        factor = (count * self._scale if self._scaling else count).reciprocal()
        norm = norm * factor
        good = norm < math.inf  # also false for a NaN, as where nothing was counted
        if rig.options.optim.clip:
            factor = factor * (rig.options.optim.clip / (norm + 1e-6)).clamp(max=1.0)
        self._reducer.scale(factor)
        self.schedule.apply()
        self.rate = self.optimizer.param_groups[0].get("lr", math.nan)
        step_unless(self.optimizer, bad := ~good)
        clear(self._parameters)
        if before:
            rig.buffers.settle(before, after, good, rig.group.size)
        rig.average.update(self._parameters, self.schedule.position, good)
        if self._scaling:
            self._rescale(good | (count == 0))
        # Reading this update's outcome now would stall the GPU. So the schedule moves on in hope,
        # and is held back once after the next update if this one turns out to have been skipped.
        self.known = self.outcome()
        self._pending = rig.device.read_later(torch.stack([bad.to(norm.dtype), total / count, norm]))
        if self.known.skipped:
            self.skips += 1
        else:
            self.schedule.advance()

    def carry(self, vote: int) -> Callable[[], int]:
        """Send a vote with the gradients of the update under way. The result gives the votes' sum."""
        return self._reducer.header.carry(vote)

    def outcome(self) -> Outcome:
        """Of the latest update. Waits for the device."""
        return Outcome(*self._pending())

    def state_dict(self) -> dict[str, Any]:
        return {
            "schedule": self.schedule.state_dict(),
            "pending": list(self.outcome()),
            "skips": self.skips,
            "scale": [self._scale, self._good_steps],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.schedule.load_state_dict(state["schedule"])
        self.known, self.skips = Outcome(*state["pending"]), state["skips"]
        self._scale, self._good_steps = (one.to(self._scale.device) for one in state["scale"])

    def _accumulate(
        self, function: Callable[[Any, Any], Loss], batches: Sequence[Any], seed: int, before: list[Tensor]
    ) -> list[Tensor]:
        """Run this rank's micro-batches. Returns the buffers that they leave."""
        rig, after = self._rig, None
        real = getattr(batches, "real", len(batches))  # the rest only keep ranks in lockstep
        rounds, remaining = self._reducer.begin(len(batches)), iter(batches)
        for round_ in range(rounds):
            batch = next(remaining, None)
            if batch is not None:
                rig.clock.enter("forward")
                rig.device.seed(derive(seed, rig.group.rank + round_ * rig.group.size))
                with rig.device.autocast():
                    loss = checked(function(rig.model, batch))
                rig.clock.enter("backward")
                total, count = loss.total.reshape(()), loss.count
                if round_ < real:
                    self.sums.add(loss)
                else:
                    total, count = total * 0, 0
                objective = total * self._scale if self._scaling else total
                self._reducer.header.add(total.detach(), count)
                self._reducer.backward(objective, last=round_ == rounds - 1)
                if before and rig.options.parallel == "exact":
                    after = after or rig.buffers.read()  # those of the first micro-batch
                    rig.buffers.write(before)
            if rig.options.parallel == "exact":
                rig.clock.enter("reduce")
            self._reducer.end_round()
        return after or rig.buffers.read()

    def _track_parameters(self) -> None:
        """A job may freeze and thaw parameters as it goes."""
        parameters = [one for one in parameters_of(self.optimizer) if one.requires_grad]
        if not parameters:
            raise StokerError("the optimizer has no parameter that requires a gradient")
        if list(map(id, parameters)) == list(map(id, self._parameters)):
            return
        if self._parameters and isinstance(self._reducer, Buckets):
            self._reducer.close()
        self._parameters, rig = parameters, self._rig
        if rig.options.parallel == "fsdp":
            from trainer.fsdp import Shards  # slow to import

            self._reducer = Shards(parameters)
        else:
            owned = set(parameters_of(self.optimizer))
            subset = any(one.requires_grad and one not in owned for one in rig.model.parameters())
            if rig.options.parallel == "exact":
                self._reducer = ExactBuckets(parameters, rig.group, subset)
            elif rig.group.size > 1:
                self._reducer = Buckets(parameters, rig.group, subset)
            else:
                self._reducer = Alone(parameters, subset)

    def _rescale(self, good: Tensor) -> None:
        """Halve the loss scale after an overflow, and double it after a long run without one."""
        self._good_steps = (self._good_steps + 1) * good
        grow = self._good_steps >= _SCALE_GROWTH_STEPS
        self._scale = (self._scale * torch.where(good, 1.0 + grow, 0.5)).clamp(2.0**-24, 2.0**24)
        self._good_steps = self._good_steps * ~grow
