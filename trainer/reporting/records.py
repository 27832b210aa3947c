"""Writes reported numbers, pictures and each step's loss to the run's folder and to its sinks."""

import io
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from loader_workers import require
from trainer.reporting.sinks import Sinks
from trainer.step.scaling import UpdateOutcome
from trainer.step.update import Updaters
from trainer.storage.run_folder import LOSSES, RunFolder, to_json

_MAX_WAITING = 1000


class Records:
    """Only rank 0 has records.

    A checkpoint may be from before its step's validation or hooks, which then run again on resuming.
    Their new results replace the folder's records of that step. TensorBoard and W&B keep the old results.
    """

    def __init__(self, folder: RunFolder, sinks: Sinks, first_step: int, in_place: bool) -> None:
        """`in_place` is whether the folder has the records up to `first_step`."""
        self.first_step = first_step
        self._folder, self._sinks = folder, sinks
        self._resumed_step = first_step if in_place else None

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        repeated = self._folder.forget(step, values.keys()) if step == self._resumed_step else set()
        self._folder.record(step, values)
        self._sinks.write(step, {key: value for key, value in values.items() if key not in repeated})

    def losses(self, line: Mapping[str, Any]) -> None:
        self._folder.append(LOSSES, to_json(line))

    def picture(self, step: int, name: str, image: Tensor) -> None:
        pixels = (image.permute(1, 2, 0) if image.ndim == 3 else image).contiguous().numpy()
        require("PIL.Image", "images").fromarray(pixels).save(png := io.BytesIO(), "PNG")
        stem = re.sub(r"[^\w-]", "_", name)
        file = f"pictures/{stem}-{step:08d}.png"
        is_repeated = step == self._resumed_step and (self._folder.path / file).exists()
        self._folder.replace(file, png.getvalue())
        if not is_repeated:
            self._sinks.write(step, {name: pixels})


class LossLog:
    """`losses.jsonl` has every step's loss, which a report's mean would hide. A replay is checked by it."""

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
