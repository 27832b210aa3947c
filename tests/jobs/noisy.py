"""A job with all that makes a resume hard: dropout, augmentation, buffers and several buckets.

POISON lists the steps whose gradients are not finite. PAUSE_AT names a step in which rank 0
signals itself, with the signal PAUSE_WITH. READS names a file in which examples are noted.
"""

import math
import os
import random
from dataclasses import replace

import torch
from torch import nn

from loader_workers import current
from trainer import Job, Loss, Stream
from trainer.parallel import buckets


class Points:
    def __init__(self, size):
        self.x = torch.randn(size, 8, generator=torch.Generator().manual_seed(size))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        if "READS" in os.environ:
            with open(os.environ["READS"], "a") as file:
                print(len(self), current().epoch, i, file=file)
        return self.x[i] + 0.1 * torch.randn(8) * random.random(), self.x[i].sum().tanh()

    def fingerprint(self):
        return os.environ.get("FINGERPRINT", "points")


def model():
    buckets.BUCKET_BYTES = 1024
    layers = [nn.Linear(8, 33), nn.BatchNorm1d(33), nn.ReLU(), nn.Dropout(0.2), nn.Linear(33, 33), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(33, 17), nn.Linear(17, 1))


def job(size: int = 96, own_scheduler: bool = False):
    runs = []

    def loss(model, batch):
        x, y = batch
        total = (model(x).squeeze(1).float() - y).square().sum()
        step = str(runs[0].step + 1) if runs and model.training else "none"
        if step == os.environ.get("PAUSE_AT") and os.environ.get("RANK", "0") == "0":
            os.kill(os.getpid(), int(os.environ["PAUSE_WITH"]))
        return Loss(total * (math.nan if step in os.environ.get("POISON", "").split(",") else 1), len(y))

    def scheduler(optimizer, horizon):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=horizon)

    return Job(
        model=model,
        train=Stream(
            lambda: Points(size), lengths=lambda points: [len(points[i][0]) for i in range(len(points))]
        ),
        valid=lambda: Points(10),
        loss=loss,
        setup=runs.append,
        scheduler=scheduler if own_scheduler else None,
        defaults={"batch.size": 4, "optim.lr": 0.01},
    )


def compilable():
    """The same, with a loss that reads nothing but its arguments."""

    def loss(model, batch):
        x, y = batch
        return Loss((model(x).squeeze(1) - y).square().sum(), len(y))

    return replace(job(), loss=loss)
