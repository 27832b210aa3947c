"""A small classifier that tunes its dropout and its augmentation, and its losses."""

import copy
import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainer import Loss
from trainer.recipes.selftune.images import AUGMENTATIONS
from trainer.recipes.selftune.method import Hyperparameters, Range, Responsive

DROPOUTS = {f"dropout{layer}": Range(high=0.9, start=0.05) for layer in range(3)}
RANGES = DROPOUTS | AUGMENTATIONS


class Classifier(nn.Module):
    def __init__(self, pixels: int, classes: int, width: int, baseline: bool) -> None:
        super().__init__()
        sizes = itertools.pairwise([pixels, width, width, classes])
        self.hyper = Hyperparameters(RANGES)
        layers = [Responsive(inputs, outputs, len(RANGES)) for inputs, outputs in sizes]
        self.tuned = nn.ModuleList(layers)
        self.baseline = nn.ModuleList(copy.deepcopy(layer.base) for layer in layers) if baseline else None

    def forward(
        self, images: Tensor, delta: Tensor | None = None, rates: Mapping[str, Tensor] | None = None
    ) -> Tensor:
        return _classify([partial(layer, delta=delta) for layer in self.tuned], images, rates)


def _classify(layers: Any, images: Tensor, rates: Mapping[str, Tensor] | None) -> Tensor:
    """Logits. `rates` holds the dropout probabilities, which may differ by image. None means no dropout."""
    x = images.flatten(1)
    for depth, (layer, name) in enumerate(zip(layers, DROPOUTS, strict=True)):
        if rates is not None:
            keep = 1 - rates[name].view(-1, 1)
            x = x * ((torch.rand_like(x) < keep) / keep)
        x = layer(x.relu() if depth else x)
    return x


def training_loss(model: Classifier, batch: dict[str, Any]) -> Loss:
    """The sum of up to three cross-entropies, which train disjoint parameters.

    `centre` trains the base layers at the hyperparameters u. `perturbed` trains the response terms at u + δ
    (see `method.Responsive`). `baseline` trains the copy that keeps the starting hyperparameters.
    """
    hyper, labels = model.hyper, batch["labels"]
    delta = hyper.perturbation(len(labels)).detach()
    for name, drawn in batch["drawn"].items():
        # The loader augmented this batch with an older u, so compute δ from the values that it used.
        column = list(RANGES).index(name)
        delta[:, column] = drawn - hyper.u.detach()[column]
    logits = {
        "centre": model(batch["centre"], rates=hyper.values()),
        "perturbed": model(batch["perturbed"], delta, hyper.values(delta)),
    }
    if model.baseline is not None:
        rates = {name: delta.new_full((), span.start) for name, span in DROPOUTS.items()}
        logits["baseline"] = _classify(model.baseline, batch["start"], rates)
    losses = {f"{name}_loss": F.cross_entropy(x, labels, reduction="sum") for name, x in logits.items()}
    return Loss(torch.stack(list(losses.values())).sum(), len(labels), losses)


def held_out_loss(model: Classifier, batch: Sequence[Tensor], delta: Tensor) -> Loss:
    images, labels = batch
    return Loss(F.cross_entropy(model(images / 255, delta), labels, reduction="sum"), len(labels))


def evaluation_loss(model: Classifier, batch: Sequence[Tensor]) -> Loss:
    images, labels = batch
    logits = model(images / 255)
    metrics = {"accuracy": (logits.argmax(1) == labels).sum()}
    if model.baseline is not None:
        baseline_logits = _classify(model.baseline, images / 255, None)
        metrics["baseline_loss"] = F.cross_entropy(baseline_logits, labels, reduction="sum")
        metrics["baseline_accuracy"] = (baseline_logits.argmax(1) == labels).sum()
    return Loss(F.cross_entropy(logits, labels, reduction="sum"), len(labels), metrics)
