"""Proves that a survivor's state is that of a whole step, after undoing the step or hook that was broken."""

from collections.abc import Callable

from loader_workers.protocol import nest
from loader_workers.protocol.messages import digest
from trainer.periodic.replicas import Replicas
from trainer.periodic.tasks import PeriodicTasks
from trainer.ranks.rank import Rank
from trainer.step.runner import StepRunner
from trainer.step.update import Updaters
from trainer.train_state import TrainState

_PROBED_STEPS = 2


class WholeStep:
    """For the default step on whole replicas, over gloo. Until its update, such a step changes only buffers
    and the place in the data, which can both be put back. But a job's loss or hook could change anything.
    """

    def __init__(
        self,
        state: TrainState,
        steps: StepRunner,
        tasks: PeriodicTasks,
        updaters: Updaters,
        replicas: Replicas,
        rank: Rank,
    ) -> None:
        """This is a collective."""
        self._state, self._steps, self._tasks, self._replicas = state, steps, tasks, replicas
        self._updaters, self._rank = updaters, rank
        self._loss_changes_state, self._probed = False, 0
        self._hear_rank_0()
        steps.around_passes, tasks.after_job_code = self._probe, self._hear_rank_0

    def is_delicate(self) -> bool:
        return self._steps.is_past_undoing or self._tasks.is_taking_results

    def restore(self) -> str | None:
        """The training thread has stopped. Returns the state's checksum, or None if it may not be whole."""
        if self.is_delicate() or self._loss_changes_state:
            return None
        self._steps.undo_step()
        if self._jobs_state() != self._rank_0s_state:
            return None
        checksum = self._replicas.checksum() if self._replicas.is_on else ""
        if self._tasks.in_hook and self._replicas.agreed != (self._rank.progress.step, checksum):
            return None
        return checksum

    def _hear_rank_0(self) -> None:
        """A checkpoint has rank 0's `run.state`, so another rank can stand in only if it has the same."""
        self._rank_0s_state = self._rank.group.broadcast(self._jobs_state())

    def _jobs_state(self) -> str:
        return digest(nest.dumps(self._state.state_dict(["job", "flags"])))

    def _probe(self) -> Callable[[], None]:
        """Watch the first steps for a loss that changes weights, settings or `run.state`."""
        before = self._within_reach_of_loss()

        def after_passes() -> None:
            self._loss_changes_state |= self._within_reach_of_loss() != before
            self._probed += 1
            if self._probed == _PROBED_STEPS:
                self._steps.around_passes = None

        return after_passes

    def _within_reach_of_loss(self) -> list[str]:
        rates = [group.get("lr") for group in self._updaters.first.optimizer.param_groups]
        return [self._replicas.checksum(["model"]), self._jobs_state(), repr(rates)]
