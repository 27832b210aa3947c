"""The benchmarks' data sets. This also runs in `.venv-peers`, so it must not import Stoker."""

import functools
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

BATCH_SIZES = {"tokens": 32, "images": 64, "sleep": 4}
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
