"""Image classification. JPEG decoding is the usual bottleneck, so this job gains most from more loaders."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from loader_workers.data.images import class_folders
from trainer import Data, Hook, Job, Loss, Run, StokerError
from trainer.recipes.classify import on_device
from trainer.recipes.classify.decoders import NEW_RUN, Decoder, decoder_of, read_crop
from trainer.recipes.classify.photos import CachedCentres, CachedPhotos, RunPhotos, learn
from trainer.recipes.classify.resnet import BLOCKS, ResNet
from trainer.recipes.classify.samples import Samples
from trainer.recipes.common import line_by_line
from trainer.recipes.sharded import Location, refuse_credentials

__all__ = ["job"]

HOLD_OUT_EVERY = 5


def job(
    images: Path | None = None,
    valid_images: Path | None = None,
    size: int = 64,
    depth: int = 14,
    width: int = 16,
    smoothing: float = 0.1,
    shards: Location | None = None,
    valid: Location | None = None,
    label: str | None = None,
    classes: list[str] | None = None,
    decoder: Decoder | None = None,
    cache: bool | int = False,
) -> Job:
    """Classify images with a ResNet.

    Args:
        images: A folder with one folder of images for each class.
        valid_images: Another such folder. Default: every fifth image of each class is held out.
        size: The side of the crop that the model sees, in pixels. ResNet-50 has 224.
        depth: Layers: 14, 26, 50, 101 or 152.
        width: Channels after the first layer. ResNet-50 has 64.
        smoothing: Label smoothing.
        shards: A glob or URL of WebDataset tars, in place of images.
        valid: Tars to validate on. Default: a fifth of the images in the shards is held out.
        label: Where a sample's label is: an extension, or json.KEY. Default: cls, json.label or txt.
        classes: The shards' classes, as [cat,dog] or as a count. Default: read all the shards to find them.
        decoder: turbo or pillow decode and crop in the loaders, and device on the GPU. Default: turbo.
        cache: Keep the training images in memory, at this shorter side in pixels. true is twice the size.
    """
    refuse_credentials(shards=shards, valid=valid)
    if shards and images:
        raise StokerError("give --job.images or --job.shards, not both")
    if shards and valid_images:
        raise StokerError(
            "--job.valid_images is for --job.images; with --job.shards, give tars as --job.valid"
        )
    if valid and not shards:
        raise StokerError("--job.valid is for --job.shards; with --job.images, give --job.valid_images")
    if (label or classes) and not shards:
        raise StokerError(f"--job.{'label' if label else 'classes'} needs --job.shards")
    if depth not in BLOCKS:
        raise StokerError(f"--job.depth must be one of {list(BLOCKS)}, not {depth}")
    if size <= 32 or width < 1:  # at 32 pixels, a batch of one would leave BatchNorm a single value
        raise StokerError(f"--job.size must be above 32 and --job.width above 0, not {size} and {width}")
    if cache and shards:
        raise StokerError("--job.cache is for --job.images, since shards are read as a stream")
    side = 2 * size if cache is True else int(cache)  # the smallest crop has half of the side
    if side and side < size:
        raise StokerError(f"--job.cache must be true, false, or at least --job.size ({size}), not {side}")

    def training_photos() -> RunPhotos:
        paths = paths_by_class(train=True)
        return CachedPhotos(paths, size, side) if side else RunPhotos(paths, size, True, decoder)

    def paths_by_class(train: bool) -> dict[str, list[str]]:
        if images is None:
            raise StokerError(
                "classify needs --job.images FOLDER, with one folder for each class, or --job.shards GLOB"
            )
        if valid_images is not None:
            return class_folders(images if train else valid_images)
        classes = {
            name: [path for number, path in enumerate(paths, 1) if bool(number % HOLD_OUT_EVERY) == train]
            for name, paths in class_folders(images).items()
        }
        if not any(classes.values()):
            raise StokerError(f"{images} has too few images to hold out every fifth; give --job.valid_images")
        return classes

    def loss(model: ResNet, batch: tuple[Tensor, Tensor]) -> Loss:
        pixels, labels = batch
        logits = model(pixels)
        total = functional.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)
        return Loss(total, len(labels), {"accuracy": (logits.argmax(1) == labels).sum()})

    def classify_photo(model: ResNet, data: Data, path: str) -> str:
        photo = read_crop(Path(os.path.expanduser(path)), size, False, decoder_of(decoder, data.learned))
        pixels = on_device.decode([photo], size, model.head.weight.device)
        probability, label = model(pixels)[0].softmax(0).max(0)
        return f"{list(data.learned['classes'])[label]}\t{probability:.3f}"

    on_folders = Job(
        model=lambda data: ResNet(len(data.learned["classes"]), depth, width),
        train=training_photos,
        valid=lambda: CachedCentres(paths_by_class(train=False), size, decoder),
        collate=on_device.collate if decoder == "device" else None,
        on_device=partial(on_device.decode_batch, size=size) if decoder == "device" else None,
        learn=lambda train_set: learn(train_set) | NEW_RUN,
        loss=loss,
        setup=name_classes,
        predict=line_by_line(classify_photo),
        hooks={"baseline": Hook(majority_class), "mistakes": Hook(show_mistakes)},
        defaults={
            "epochs": 60,
            "batch.size": 32,
            "optim.lr": 3e-3,
            "optim.weight_decay": 0.05,
            "optim.schedule": "one_cycle",
            "valid.every": "10epoch",
            "valid.metric": "accuracy",
            "valid.mode": "max",
            "checkpoint.every": "10epoch",
        },
        data_options=["size", "decoder", "label", "classes", "cache"],
        free_options=["images", "valid_images", "shards", "valid"],
    )
    if not shards:
        return on_folders
    samples = Samples(shards, valid, 1 / HOLD_OUT_EVERY, label, classes, size, decoder)
    return replace(
        on_folders,
        train=samples.train,
        valid=samples.valid,
        learn=lambda train_set: samples.learn(train_set) | NEW_RUN,
        # The schedule needs the run's length, and a stream does not tell how long an epoch is.
        defaults={key: value for key, value in on_folders.defaults.items() if key != "epochs"}
        | {"steps": 480},
    )


def name_classes(run: Run) -> None:
    names = list(run.data.learned["classes"])
    run.say(f"{len(names)} classes: {', '.join(names[:10])}{', ...' if names[10:] else ''}")


def majority_class(run: Run) -> dict[str, float]:
    """The accuracy of always predicting the training set's most common class."""
    labels = torch.cat(run.collect("valid", lambda _, batch: batch[1]))
    # With `--job.classes` the training set is not counted, so the validation set's majority stands in.
    majority = run.data.learned.get("majority", labels.mode().values)
    return {"accuracy": (labels == majority).double().mean().item()}


def show_mistakes(run: Run) -> None:
    """Some of the held-out images that the model gets wrong, side by side."""
    wrong = run.collect(
        "valid", lambda model, batch: batch[0][model(batch[0]).argmax(1) != batch[1]], limit=8
    )
    if images := list(torch.cat(wrong)[:12]):
        run.picture("mistakes", torch.cat(images, dim=1).permute(2, 0, 1))
