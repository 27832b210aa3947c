"""Word recognition, after MViT-TR. Trains for a fixed number of steps, sampling with replacement."""

import os
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from loader_workers import Bootstrap, Replacement
from loader_workers.data.images import read_image
from trainer import Data, Hook, Job, Loss, Run, StokerError, Stream
from trainer.recipes.common import line_by_line
from trainer.recipes.logistic import fit_logistic
from trainer.recipes.recognize import words
from trainer.recipes.recognize.reader import WordReader
from trainer.recipes.recognize.words import END, GLYPH_HEIGHT, GLYPH_WIDTH, PAD, UNKNOWN

__all__ = ["job"]


def job(
    labels: Path | None = None,
    images: Path | None = None,
    glyphs: Path | None = None,
    fold: int = 0,
    bootstrap: int | None = None,
    image_height: int = 16,
    image_width: int = 128,
    width: int = 64,
    layers: int = 1,
    smoothing: float = 0.1,
) -> Job:
    """Read words. Without labels or glyphs, the loaders render random ones.

    Args:
        labels: A table with the columns image and word, and fold if you have folds.
        images: The folder that holds the table's images. Default: the table's own.
        glyphs: In place of labels, a table with the columns word and glyphs, as ocr-letters has.
        fold: The fold that is held out. A table without folds is split into ten, round-robin.
        bootstrap: Train on the bootstrap sample with this seed, as one learner of a bagged ensemble.
        image_height: Images are scaled to this many pixels, a multiple of 8.
        image_width: Images are shrunk or padded to this many pixels, a multiple of 4.
        width: The model's channels, a multiple of 4.
        layers: Layers in the encoder, and in the decoder.
        smoothing: Label smoothing.
    """
    shape = image_height, image_width
    if (labels and glyphs) or (images and not labels):
        raise StokerError("give --job.labels (optionally with --job.images) or --job.glyphs, or none of them")
    if min(*shape, width, layers) < 1 or image_height % 8 or image_width % 4 or width % 4:
        raise StokerError(
            "--job.image_height must be a positive multiple of 8, --job.image_width and --job.width "
            "positive multiples of 4, and --job.layers at least 1"
        )

    def open_words(train: bool) -> words.Words:
        if labels:
            return words.Labelled(labels, images or labels.parent, fold, train, *shape)
        if glyphs:
            return words.Glyphs(glyphs, fold, train, *shape)
        return words.Rendered(100_000 if train else 1000, int(train), *shape)

    def model(data: Data) -> WordReader:
        classes = UNKNOWN + 1 + len(data.learned["alphabet"])
        return WordReader(classes, data.learned["positions"], shape, width, layers)

    def loss(model: WordReader, batch: tuple[Tensor, Tensor]) -> Loss:
        pixels, targets = batch
        logits = model(pixels)
        total = functional.cross_entropy(
            logits.flatten(0, 1),
            targets.flatten(),
            ignore_index=PAD,
            reduction="sum",
            label_smoothing=smoothing,
        )
        return Loss(total, (targets != PAD).sum(), accuracies(logits.argmax(2), targets))

    def save_bootstrap_sample(run: Run) -> None:
        if bootstrap is not None:  # so that the model can be scored on the out-of-bag rows
            run.state["bootstrap"] = Bootstrap(bootstrap).sample(run.data.sizes["train"])

    def read_word(model: WordReader, data: Data, path: str) -> str:
        pixels = torch.from_numpy(words.fit(read_image(Path(os.path.expanduser(path)), "L"), *shape))
        classes = model(pixels[None].to(model.queries.device))[0].argmax(1)
        return words.decode(classes.tolist(), data.learned["alphabet"])

    sampler = Replacement() if bootstrap is None else Bootstrap(bootstrap)
    return Job(
        model=model,
        train=Stream(lambda: open_words(train=True), sampler=sampler),
        valid=lambda: open_words(train=False),
        learn=words.learn,
        loss=loss,
        setup=save_bootstrap_sample,
        predict=line_by_line(read_word),
        # Only glyph data is segmented into letters, which the baseline needs.
        hooks={"words": Hook(show_words)} | ({"baseline": Hook(per_letter_baseline)} if glyphs else {}),
        defaults={
            "steps": 1500,
            "batch.size": 32,
            "optim.lr": 4e-3,
            "optim.weight_decay": 0.05,
            "optim.schedule": "one_cycle",
            "optim.clip": 1.0,
            "valid.every": 250,
            "valid.metric": "word_accuracy",
            "valid.mode": "max",
            "valid.at_start": True,
            "checkpoint.every": 250,
        },
        data_options=["fold", "bootstrap", "image_height", "image_width"],
        free_options=["labels", "images", "glyphs"],
    )


def accuracies(answers: Tensor, targets: Tensor) -> dict[str, tuple[Tensor, Tensor | int]]:
    """Sums and counts. A word is correct if every position through END is. Character accuracy omits END."""
    correct, characters = answers == targets, targets > END
    return {
        "word_accuracy": ((correct | (targets == PAD)).all(1).sum(), len(targets)),
        "character_accuracy": ((correct & characters).sum(), characters.sum()),
    }


def per_letter_baseline(run: Run) -> dict[str, float]:
    """Logistic regression on each glyph's pixels. It is told where the word ends."""

    def letters(_: WordReader, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        pixels, targets = batch
        ink = functional.interpolate(
            1 - pixels[:, None] / 255, scale_factor=GLYPH_HEIGHT / pixels.shape[1], mode="area"
        )
        cells = functional.pad(ink[:, 0], (0, GLYPH_WIDTH * targets.shape[1] - ink.shape[3]))
        return cells.unflatten(2, (-1, GLYPH_WIDTH)).transpose(1, 2).flatten(2), targets

    cells, targets = map(torch.cat, zip(*run.collect("train", letters), strict=True))
    classes = UNKNOWN + 1 + len(run.data.learned["alphabet"])
    score = fit_logistic(cells[targets > END], targets[targets > END], classes)
    cells, targets = map(torch.cat, zip(*run.collect("valid", letters), strict=True))
    answers = score(cells).argmax(2).where(targets > END, END)
    return {name: float(correct / count) for name, (correct, count) in accuracies(answers, targets).items()}


def show_words(run: Run) -> None:
    """The first held-out images as the model sees them, with its predictions in the log."""
    [(pixels, classes)] = run.collect(
        "valid", lambda model, batch: (batch[0][:8], model(batch[0][:8]).argmax(2)), limit=1
    )
    run.picture("words", pixels.flatten(0, 1))
    run.say("read: " + " ".join(words.decode(row, run.data.learned["alphabet"]) for row in classes.tolist()))
