"""`losses.jsonl`: every step's loss, which a report's mean would hide. `stoker replay` checks against it."""

from collections.abc import Iterator
from pathlib import Path

from trainer.reporting.records import Records
from trainer.step.scaling import UpdateOutcome
from trainer.step.update import Updaters
from trainer.storage.run_folder import LOSSES, RunFolder

_MAX_WAITING = 1000


class LossLog:
    def __init__(self, records: Records | None) -> None:
        """Only rank 0 has `records`."""
        self._records = records
        self._waiting: dict[str, list[tuple[int, float]]] = {}
        self._last_step: dict[str, int] = {}

    def after_step(self, updaters: Updaters) -> None:
        """Takes each loss one update late, so that no GPU waits."""
        for name, updater in updaters.items():
            self._add(name, updater.known_step, updater.known_outcome)
        if any(len(waiting) >= _MAX_WAITING for waiting in self._waiting.values()):
            self.write(updaters)

    def write(self, updaters: Updaters) -> None:
        """Write up to the latest update, so that no checkpoint is ahead of the file. Waits for the device."""
        if not self._records:
            return
        for name, updater in updaters.items():
            self._add(name, updater.latest_step, updater.outcome())
            if waiting := self._waiting.pop(name, None):
                steps, losses = map(list, zip(*waiting, strict=True))
                self._records.losses({"step": steps[-1], "optimizer": name, "steps": steps, "losses": losses})

    def _add(self, optimizer: str, step: int, outcome: UpdateOutcome) -> None:
        """If a step has several updates, only one update is logged."""
        if not self._records or outcome.empty:
            return
        if step > self._last_step.get(optimizer, self._records.first_step):
            self._last_step[optimizer] = step
            self._waiting.setdefault(optimizer, []).append((step, outcome.loss))


def read_losses(folder: Path) -> Iterator[tuple[int, str, float]]:
    """Each step, with an optimizer's name and its loss. A loss that was not finite is NaN."""
    for record in RunFolder(folder).records(LOSSES):
        for step, loss in zip(record["steps"], record["losses"], strict=True):
            yield step, record["optimizer"], float("nan") if loss is None else loss
