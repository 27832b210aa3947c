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
    """Only rank 0 makes one."""

    def __init__(self, folder: RunFolder, sinks: Sinks) -> None:
        self._folder, self._sinks = folder, sinks

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._folder.record(step, values)
        self._sinks.scalars(step, values)

    def losses(self, line: Mapping[str, Any]) -> None:
        self._folder.append(LOSSES, to_json(line))

    def picture(self, step: int, name: str, image: Tensor) -> None:
        pixels = (image.permute(1, 2, 0) if image.ndim == 3 else image).contiguous().numpy()
        require("PIL.Image", "images").fromarray(pixels).save(png := io.BytesIO(), "PNG")
        stem = re.sub(r"[^\w-]", "_", name)
        self._folder.replace(f"pictures/{stem}-{step:08d}.png", png.getvalue())
        self._sinks.picture(step, name, pixels)
