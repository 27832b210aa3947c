"""An image classifier whose dropout and augmentation are tuned while it trains."""

import math
import os
from functools import partial
from pathlib import Path

import numpy as np
import torch

from loader_workers.data.images import read_image
from trainer import Data, Hook, Job, Run, StokerError, Stream
from trainer.recipes.common import check_at_least, line_by_line
from trainer.recipes.selftune import method, network
from trainer.recipes.selftune.images import AUGMENTATIONS, Images, augment, augmented_views

__all__ = ["job"]


def job(
    images: Path | None = None,
    width: int = 256,
    lr: float = 1e-3,
    hyper_lr: float = 0.05,
    warmup_epochs: int = 3,
    baseline: bool = True,
) -> Job:
    """Classify images, tuning three dropout rates, noise and cutout in the same run.

    Args:
        images: An .npz file with uint8 `images` and their `labels`. Default: part of Fashion-MNIST.
        width: Units in each of the two hidden layers.
        lr: Adam's learning rate for the weights.
        hyper_lr: Adam's learning rate for the hyperparameters.
        warmup_epochs: Epochs before the first update of the hyperparameters.
        baseline: Also train a copy of the network that keeps the starting hyperparameters.
    """
    check_at_least(1, width=width)
    check_at_least(0, lr=lr, hyper_lr=hyper_lr, warmup_epochs=warmup_epochs)

    def model(data: Data) -> network.Classifier:
        return network.Classifier(
            math.prod(data.learned["shape"]), len(data.learned["classes"]), width, baseline
        )

    def step(run: Run) -> None:
        method.step(run, network.training_loss, network.held_out_loss, warmup_epochs)
        _publish_augmentation(run)

    return Job(
        model=model,
        train=Stream(lambda: Images(images, "train"), collate=augmented_views),
        valid=lambda: Images(images, "valid"),
        test=lambda: Images(images, "test"),
        streams={"tune": lambda: Images(images, "valid")},
        learn=Images.describe,
        optimizer=partial(method.optimizers, lr=lr, hyper_lr=hyper_lr),
        setup=_publish_augmentation,
        step=step,
        publish_delay=10,
        loss=network.evaluation_loss,
        hooks={
            "test": Hook(lambda run: run.evaluate("test"), every="1epoch"),
            "pictures": Hook(_show_augmentation, every="10epoch"),
        },
        predict=line_by_line(_classify_photo),
        data_options=(),
        free_options=("images",),
        defaults={
            "epochs": 60,
            "batch.size": 100,
            "optim.schedule": "plateau",
            "optim.plateau_patience": 8,
            "optim.decay": 0.5,
            "valid.every": "1epoch",
            "valid.at_start": True,
            "valid.patience": 25,
            "valid.patience_after": f"{warmup_epochs}epoch" if warmup_epochs else 0,
            "report.every": "1epoch",
            "checkpoint.every": "5epoch",
        },
    )


def _publish_augmentation(run: Run) -> None:
    hyper = run.model.hyper
    for name, u, sigma in zip(hyper.ranges, hyper.u.detach(), hyper.log_sigma.detach().exp(), strict=True):
        if name in AUGMENTATIONS:
            run.publish(**{name: u, f"{name}_sigma": sigma})


def _show_augmentation(run: Run) -> None:
    """Held-out images, above the same images augmented with the current hyperparameters."""
    images = run.collect("valid", lambda model, batch: batch[0][:12].cpu(), limit=1)[0]
    values = run.model.hyper.values()
    unit_noise, cutout_centres = torch.randn(images.shape), torch.rand(2, len(images), 1, 1, 1)
    augmented = augment(
        images, unit_noise, cutout_centres, **{name: values[name].cpu() for name in AUGMENTATIONS}
    )
    tiles = torch.stack([images, (augmented.clamp(0, 1) * 255).byte()])
    run.picture("augmented", tiles.permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2).squeeze(0))


def _classify_photo(model: network.Classifier, data: Data, path: str) -> str:
    channels, rows, columns = data.learned["shape"]
    try:
        photo = read_image(Path(os.path.expanduser(path)), "RGB" if channels == 3 else "L", formats=None)
    except StokerError as error:
        raise StokerError(f"cannot read the image {path!r}: {error}") from None
    pixels = np.array(photo.resize((columns, rows)))
    image = torch.from_numpy(pixels).view(1, rows, columns, channels).permute(0, 3, 1, 2)
    return data.learned["classes"][model(image.to(model.hyper.u.device) / 255).argmax()]
