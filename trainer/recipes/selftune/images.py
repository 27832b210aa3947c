"""Labelled images, and the augmentation that the loaders apply with the values published to them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from loader_workers import current
from loader_workers.data.arrays import fingerprint, read_npz
from loader_workers.data.fashion import CLASSES, fashion_mnist
from trainer import StokerError
from trainer.recipes.selftune.method import Range

Split = Literal["train", "valid", "test"]

AUGMENTATIONS = {"noise": Range(high=1.0, start=0.05), "cutout": Range(high=1.0, start=0.05)}
DEFAULT_SIZE = 8000  # So few that the network overfits, and regularising it matters.


class Images:
    """Pairs of a uint8 image (C, H, W) and a class number."""

    def __init__(self, path: Path | None, split: Split) -> None:
        images, labels = _read(path) if path else _default()
        self.classes = np.unique(labels).astype(str).tolist()
        order = np.random.default_rng(0).permutation(len(labels))
        train, valid, test = np.split(order, [len(order) // 2, len(order) * 3 // 4])
        chosen = {"train": train, "valid": valid, "test": test}[split]
        self.images = np.moveaxis(images[chosen].reshape(len(chosen), *images.shape[1:3], -1), 3, 1).copy()
        self.labels = labels[chosen].astype(str)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return self.images[index], current().learned["classes"].index(self.labels[index])

    def describe(self) -> dict[str, Any]:
        return {"classes": self.classes, "shape": self.images.shape[1:]}

    def fingerprint(self) -> str:
        return fingerprint(self.images, self.labels)


def augmented_views(examples: Sequence[tuple[np.ndarray, int]]) -> dict[str, Any]:
    """Collate three views of the images: augmented at the starting values, at u, and at u + σε.

    u and σ are as in `method.Hyperparameters`. The key `drawn` holds each image's u + σε.
    """
    images, labels = default_collate(list(examples))
    published = current().values
    centre = {name: torch.tensor(published[name]) for name in AUGMENTATIONS}
    drawn = {name: u + published[f"{name}_sigma"] * torch.randn(len(labels)) for name, u in centre.items()}
    strengths = {
        "start": {name: torch.tensor(span.start) for name, span in AUGMENTATIONS.items()},
        "centre": {name: span.value(centre[name]) for name, span in AUGMENTATIONS.items()},
        "perturbed": {name: span.value(drawn[name]) for name, span in AUGMENTATIONS.items()},
    }
    # The views share their random numbers, so they differ by the hyperparameters alone.
    unit_noise, cutout_centres = torch.randn(images.shape), torch.rand(2, len(labels), 1, 1, 1)
    views = {
        view: augment(images, unit_noise, cutout_centres, **values) for view, values in strengths.items()
    }
    return {**views, "labels": labels, "drawn": drawn}


def augment(images: Tensor, grain: Tensor, place: Tensor, noise: Tensor, cutout: Tensor) -> Tensor:
    """Add Gaussian noise, and blank a square whose side is the share `cutout` of the image's.

    `grain` is standard normal noise, which `noise` scales. `place` is each square's centre, from 0 to 1.
    """
    rows, columns = (torch.linspace(0, 1, size) for size in images.shape[2:])
    distance = torch.maximum((rows[:, None] - place[0]).abs(), (columns - place[1]).abs())
    noisy = images / 255 + noise.view(-1, 1, 1, 1) * grain
    return noisy * (distance >= cutout.view(-1, 1, 1, 1) / 2)


def _read(path: Path) -> tuple[np.ndarray, np.ndarray]:
    arrays = read_npz(path, "images", "labels")
    images, labels = arrays["images"], arrays["labels"]
    if images.dtype != np.uint8 or images.ndim < 3 or images.shape[3:] not in [(), (1,), (3,)]:
        raise StokerError(
            f"{path}: images must be uint8, (N, H, W) or (N, H, W, 3), not {images.dtype} {images.shape}"
        )
    if labels.shape != (len(images),) or labels.dtype.kind not in "biuU":
        raise StokerError(
            f"{path}: labels must be {len(images)} integers or strings, one for each image, "
            f"not {labels.dtype} {labels.shape}"
        )
    if len(images) < 4 or not images.size:
        raise StokerError(f"{path}: images of shape {images.shape} are too few to split three ways")
    return images, labels


def _default() -> tuple[np.ndarray, np.ndarray]:
    """Fashion-MNIST if it is installed, or else ten random patterns under heavy noise."""
    if fashion := fashion_mnist("test"):
        return fashion[0][:DEFAULT_SIZE], np.array(CLASSES)[fashion[1][:DEFAULT_SIZE]]
    rng = np.random.default_rng(0)
    labels = rng.integers(10, size=DEFAULT_SIZE)
    patterns = np.kron(rng.normal(128, 4, (10, 7, 7)), np.ones((4, 4)))
    return rng.normal(patterns[labels], 48).clip(0, 255).astype(np.uint8), labels
