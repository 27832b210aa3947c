"""Fashion-MNIST (Zalando, MIT licence), where Debian's `dataset-fashion-mnist` puts it."""

import gzip
from pathlib import Path
from typing import Literal

import numpy as np

__all__ = ["CLASSES", "FOLDER", "fashion_mnist"]

FOLDER = Path("/usr/share/datasets/fashion-mnist")
CLASSES = ("t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot")


def fashion_mnist(split: Literal["train", "test"]) -> tuple[np.ndarray, np.ndarray] | None:
    """Images as uint8 (N, 28, 28) and labels as int64 (N,), or None if the package is absent."""
    prefix = {"train": "train", "test": "t10k"}[split]
    try:
        images = _read(f"{prefix}-images-idx3-ubyte.gz", header_bytes=16)
        labels = _read(f"{prefix}-labels-idx1-ubyte.gz", header_bytes=8)
    except FileNotFoundError:
        return None
    return images.reshape(-1, 28, 28), labels.astype(np.int64)


def _read(name: str, header_bytes: int) -> np.ndarray:
    # A bytearray, because torch warns about read-only arrays.
    content = bytearray(gzip.decompress((FOLDER / name).read_bytes()))
    return np.frombuffer(content, np.uint8, offset=header_bytes)
