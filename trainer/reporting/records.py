"""Writes reported numbers and pictures to the run's folder and to its sinks."""

import io
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from loader_workers import require
from trainer.reporting.sinks import Sinks
from trainer.storage.run_folder import LOSSES, RunFolder, to_json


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
        self._sinks.scalars(step, {key: value for key, value in values.items() if key not in repeated})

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
            self._sinks.picture(step, name, pixels)
