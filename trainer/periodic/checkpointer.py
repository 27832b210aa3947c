"""Saves the `TrainState`. Every rank takes part, since lanes and shards are gathered or written."""

from collections.abc import Mapping
from time import monotonic
from typing import Any

from loader_workers import StokerError
from trainer.parallel.base import Parallelism
from trainer.ranks.rank import Rank
from trainer.storage.catalogue import read_catalogue
from trainer.storage.checkpoint import BLOCK
from trainer.storage.checkpoint_writer import CheckpointWriter
from trainer.storage.frozen import FrozenWeights
from trainer.storage.layouts import CheckpointLayout
from trainer.storage.lineage import Lineage
from trainer.storage.manifest import FROZEN
from trainer.train_state import TrainState

_HOLD_SECONDS, _HOLD_SHARE = 5.0, 0.01
"""All calls of `hold` together may take this many seconds, plus this share of the run's time."""


class Checkpointer:
    def __init__(
        self,
        state: TrainState,
        writer: CheckpointWriter | None,
        parallelism: Parallelism,
        rank: Rank,
        *,
        layout: CheckpointLayout,
        frozen: FrozenWeights | None,
        keep: int,
        lineage: Lineage,
        metadata: Mapping[str, Any],
    ) -> None:
        """`metadata` goes into each manifest."""
        self._state, self._writer, self._parallelism = state, writer, parallelism
        self._group, self._timer, self._layout, self._frozen = rank.group, rank.timer, layout, frozen
        self._keep, self._lineage = keep, lineage
        self._metadata = {**metadata, "lineage": lineage.state_dict()}
        self._has_memory = False
        self._named: list[int] = []  # the steps that warnings have named
        self._started, self._hold_seconds = monotonic(), 0.0

    def save(self, step: int, milestone: bool, best_step: int | None, prune: bool) -> None:
        """Returns once the state is copied. It is written in the background."""
        self._copy(step, milestone, best_step)
        if self._writer:
            self._writer.write_held(self._keep if prune else None, self._named[:1] + self._named[-1:])

    def hold(self, step: int, milestone: bool, best_step: int | None) -> None:
        """Copy the state, to be written if the run fails before the next save.

        After an error the ranks may be in different collectives, and could no longer gather the state.
        """
        start = monotonic()
        allowed = _HOLD_SECONDS + _HOLD_SHARE * (start - self._started) - self._hold_seconds
        if self._group.broadcast(self._writer and allowed > 0 and self._writer.wait(allowed)):
            self._copy(step, milestone, best_step)
        self._hold_seconds += monotonic() - start

    def after_step(self) -> None:
        """Raise if a background write has failed.

        After the first step, when the optimizers have their state, reserve the memory for copying it.
        That also finds state that cannot be saved, before any work is lost.
        """
        if self._writer:
            self._writer.check()
        if not self._has_memory:
            self._has_memory, (files, _) = True, self._files()
            if self._writer:
                self._writer.reserve(self._own(files))

    def wait(self) -> None:
        """Wait until the latest checkpoint is on disk."""
        self._timer.enter("save")
        if self._writer:
            self._writer.wait()

    def keep_newest_before(self, step: int) -> str:
        """The path of the newest checkpoint of an earlier step, if there is one.

        The first and the latest of the checkpoints returned are not pruned, since a warning names them.
        """
        self.wait()
        return self._group.broadcast(self._group.rank == 0 and self._name_newest_before(step))

    def _name_newest_before(self, step: int) -> str:
        if self._writer:
            folder = self._writer.folder.path
            for saved in reversed(read_catalogue(folder, skipping=StokerError)):
                if saved.step < step and self._lineage.wrote(saved.manifest):
                    self._named.append(saved.step)
                    return str(folder / saved.folder)
        return ""

    def _copy(self, step: int, milestone: bool, best_step: int | None) -> None:
        self._timer.enter("save")
        self._has_memory = True
        files, metadata = self._files()
        files = self._parallelism.to_stored(files, keep=self._group.rank == 0)
        if self._writer:
            position = {"step": step, "milestone": milestone, "best_step": best_step}
            self._writer.hold(self._own(files), position | metadata)

    def _files(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The checkpoint's files, and what its manifest says beside them."""
        parts = self._state.state_dict()
        metadata = {**self._metadata, "options": parts.pop("options")}
        if self._frozen:
            parts = self._frozen.leave_out(parts)
            metadata |= {FROZEN: self._frozen.files} if self._frozen.files else {}
        return self._layout.files(parts, self._state.large_parts), metadata

    def _own(self, files: dict[str, Any]) -> dict[str, Any]:
        return {name: content for name, content in files.items() if name != BLOCK or self._group.rank == 0}
