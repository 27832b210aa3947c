"""`classify`'s decoders. Pillow is the oracle, and a GPU must give what the CPU does, to rounding."""

import io
import random

import numpy as np
import pytest
import torch
from PIL import Image

from loader_workers import StokerError
from tests.harness import Started, reports, same_weights, stoker, train
from trainer.recipes import classify
from trainer.recipes.classify import on_device
from trainer.recipes.classify.decoders import Jpeg, read_crop

SIZE = 48


def photo(size=(200, 150), mode="RGB", kind="JPEG", seed=0, **options):
    coarse = np.random.default_rng(seed).integers(256, size=(4, 5, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC).convert(mode).save(file, kind, **options)
    return file.getvalue()


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return photo(exif=exif)


FOR_A_GPU = {
    "plain": photo(),
    "odd": photo((131, 257)),
    "large": photo((1600, 900)),
    "444": photo(subsampling=0),
    "422": photo(subsampling=1),
}
FILES = FOR_A_GPU | {
    "huge": photo((2500, 2000)),
    "progressive": photo(progressive=True),
    "rgb": photo(keep_rgb=True),
    "grey": photo(mode="L"),
    "cmyk": photo(mode="CMYK"),
    "rotated": rotated(),
    "trailer": photo() + b"\0" * 9,
    "png": photo(kind="PNG"),
}


def crops(decoder, augment):
    random.seed(1)
    return [read_crop(file, SIZE, augment, decoder) for file in FILES.values()]


def distances(first, second):
    return dict(
        zip(FILES, np.abs(np.stack(first).astype(float) - np.stack(second)).mean((1, 2, 3)), strict=True)
    )


@pytest.mark.parametrize("augment", [False, True])
def test_turbo_gives_pillows_crop_to_within_half_a_pixel(augment):
    found = distances(crops("turbo", augment), crops("pillow", augment))
    assert max(found.values()) < 4, found


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_device_gives_turbos_crops(device):
    if device == "cuda":
        pytest.importorskip("torchvision")
    sent = crops("device", True)
    assert {name for name, one in zip(FILES, sent, strict=True) if isinstance(one, Jpeg)} == set(FOR_A_GPU)
    sent = [one._replace(content=one.content.copy()) if isinstance(one, Jpeg) else one for one in sent]
    pixels = on_device.decode(sent, SIZE, torch.device(device))
    assert pixels.dtype == torch.uint8 and pixels.device.type == device
    found = distances(pixels.cpu().numpy(), crops("turbo", True))
    assert max(found.values()) <= (4 if device == "cuda" else 0), found


@pytest.mark.parametrize("decoder", ["turbo", "device", "pillow"])
@pytest.mark.parametrize("content", [photo()[:1500], b"", b"text"])
def test_a_damaged_file_is_named(tmp_path, decoder, content):
    (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(StokerError, match=r"a\.jpg"):
        read_crop(tmp_path / "a.jpg", SIZE, True, decoder)


def test_a_photo_of_one_pixel_fills_the_crop():
    assert all(read_crop(photo((1, 1)), SIZE, True, "turbo").shape == (SIZE, SIZE, 3) for _ in range(20))


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for number in range(20):
        (folder / str(number % 2)).mkdir(exist_ok=True)
        kind = "PNG" if number % 7 == 0 else "JPEG"
        (folder / f"{number % 2}/{number}.jpg").write_bytes(photo((90 + number, 80), kind=kind, seed=number))
    words = ["classify", "--job.images", folder, "--job.size", 40, "--job.width", 2, "--batch.size", 4]
    return [*words, "--optim.schedule", "constant", "--device", "cpu"]


@pytest.fixture(scope="module")
def turbo(command, tmp_path_factory):
    """A run with the default decoder."""
    train(*command, "--steps", 4, "--out", out := tmp_path_factory.mktemp("turbo"))
    return out


def test_on_a_cpu_the_device_decoder_trains_validates_and_predicts_as_turbo_does(command, turbo, tmp_path):
    train(*command, "--job.decoder", "device", "--steps", 4, "--out", tmp_path)
    answers = []
    for out in turbo, tmp_path:
        answers.append(stoker("predict", out, stdin=f"{command[2]}/1/1.jpg\n").stdout)
        answers.append([one["valid/loss"] for one in reports(out) if "valid/loss" in one])
    assert same_weights(turbo, tmp_path) and answers[:2] == answers[2:]


def as_released(words):
    from trainer.main import main

    classify.NEW_RUN = {}
    return main(words)


def test_a_run_that_began_before_there_was_a_choice_keeps_pillow(command, turbo, tmp_path):
    Started(f"{__name__}:as_released", [*command, "--steps", 2, "--out", tmp_path / "old"]).finish(check=True)
    for name, options in ("old", []), ("pillow", ["--job.decoder", "pillow"]):
        train(*command, *options, "--steps", 4, "--out", tmp_path / name)
    assert same_weights(tmp_path / "old", tmp_path / "pillow")
    assert not same_weights(tmp_path / "old", turbo)
