"""One optimizer's update: gradient accumulation, all-reduce, clipping, and skipping if not finite."""

import math
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from loader_workers import StokerError
from loader_workers.plan.seeds import derive
from trainer.job import Loss
from trainer.model.average import WeightAverage
from trainer.model.buffers import Buffers
from trainer.parallel.base import Parallelism, is_custom
from trainer.parallel.reducer import Reducer, clear_gradients
from trainer.ranks.rank import Rank
from trainer.stateful import NamedParts, Stateful
from trainer.step.gradient_hooks import hooks_seeing_means
from trainer.step.metric_sums import MetricSums, checked
from trainer.step.optimizers import step_unless
from trainer.step.scaling import LossScale, Number, OutcomeSums, UpdateOutcome, scaling_for
from trainer.step.schedule import Schedule


class Streak(NamedTuple):
    """The latest updates in a row whose gradients were not finite."""

    length: int = 0
    first_step: int = 0

    def after(self, outcome: UpdateOutcome, step: int) -> "Streak":
        if outcome.empty or not (outcome.skipped or self.length):
            return self
        return Streak(self.length + 1, self.first_step or step) if outcome.skipped else Streak()


class StepNumbers(NamedTuple):
    """The arguments of `UpdateOutcome.of`, which may still be on the device."""

    skip: Number
    norm: Number
    divisor: Number
    total: Number
    counted: Number


class Updater(Stateful):
    def __init__(
        self,
        optimizer: Optimizer,
        schedule: Schedule,
        loss_scale: LossScale,
        *,
        clip: float | None,
        model: nn.Module,
        average: WeightAverage,
        parallelism: Parallelism,
        rank: Rank,
    ) -> None:
        self.optimizer, self.schedule = optimizer, schedule
        self.sums = MetricSums()
        """The sums of the losses and metrics since the last report."""
        self.window = OutcomeSums()
        """The updates since the last report, up to `known_outcome` at least."""
        self.skips = 0
        self.streak = Streak()
        """The streak up to `known_outcome`."""
        self.stepping = False
        """The weights are being changed, so an error now would leave a part of an update behind."""
        self.known_outcome = UpdateOutcome()
        """The outcome of the update before the latest, which can be read without a device sync."""
        self.known_step = 0
        """The step of `known_outcome`."""
        self.latest_step = 0
        self.learning_rate = math.nan
        self._loss_scale, self._scaling = loss_scale, scaling_for(rank.device, clip)
        self._model, self._buffers, self._average = model, Buffers(model, rank.group), average
        self._device, self._group = rank.device, rank.group
        self._timer, self._progress = rank.timer, rank.progress
        self._read_outcome: Callable[[], UpdateOutcome] = lambda: self.known_outcome
        self._parallelism, self._discarding = parallelism, False
        self._window_has_latest = True
        self._has_new_buffers = False  # from a forward pass whose update has not begun
        self._parameters: list[Tensor] = []
        self._reducer = Reducer()

    def update(
        self,
        loss: Callable[[Any, Any], Loss],
        batches: Sequence[Any],
        seed: int,
        padding: Collection[int] = (),
        before_reducing: Callable[[], object] | None = None,
    ) -> None:
        """Batches at the positions in `padding` are run, for FSDP's collectives, but do not count.

        `before_reducing` is called after the last backward pass, while `add_vote` may still be called.
        """
        self._track_parameters()
        clear_gradients(self._parameters)  # a job's own backward pass may have left some
        if has_buffers := bool(self._buffers):
            self._buffers.begin()
            self._has_new_buffers = True
        try:
            self._accumulate(loss, batches, seed, padding, before_reducing)
        except Exception:
            with suppress(RuntimeError):  # after some errors CUDA refuses all work
                self.undo_forward_passes()
            raise
        self._timer.enter("reduce" if self._group.size > 1 else "update")
        self._reducer.finish()
        if has_buffers and not self._discarding:
            self._buffers.share()
        self._timer.enter("update")
        if self._discarding:
            return clear_gradients(self._parameters)
        if is_custom(self.optimizer):  # the optimizer may add noise, which must be the same on every rank
            self._device.seed(derive(seed, "optimizer"))
        self.stepping, self._has_new_buffers = True, False
        self.schedule.apply()
        self.learning_rate = self.optimizer.param_groups[0].get("lr", math.nan)
        numbers = self._step(self._average.weight_after(self.schedule.position))
        clear_gradients(self._parameters)
        if has_buffers:
            self._buffers.undo_if(numbers.skip)
        # Advance the schedule without waiting for this update's skip flag, which would stall the GPU.
        # If the flag turns out to be set, the next update does not advance the schedule.
        self.known_outcome, self.known_step = self.outcome(), self.latest_step
        self._read_outcome = self._scaling.outcome(*numbers)
        if not self._window_has_latest:
            self.window.add(self.known_outcome)
        self._window_has_latest = False
        self.streak = self.streak.after(self.known_outcome, self.latest_step)
        if self.known_outcome.skipped:
            self.skips += 1
            self.schedule.hold()
        else:
            self.schedule.advance()
        self.latest_step, self.stepping = self._progress.step + 1, False

    def undo_forward_passes(self) -> None:
        """Restore the buffers, after an update that has failed before the optimizer's step."""
        if self._has_new_buffers:
            self._buffers.undo()

    def completed_window(self) -> OutcomeSums:
        """`window`, with the latest update. Waits for the device."""
        if not self._window_has_latest:
            self.window.add(self.outcome())
            self._window_has_latest = True
        return self.window

    @contextmanager
    def discarding(self) -> Iterator[None]:
        """Updates run their forward and backward passes, but step nothing and are not reported."""
        sums, self.sums, self._discarding = self.sums, MetricSums(), True
        yield
        self.sums, self._discarding = sums, False

    def close(self) -> None:
        """Take the reducer's hooks off the parameters."""
        self._reducer.close()

    def drop_graphs(self) -> None:
        """Called before job code that may change the loss, and at the end. Raises if a graph was wrong."""

    def add_vote(self, vote: int) -> Callable[[], int]:
        """All-reduce a vote with the gradients of the update under way. The result gives the votes' sum."""
        return self._reducer.totals.add_vote(vote)

    def outcome(self) -> UpdateOutcome:
        """The outcome of the latest update. Waits for the device."""
        return self._read_outcome()

    def latest_streak(self) -> "Streak":
        """The streak up to the latest update. Waits for the device."""
        return self.streak.after(self.outcome(), self.latest_step)

    def state_dict(self) -> dict[str, Any]:
        return {
            "streak": [*self.streak, self.latest_step],
            "schedule": self.schedule.state_dict(),
            "pending": list(self.outcome()),
            "skips": self.skips,
            "scale": self._loss_scale.state_dict(),
        }

    def check(self, saved: Mapping[str, Any]) -> None:
        self.schedule.check(saved["schedule"])

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.schedule.load_state_dict(saved["schedule"])
        self.known_outcome, self.skips = UpdateOutcome(*saved["pending"]), saved["skips"]
        self._loss_scale.load_state_dict(saved["scale"])
        length, first_step, self.latest_step = saved["streak"]
        self.streak = Streak(length, first_step)

    def _accumulate(
        self,
        function: Callable[[Any, Any], Loss],
        batches: Sequence[Any],
        seed: int,
        padding: Collection[int],
        before_reducing: Callable[[], object] | None,
    ) -> None:
        """Run forward and backward on this rank's micro-batches."""
        independent = self._parallelism.independent_micro_batches
        rounds, remaining = self._reducer.begin(len(batches)), iter(batches)
        for round_ in range(rounds):
            batch = next(remaining, None)
            if batch is not None:
                self._timer.enter("forward")
                own_seed = derive(seed, self._group.rank + round_ * self._group.size)
                self._micro_batch(function, batch, own_seed, round_ not in padding, round_ == rounds - 1)
                if independent and self._buffers:
                    self._buffers.keep()
                    self._buffers.undo()
            if before_reducing and round_ == rounds - 1:
                before_reducing()
            if independent:
                self._timer.enter("reduce")
            self._reducer.end_round()

    def _micro_batch(
        self, function: Callable[[Any, Any], Loss], batch: Any, seed: int, real: bool, last: bool
    ) -> None:
        self._device.seed(seed)
        loss = self._forward(function, batch)
        self._timer.enter("backward")
        if real:
            self._reducer.totals.add(*self.sums.add(loss))
        with hooks_seeing_means(self._parameters, self._loss_scale, loss.count, self._reducer.totals.count):
            self._reducer.backward(self._loss_scale.apply(loss.total if real else loss.total * 0), last)

    def _forward(self, function: Callable[[Any, Any], Loss], batch: Any) -> Loss:
        with self._device.autocast():
            return checked(self._parallelism.forward(function, self._model, batch))

    def _step(self, average_weight: Number) -> StepNumbers:
        """From the summed gradients to the new weights. A CUDA graph may capture it."""
        norm, total, count = self._reducer.norm(), self._reducer.totals.total, self._reducer.totals.count
        divisor = self._loss_scale.apply(count)
        factor, skip = self._scaling.factor_and_skip(norm, divisor)
        self._reducer.scale(factor)
        with self._parallelism.optimizer_step(self.optimizer):
            step_unless(self.optimizer, skip)
        if self._average.enabled:
            self._average.update(self._parameters, average_weight, skip)
        if self._loss_scale.enabled:
            self._loss_scale.update((skip == 0) | (count == 0))
        return StepNumbers(skip, norm, divisor, total, count)

    def _track_parameters(self) -> None:
        """Make a new reducer if the job has frozen or unfrozen parameters since the last update."""
        parameters = [
            one for group in self.optimizer.param_groups for one in group["params"] if one.requires_grad
        ]
        if not parameters:
            raise StokerError("the optimizer has no parameter that requires a gradient")
        if len(parameters) == len(self._parameters) and all(map(operator.is_, parameters, self._parameters)):
            return
        owned = set(parameters)
        subset = any(one.requires_grad and one not in owned for one in self._model.parameters())
        self._average.track(parameters)
        self._reducer.close()
        self._parameters = parameters
        self._reducer = self._make_reducer(subset)

    def _make_reducer(self, subset: bool) -> Reducer:
        return self._parallelism.reducer(self._parameters, self._group, subset)


class Updaters(NamedParts[Updater]):
    """An updater for each of the job's optimizers, by name."""

    @property
    def first(self) -> Updater:
        return next(iter(self.values()))

    def of(self, optimizer: Optimizer) -> Updater:
        for updater in self.values():
            if updater.optimizer is optimizer:
                return updater
        raise StokerError("`run.update` needs one of `run.optimizers`, since only those are checkpointed")
