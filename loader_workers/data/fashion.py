"""Fashion-MNIST (Zalando, MIT licence), where Debian's `dataset-fashion-mnist` puts it."""

import gzip
import zlib
from pathlib import Path
from typing import Literal

import numpy as np

from loader_workers.errors import StokerError

__all__ = ["CLASSES", "FOLDER", "fashion_mnist"]

FOLDER = Path("/usr/share/datasets/fashion-mnist")
CLASSES = ("t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot")

_REINSTALL = "reinstall dataset-fashion-mnist"


def fashion_mnist(split: Literal["train", "test"]) -> tuple[np.ndarray, np.ndarray] | None:
    """Images as uint8 (N, 28, 28) and labels as int64 (N,), or None if the package is absent."""
    prefix = {"train": "train", "test": "t10k"}[split]
    paths = FOLDER / f"{prefix}-images-idx3-ubyte.gz", FOLDER / f"{prefix}-labels-idx1-ubyte.gz"
    if not any(path.exists() for path in paths):
        return None
    images, labels = _read(paths[0], dimensions=3), _read(paths[1], dimensions=1)
    if images.shape != (len(labels), 28, 28):
        raise StokerError(f"{paths[0]} has the shape {images.shape} for {len(labels)} labels; {_REINSTALL}")
    return images, labels.astype(np.int64)


def _read(path: Path, dimensions: int) -> np.ndarray:
    try:
        # A bytearray, because torch warns about read-only arrays.
        content = bytearray(gzip.decompress(path.read_bytes()))
        shape = np.frombuffer(content, ">u4", count=dimensions, offset=4).tolist()
        return np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions).reshape(shape)
    except (OSError, EOFError, zlib.error, ValueError) as error:
        raise StokerError(f"{path}: {getattr(error, 'strerror', None) or error}; {_REINSTALL}") from None
