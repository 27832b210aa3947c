"""Shapes on a grid, and the fragments that they are grown from."""

from pathlib import Path
from typing import Literal

import numpy as np

from loader_workers.data.arrays import fingerprint, read_npz
from trainer import StokerError

Split = Literal["train", "valid", "test"]

GENERATED = {"train": 4096, "valid": 128, "test": 256}
FRAGMENT_SHARE = 0.4


class Shapes:
    """Pairs of boolean grids: a fragment, and the whole shape."""

    def __init__(self, path: Path | None, split: Split) -> None:
        self.shapes = _read(path, split) if path else _generate(split)
        self.held_out = split != "train"

    def __len__(self) -> int:
        return len(self.shapes)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        shape = self.shapes[index]
        cells = np.argwhere(shape)
        # Held-out fragments never change, so that scores can be compared.
        draw = np.random.default_rng(index).random() if self.held_out else np.random.random()
        distances = np.square(cells - cells[int(draw * len(cells))]).sum(1)
        nearest = cells[distances <= np.quantile(distances, FRAGMENT_SHARE)]
        fragment = np.zeros_like(shape)
        fragment[*nearest.T] = True
        return fragment, shape

    def fingerprint(self) -> str:
        return fingerprint(self.shapes)


def _read(path: Path, split: Split) -> np.ndarray:
    shapes = read_npz(path, "shapes")["shapes"]
    if shapes.ndim != 3 or len(shapes) < 10:
        raise StokerError(f"{path}: shapes must be (N, H, W) with N at least 10, not {shapes.shape}")
    if shapes.dtype.kind not in "biuf" or ((shapes != 0) & (shapes != 1)).any():
        raise StokerError(f"{path}: shapes must hold only 0 and 1; save a mask, such as images > 127")
    if not (occupied := shapes.any(axis=(1, 2))).all():
        raise StokerError(f"{path}: shapes[{occupied.argmin()}] is empty, so it has no fragment")
    tenth = np.arange(len(shapes)) % 10
    return shapes[{"train": tenth < 8, "valid": tenth == 8, "test": tenth == 9}[split]].astype(bool)


def _generate(split: Split) -> np.ndarray:
    """Outlines of circles, triangles and squares, at any size, place and angle."""
    count = GENERATED[split]
    rng = np.random.default_rng(list(split.encode()))
    sides = rng.choice([3, 4, 64], (count, 1, 1))
    radius = rng.uniform(7, 12, (count, 1, 1)) / np.sqrt(np.cos(np.pi / sides))
    radius = np.minimum(radius, 14.5)
    centre = 15.5 + (15 - radius) * rng.uniform(-1, 1, (2, count, 1, 1))
    rows, columns = np.mgrid[:32, :32][:, None] - centre
    angle = np.arctan2(rows, columns) + rng.uniform(0, 2 * np.pi, (count, 1, 1))
    from_normal = angle % (2 * np.pi / sides) - np.pi / sides
    from_edge = np.hypot(rows, columns) * np.cos(from_normal) - radius * np.cos(np.pi / sides)
    return (from_edge > -1.5) & (from_edge <= 0)
