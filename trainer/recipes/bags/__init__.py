"""Multi-instance multi-label learning, after Gao, Feris and Grauman's Deep MIML.

Each example is a bag of feature vectors (instances) with a set of labels. Instances have no training labels.
"""

import functools
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer import Data, Hook, Job, Loss, Run, StokerError
from trainer.recipes.bags.data import (
    UNLABELLED,
    BagBatch,
    Bags,
    collate,
    default_bags,
    learn,
    read_bag,
    read_bags,
)
from trainer.recipes.common import check_at_least, line_by_line
from trainer.recipes.logistic import fit_logistic

__all__ = ["job"]

HOLD_OUT_EVERY = 5


class Scorer(nn.Module):
    """Scores each instance for each label, as the maximum over the label's sub-concepts."""

    mean: Tensor
    spread: Tensor
    """Each feature's standard deviation."""

    def __init__(self, learned: Mapping[str, Any], width: int, concepts: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(learned["mean"]))
        self.register_buffer("spread", torch.tensor(learned["spread"]))
        self.body = nn.Sequential(
            nn.Linear(len(self.mean), width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        )
        self.head = nn.Linear(width, len(learned["names"]) * concepts)
        self.concepts = concepts

    def forward(self, instances: Tensor) -> Tensor:
        scores = self.head(self.body((instances - self.mean) / self.spread))
        return scores.unflatten(-1, (-1, self.concepts)).amax(-1).float()


def job(
    bags: Path | None = None,
    valid_bags: Path | None = None,
    generated: bool = False,
    width: int = 128,
    concepts: int = 4,
) -> Job:
    """Learn to label bags, and their instances too, from the bags' labels alone.

    Args:
        bags: An .npz file with instances and labels. Default: bags of Fashion-MNIST, if installed.
        valid_bags: Another such file. Default: every fifth bag is held out.
        generated: Use generated bags even though Fashion-MNIST is installed.
        width: Units in each of the two hidden layers.
        concepts: Sub-concepts for each label.
    """
    if (valid_bags and not bags) or (bags and generated):
        raise StokerError("give --job.bags (optionally with --job.valid_bags) or --job.generated, or neither")
    check_at_least(1, width=width, concepts=concepts)
    read = functools.cache(read_bags)  # train and valid may be splits of one file

    def open_bags(train: bool) -> Bags:
        if bags is None:
            return default_bags(train, generated)
        if valid_bags is not None:
            return read(bags if train else valid_bags)
        everything = read(bags)
        if len(everything) < HOLD_OUT_EVERY:
            raise StokerError(f"{bags} has too few bags to hold out every fifth; give --job.valid_bags")
        return everything.part((np.arange(1, len(everything) + 1) % HOLD_OUT_EVERY > 0) == train)

    return Job(
        model=lambda data: Scorer(data.learned, width, concepts),
        train=lambda: open_bags(train=True),
        valid=lambda: open_bags(train=False),
        collate=collate,
        learn=learn,
        loss=loss,
        validate=validate,
        predict=line_by_line(label_bag),
        hooks={"baseline": Hook(bag_mean_baseline)},
        defaults={
            "epochs": 15,
            "batch.size": 64,
            "optim.lr": 1e-3,
            "optim.schedule": "exponential",
            "optim.decay": 0.94,
            "optim.decay_every": "5epoch",
            "valid.every": "1epoch",
            "valid.metric": "mAP",
            "valid.mode": "max",
            "checkpoint.every": 100,
            "checkpoint.keep": 1,
            "checkpoint.milestone": "1epoch",
        },
        data_options=["generated"],
        free_options=["bags", "valid_bags"],
    )


def pool(scores: Tensor, present: Tensor) -> Tensor:
    """Max-pool the scores over each bag's instances, ignoring padding."""
    return scores.masked_fill(~present[..., None], -math.inf).amax(1)


def margin_loss(scores: Tensor, labels: Tensor) -> Tensor:
    """Multi-label hinge loss: each of a bag's labels should outscore each absent label by 1."""
    # torch wants class indices padded with -1. Sorting builds them without nonzero(), which syncs the GPU.
    indices = torch.arange(labels.shape[1], device=labels.device).where(labels, -1)
    return functional.multilabel_margin_loss(scores, indices.sort(descending=True).values, reduction="sum")


def loss(model: Scorer, batch: BagBatch) -> Loss:
    return Loss(margin_loss(pool(model(batch.instances), batch.present), batch.labels), len(batch.labels))


def validate(run: Run) -> dict[str, float]:
    def score(model: Scorer, batch: BagBatch) -> tuple[Tensor, Tensor, Tensor]:
        scores = model(batch.instances)
        correct = (scores.argmax(2) == batch.instance_labels)[batch.instance_labels != UNLABELLED]
        return pool(scores, batch.present), batch.labels, correct

    scores, labels, correct = map(torch.cat, zip(*run.collect("valid", score), strict=True))
    results = {
        "loss": margin_loss(scores, labels).item() / len(labels),
        "mAP": mean_average_precision(scores, labels),
    }
    return results | ({"instance_accuracy": correct.double().mean().item()} if len(correct) else {})


def bag_mean_baseline(run: Run) -> dict[str, float]:
    """One logistic regression for each label, on the mean of a bag's standardised instances."""

    def means(model: Scorer, batch: BagBatch) -> tuple[Tensor, Tensor]:
        mean = batch.instances.sum(1) / batch.present.sum(1, keepdim=True)
        return (mean - model.mean) / model.spread, batch.labels

    inputs, labels = map(torch.cat, zip(*run.collect("train", means), strict=True))
    score = fit_logistic(inputs, labels, labels.shape[1])
    inputs, labels = map(torch.cat, zip(*run.collect("valid", means), strict=True))
    return {"mAP": mean_average_precision(score(inputs), labels)}


def mean_average_precision(scores: Tensor, labels: Tensor) -> float:
    """mAP over the labels that have a positive bag. Tied bags all get the worst of their ranks."""
    averages = []
    for column, is_positive in zip(-scores.T.double(), labels.T, strict=True):
        if is_positive.any():
            all_bags, positives = column.sort().values, column[is_positive].sort().values
            true_positives, retrieved = (
                torch.searchsorted(ranked, positives, right=True) for ranked in (positives, all_bags)
            )
            averages.append((true_positives / retrieved).mean().item())
    return sum(averages) / max(len(averages), 1)


def label_bag(model: Scorer, data: Data, path: str) -> str:
    """For the .npz file of one bag: all labels from best to worst, and each instance's top label."""
    names = data.learned["names"]
    instances = torch.from_numpy(read_bag(Path(os.path.expanduser(path)), len(model.mean)))
    scores = model(instances.to(model.mean.device))
    ranked = sorted(zip(names, scores.amax(0).tolist(), strict=True), key=lambda pair: -pair[1])
    best = [names[label] for label in scores.argmax(1).tolist()]
    return json.dumps({"labels": {name: round(score, 3) for name, score in ranked}, "instances": best})
