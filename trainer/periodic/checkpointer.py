"""Saves the `TrainState`. Every rank takes part, since lanes and shards are gathered. Rank 0 writes."""

from trainer.parallel.base import Parallelism
from trainer.ranks.timer import PhaseTimer
from trainer.storage.checkpoint_folder import CheckpointFolder
from trainer.train_state import TrainState


class Checkpointer:
    def __init__(
        self,
        state: TrainState,
        folder: CheckpointFolder | None,
        parallelism: Parallelism,
        timer: PhaseTimer,
        *,
        keep: int,
        origin: str,
    ) -> None:
        """Only rank 0 has a `folder`. `origin` goes into each manifest: see `StartPoint.origin`."""
        self._state, self._folder, self._parallelism, self._timer = state, folder, parallelism, timer
        self._keep, self._origin = keep, origin
        self._has_memory = False

    def save(self, step: int, milestone: bool, best_step: int | None) -> None:
        """Returns once the state is copied. It is written in the background."""
        self._timer.enter("save")
        self._has_memory = True
        parts = self._parallelism.to_stored(self._state.state_dict(), keep=self._folder is not None)
        if self._folder:
            metadata = {"step": step, "milestone": milestone, "origin": self._origin}
            self._folder.add(parts, metadata, best_step, self._keep)

    def after_step(self) -> None:
        """Raise if a background write has failed.

        After the first step, when the optimizers have their state, reserve the memory for copying it.
        That also finds state that cannot be saved, before any work is lost.
        """
        if self._folder:
            self._folder.check()
        if not self._has_memory:
            self._has_memory, parts = True, self._state.state_dict()
            if self._folder:
                self._folder.reserve(parts)

    def wait(self) -> None:
        """Until the latest checkpoint is on disk."""
        self._timer.enter("save")
        if self._folder:
            self._folder.wait()
