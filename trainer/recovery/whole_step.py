"""Proves that a survivor's state is that of a whole step, after undoing the step or hook that was broken."""

from collections.abc import Callable

from torch import nn

from loader_workers.protocol import nest
from loader_workers.protocol.messages import digest
from trainer.compat.tensors import version_of
from trainer.periodic.replicas import Replicas
from trainer.periodic.tasks import PeriodicTasks
from trainer.ranks.rank import Rank
from trainer.step.runner import StepRunner
from trainer.step.update import Updaters
from trainer.train_state import TrainState


class NotWhole(Exception):
    """Its message completes "steps were lost, since ..."."""


class WholeStep:
    """For the default step on whole replicas, over gloo.

    Until its update, such a step changes only buffers and the place in the data, which can both be put back.
    But a job's loss or hook could change anything, so the rest is checked.
    """

    def __init__(
        self,
        state: TrainState,
        model: nn.Module,
        steps: StepRunner,
        tasks: PeriodicTasks,
        updaters: Updaters,
        replicas: Replicas,
        rank: Rank,
    ) -> None:
        """This is a collective."""
        self._state, self._steps, self._tasks, self._replicas = state, steps, tasks, replicas
        self._updaters, self._rank = updaters, rank
        self._parameters, self._changes = list(model.parameters()), 0
        self._loss_changes_state, self._steps_begun = False, 0
        self._hear_rank_0()
        steps.around_passes, tasks.after_job_code = self._before_passes, self._hear_rank_0

    def is_delicate(self) -> bool:
        return self._steps.is_past_undoing or self._tasks.is_taking_results

    def restore(self) -> str:
        """The training thread has stopped. Returns the state's checksum, or raises `NotWhole`."""
        if self.is_delicate():
            raise NotWhole("the survivors were interrupted within an update")
        if self._loss_changes_state or (self._steps.is_stepping and self._count_changes() != self._changes):
            raise NotWhole("the job's loss changes weights, the learning rate or `run.state`")
        self._rank.device.synchronize()  # this may be the watchdog's thread, which has another stream
        self._steps.undo_step()
        if self._jobs_state() != self._rank_0s_state:
            raise NotWhole("no survivor had rank 0's `run.state` of the last whole step")
        checksum = self._replicas.checksum() if self._replicas.is_on else ""
        if self._tasks.in_hook and self._replicas.agreed != (self._rank.progress.step, checksum):
            raise NotWhole("a hook was interrupted, and may have changed the weights")
        return checksum

    def _hear_rank_0(self) -> None:
        """A checkpoint has rank 0's `run.state`, so another rank can stand in only if it has the same."""
        self._rank_0s_state = self._rank.group.broadcast(self._jobs_state())

    def _jobs_state(self) -> str:
        return digest(nest.dumps(self._state.state_dict(["job", "flags"])))

    def _before_passes(self) -> Callable[[], None] | None:
        """No counter shows a write through `.data`, so steps 1, 2, 4, 8 and so on are checked bit by bit."""
        self._changes, self._steps_begun = self._count_changes(), self._steps_begun + 1
        if self._steps_begun.bit_count() > 1:
            return None
        before = self._within_reach_of_loss()

        def after_passes() -> None:
            self._loss_changes_state |= self._within_reach_of_loss() != before

        return after_passes

    def _count_changes(self) -> int:
        return sum(map(version_of, self._parameters))

    def _within_reach_of_loss(self) -> list[str]:
        rates = [group.get("lr") for one in self._updaters.values() for group in one.optimizer.param_groups]
        return [self._replicas.checksum(["model"]), self._jobs_state(), repr(rates)]
