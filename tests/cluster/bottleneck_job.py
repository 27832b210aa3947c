"""A job whose bottleneck is chosen by its options. It sleeps rather than computes, so it needs few cores."""

import os
import time
from pathlib import Path

import torch

from loader_workers import Cached
from trainer import Job, Loss


def points():
    return Cached(range(4096), lambda _: torch.randn(4))  # cached, so that every metric has a sample


def job(
    step_seconds: float = 0.0,
    build_seconds: float = 0.0,
    straggle_seconds: float = 0.0,
    batch_bytes: int = 0,
    hurry: Path | None = None,
) -> Job:
    """Learns to add up four numbers.

    Args:
        step_seconds: What a micro-batch takes in a rank.
        build_seconds: What a micro-batch takes in a loader.
        straggle_seconds: What it takes rank 1 on top.
        batch_bytes: Padding in each batch.
        hurry: Once this file exists, nothing sleeps.
    """

    def sleep(seconds):
        if not (hurry and hurry.exists()):
            time.sleep(seconds)

    def collate(points):
        sleep(build_seconds)
        return torch.stack(points), torch.zeros(batch_bytes, dtype=torch.uint8)

    def loss(model, batch):
        if model.training:
            sleep(step_seconds + straggle_seconds * (os.environ.get("RANK") == "1"))
        errors = model(batch[0])[:, 0] - batch[0].sum(1)
        return Loss(errors.square().sum(), len(errors), {"distance": errors.abs().sum()}, {"numbers": 4})

    return Job(
        model=lambda: torch.nn.Linear(4, 1),
        train=points,
        valid=lambda: torch.utils.data.Subset(points(), range(8)),
        collate=collate,
        loss=loss,
        defaults={"batch.size": 8, "optim.lr": 0.02, "steps": 100},
    )
