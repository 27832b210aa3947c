"""Which part of a photo the model sees, and cutting it out with torch or with Pillow."""

from __future__ import annotations

import math
import random
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor
from torch.nn import functional

if TYPE_CHECKING:
    from PIL.Image import Image

BILINEAR, FLIP_LEFT_RIGHT = 2, 0  # Pillow's values, so that ranks need no Pillow
SMALLEST_AREA = 0.25


class Crop(NamedTuple):
    """A rectangle, in the pixels of a photo whose full size is `of_width` by `of_height`."""

    left: float
    top: float
    width: float
    height: float
    flip: bool
    of_width: int
    of_height: int

    @classmethod
    def choose(cls, photo_size: tuple[int, int], augment: bool) -> Crop:
        """A random crop if `augment` is set, or else the central square."""
        full_width, full_height = photo_size
        if not augment:
            side = 0.875 * min(photo_size)
            return cls((full_width - side) / 2, (full_height - side) / 2, side, side, False, *photo_size)
        area = full_width * full_height * random.uniform(SMALLEST_AREA, 1)
        aspect = (4 / 3) ** random.uniform(-1, 1)
        width, height = min(math.sqrt(area * aspect), full_width), min(math.sqrt(area / aspect), full_height)
        left, top = random.uniform(0, full_width - width), random.uniform(0, full_height - height)
        return cls(left, top, width, height, random.random() < 0.5, *photo_size)

    def of_tensor(self, photo: Tensor, size: int) -> Tensor:
        """Crop a uint8 photo of shape (3, height, width), decoded at any scale. A GPU returns floats."""
        rows = _span(self.top, self.height, self.of_height, photo.shape[1])
        part = photo[None, :, rows, _span(self.left, self.width, self.of_width, photo.shape[2])]
        part = part if part.is_cpu else part.float()  # only the CPU interpolates uint8
        part = functional.interpolate(part, (size, size), mode="bilinear", antialias=True)
        return (part.flip(3) if self.flip else part)[0]

    def of_image(self, photo: Image, size: int) -> Image:
        box = self.left, self.top, self.left + self.width, self.top + self.height
        part = photo.resize((size, size), BILINEAR, box)
        return part.transpose(FLIP_LEFT_RIGHT) if self.flip else part  # type: ignore[arg-type]


def _span(start: float, length: float, full: int, decoded: int) -> slice:
    first = min(round(start * decoded / full), decoded - 1)
    return slice(first, max(round((start + length) * decoded / full), first + 1))
