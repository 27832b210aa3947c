"""A job that reports the ids that it trains on. EDIT stands for a change to its code between two starts."""

import os

import numpy as np
import torch
from torch import nn
from torch.utils.data import ConcatDataset, WeightedRandomSampler

from loader_workers import InOrder, Mix
from trainer import Job, Loss, Stream


class Every:
    """A sampler of the user's own."""

    def __init__(self, stride):
        self.stride, self.calls, self.handle = stride, 0, object()

    def epoch_size(self, parts):
        return sum(parts)

    def ids(self, positions, parts, epoch, seed):
        self.calls += 1
        shift = os.environ.get("EDIT") == "code"
        return (positions * self.stride + shift) % sum(parts)


class Numbers:
    def __init__(self, start, end, shift=0):
        self.numbers = range(start + shift, end + shift)

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, i):
        return self.numbers[i]


def collate(examples):
    return {"ids": torch.tensor(examples)}


def older_collate():
    def collate(examples):
        return {"ids": torch.tensor(examples[::-1])}

    return collate


def job(sampler: str = "own"):
    edit = os.environ.get("EDIT", "")
    samplers = {
        "own": Every(7 if edit == "setting" else 3),
        "mix": Mix([0.96, 0.04], 10),
        "weighted": WeightedRandomSampler([1.0] * 20, 20),
    }

    def step(run):
        (batch,) = batches = run.batches()
        run.say(f"ids {batch['ids'].tolist()}")
        run.update(run.optimizer, loss, batches)

    def loss(model, batch):
        return Loss(model.weight.sum() * batch["ids"].sum(), len(batch["ids"]))

    longest = 3 if edit == "lengths" else 4

    def lengths(data):
        return np.arange(len(data)) % longest + 1

    return Job(
        model=lambda: nn.Linear(1, 1),
        train=Stream(
            lambda: ConcatDataset([Numbers(0, 15, 100 * (edit == "data")), Numbers(15, 20)]),
            batch=4 if edit == "batch" else None,
            drop_last=edit == "drop_last",
            lengths=lengths,
            sampler=InOrder() if edit == "sampler" else samplers[sampler],
        ),
        valid=lambda: Numbers(0, 6, 100 * (edit == "valid")),
        collate=older_collate() if edit == "collate" else collate,
        step=step,
        loss=loss,
        defaults={"batch.size": 5, "device": "cpu", "metrics.port": 0},
    )
