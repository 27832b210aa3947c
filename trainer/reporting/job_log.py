"""What a job has passed to `Run.log` and `Run.picture`, until it is reported."""

from collections.abc import Mapping

import torch
from torch import Tensor

from loader_workers import StokerError


class JobLog:
    def __init__(self, keeps_pictures: bool) -> None:
        self.pictures: list[tuple[str, Tensor]] = []
        self._keeps_pictures = keeps_pictures
        self._values: dict[str, Tensor | float] = {}

    def add_values(self, values: Mapping[str, Tensor | float]) -> None:
        """Tensors stay on their device, since reading one would stall the GPU."""
        for name, value in values.items():
            if isinstance(value, Tensor) and value.numel() != 1:
                raise StokerError(f"`run.log` takes single numbers, but {name} has {value.numel()}")
            self._values[name] = value.detach().clone() if isinstance(value, Tensor) else float(value)

    def take_values(self) -> dict[str, float]:
        values, self._values = self._values, {}
        return {f"job/{name}": float(value) for name, value in values.items()}

    def add_picture(self, name: str, image: Tensor) -> None:
        if image.dtype != torch.uint8 or not (image.ndim == 2 or (image.ndim == 3 and len(image) == 3)):
            raise StokerError(f"the picture {name} must be uint8, of shape (H, W) or (3, H, W)")
        if self._keeps_pictures:
            self.pictures.append((name, image.to("cpu", copy=True)))
