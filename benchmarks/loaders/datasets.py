"""The benchmarks' data sets. This also runs in `.venv-peers`, so it must not import Stoker."""

import functools
import random
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

BATCH_SIZES = {"tokens": 32, "images": 64, "photos": 32, "sleep": 4}
# Long, so that few samples include the end of an epoch, where some loaders drain their pipelines.
_EPOCH_EXAMPLES = 1 << 20


@functools.cache
def _rows(name: str, tensors: bool) -> Any:
    """Several times larger than a processor's cache, as a real data set is."""
    shape, dtype = {"tokens": ((1 << 16, 256), np.int64), "images": ((1024, 3, 224, 224), np.uint8)}[name]
    rows = np.resize(np.arange(251, dtype=dtype), shape)
    if tensors:
        import torch

        return torch.from_numpy(rows)
    return rows


class InMemory:
    """Rows of one array, or of one tensor. Pickling it sends only its name, not the rows."""

    def __init__(self, name: str, tensors: bool = False) -> None:
        self._key = name, tensors
        self._rows = _rows(name, tensors)
        self._count = len(self._rows)

    def __reduce__(self) -> tuple[Any, ...]:
        return InMemory, self._key

    def __len__(self) -> int:
        return _EPOCH_EXAMPLES

    def __getitem__(self, index: int) -> Any:
        return self._rows[index % self._count]


class Photos:
    """JPEGs decoded, cropped at random to 224 pixels a side, and flipped."""

    def __init__(self, folder: str) -> None:
        self._paths = sorted(Path(folder).rglob("*.jpg"))

    def __len__(self) -> int:
        return _EPOCH_EXAMPLES

    def __getitem__(self, index: int) -> np.ndarray:
        from PIL import Image

        with Image.open(self._paths[index % len(self._paths)]) as file:
            image = file.convert("RGB")
        side = round(min(image.size) * random.uniform(0.5, 1))
        left, top = (random.randint(0, length - side) for length in image.size)
        image = image.resize((224, 224), Image.Resampling.BILINEAR, (left, top, left + side, top + side))
        if random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return np.array(image)


@dataclass(frozen=True)
class Numbers:
    """Example i is i, and takes `sleep_seconds` to arrive, as from a slow store."""

    size: int = _EPOCH_EXAMPLES
    sleep_seconds: float = 0

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> int:
        if self.sleep_seconds:
            time.sleep(self.sleep_seconds)
        return index


def tokens() -> InMemory:
    return InMemory("tokens")


def images() -> InMemory:
    return InMemory("images")
