"""`losses.jsonl`: every step's loss, which a report's mean would hide. A replay is checked against it."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from trainer.reporting.records import Records
from trainer.storage.run_folder import LOSSES

_MAX_WAITING = 1000


class LossLog:
    def __init__(self, records: Records | None) -> None:
        """Only rank 0 has `records`."""
        self._records = records
        self._waiting: dict[str, list[tuple[int, float]]] = {}

    def add(self, optimizer: str, step: int, loss: float) -> None:
        (waiting := self._waiting.setdefault(optimizer, [])).append((step, loss))
        if len(waiting) == _MAX_WAITING:
            self.write()

    def write(self) -> None:
        waiting, self._waiting = self._waiting, {}
        if not self._records:
            return
        for optimizer, pairs in waiting.items():
            steps, losses = map(list, zip(*pairs, strict=True))
            self._records.losses(
                {"step": steps[-1], "optimizer": optimizer, "steps": steps, "losses": losses}
            )


def read_losses(folder: Path) -> Iterator[tuple[int, str, float]]:
    """Each step, with an optimizer's name and its loss. One that was not finite is NaN."""
    with suppress(FileNotFoundError), (folder / LOSSES).open("rb") as lines:
        for line in lines:
            with suppress(ValueError):  # the run is writing it, or was killed
                record = json.loads(line)
                for step, loss in zip(record["steps"], record["losses"], strict=True):
                    yield step, record["optimizer"], float("nan") if loss is None else loss
