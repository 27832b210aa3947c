"""Data sets that decode, crop and flip in the loaders. Pixels stay uint8, a quarter the size of float32."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from loader_workers import StokerError, current
from loader_workers.data.arrays import fingerprint
from loader_workers.data.images import ImageFiles, read_image

if TYPE_CHECKING:
    from PIL.Image import Image

BILINEAR, FLIP_LEFT_RIGHT = 2, 0  # Pillow's values, so that ranks need no Pillow
SMALLEST_AREA = 0.25


class Photos:
    """Pairs of (size, size, 3) pixels and a class number. An ordinary data set: DataLoader takes it too."""

    def __init__(self, classes: Mapping[str, Sequence[str]], size: int, augment: bool) -> None:
        self.classes = list(classes)
        self.files = ImageFiles(path for paths in classes.values() for path in paths)
        self.labels = np.repeat(np.arange(len(classes)), [len(paths) for paths in classes.values()])
        self.size, self.augment = size, augment

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        image = self.files.read(index, at_least=2 * self.size)
        crop = random_crop if self.augment else centre_crop
        return np.array(crop(image, self.size)), int(self.labels[index])

    def fingerprint(self) -> str:
        return self.files.fingerprint() + fingerprint(self.labels, np.array(self.classes))


class RunPhotos(Photos):
    """Uses the run's class indices (from `learn`), so a validation folder may lack some classes."""

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        pixels, label = super().__getitem__(index)
        name, indices = self.classes[label], current().learned["classes"]
        if name not in indices:
            raise StokerError(f"{self.files.path(index)}: the run was not started with a class {name!r}")
        return pixels, indices[name]


def learn(photos: Photos) -> dict[str, Any]:
    if len(photos.classes) < 2:
        raise StokerError(f"--job.images has only the class folder {photos.classes[0]}; it takes two or more")
    indices = {name: index for index, name in enumerate(photos.classes)}
    return {"classes": indices, "majority": int(np.bincount(photos.labels).argmax())}


def read_photo(path: Path, size: int) -> np.ndarray:
    """One file, exactly as validation would see it."""
    return np.array(centre_crop(read_image(path, at_least=2 * size), size))


def random_crop(image: Image, size: int) -> Image:
    area = image.width * image.height * random.uniform(SMALLEST_AREA, 1)
    aspect = (4 / 3) ** random.uniform(-1, 1)
    width, height = min(math.sqrt(area * aspect), image.width), min(math.sqrt(area / aspect), image.height)
    left, top = random.uniform(0, image.width - width), random.uniform(0, image.height - height)
    crop = image.resize((size, size), BILINEAR, (left, top, left + width, top + height))
    return crop.transpose(FLIP_LEFT_RIGHT) if random.random() < 0.5 else crop  # type: ignore[arg-type]


def centre_crop(image: Image, size: int) -> Image:
    side = 0.875 * min(image.size)
    left, top = (image.width - side) / 2, (image.height - side) / 2
    return image.resize((size, size), BILINEAR, (left, top, left + side, top + side))
