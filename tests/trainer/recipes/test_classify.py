import json
import random
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from loader_workers import StokerError
from loader_workers.data.images import class_folders
from tests.harness import reports, stoker, train
from tests.trainer.recipes.checks import final, resumes_exactly
from trainer import Data
from trainer.recipes.classify import job
from trainer.recipes.classify.decoders import read_crop
from trainer.recipes.classify.photos import Photos
from trainer.recipes.classify.resnet import ResNet

COLOURS = {"007": (190, 60, 60), "green tea": (60, 190, 60), "été": (60, 60, 190)}
SMALL = "--job.size", 40, "--job.width", 4, "--batch.size", 8


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, chance = tmp_path_factory.mktemp("my photos"), np.random.default_rng(0)
    for (name, colour), count in zip(COLOURS.items(), (10, 20, 10), strict=True):
        (folder / name).mkdir()
        for number in range(count):
            pixels = chance.integers(-60, 60, (48, 56 + number, 3)) + colour
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{number:02}.jpg")
    return folder


def test_it_beats_the_majority_class_and_predicts_with_the_data_gone(folder, tmp_path):
    copy, out = shutil.copytree(folder, tmp_path / "copy"), tmp_path / "run"
    train("classify", "--job.images", copy, *SMALL, "--epochs", 12, "--optim.lr", 0.01, "--out", out)
    assert final(reports(out), "baseline/accuracy") == 0.5
    assert final(reports(out), "valid/accuracy") == 1
    shutil.rmtree(copy)
    lines = f"{folder}/été/04.jpg\n\n{folder}/007/04.jpg\n"
    answers = stoker("predict", out, stdin=lines).stdout.splitlines()
    assert [answer.split("\t")[0] for answer in answers] == ["été", "", "007"]


def test_a_validation_folder_with_fewer_classes_keeps_their_numbers(folder, tmp_path):
    shutil.copytree(folder / "green tea", tmp_path / "valid/green tea")
    options = "--job.images", folder, "--job.valid_images", tmp_path / "valid", *SMALL, "--steps", 1
    train("classify", *options, "--out", tmp_path / "run")
    assert final(reports(tmp_path / "run"), "baseline/accuracy") == 1
    (tmp_path / "valid/green tea").rename(tmp_path / "valid/mint")
    refused = train("classify", *options, "--out", tmp_path / "other", check=False)
    assert refused.code != 0
    assert "the run was not started with a class 'mint'" in refused.output


def test_a_resume_changes_nothing(folder, tmp_path):
    resumes_exactly(tmp_path, "classify", "--job.images", folder, *SMALL)


def test_validation_images_are_decoded_once_and_training_images_with_job_cache(folder, tmp_path):
    def cache_of(name, *words):
        train("classify", "--job.images", folder, *SMALL, "--epochs", 12, *words, "--out", tmp_path / name)
        return json.loads((tmp_path / name / "status.json").read_text())["cache"]

    plain = cache_of("plain", "--valid.every", "4epoch")
    assert plain["hits"] >= 16 and 8 * 40 * 40 * 3 <= plain["bytes"] < 9 * 40 * 40 * 3
    shrunk = cache_of("shrunk", "--job.cache", 44, "--optim.lr", 0.01)
    assert 32 * 44 * 50 * 3 < shrunk["bytes"] - plain["bytes"] < 32 * 44 * 64 * 3
    assert final(reports(tmp_path / "shrunk"), "valid/accuracy") == 1


def test_a_resume_with_job_cache_changes_nothing(folder, tmp_path):
    resumes_exactly(tmp_path, "classify", "--job.images", folder, *SMALL, "--job.cache", "true")


def test_a_cache_that_cannot_work_is_refused():
    with pytest.raises(StokerError, match=r"at least --job.size \(64\), not 32"):
        job(cache=32)
    with pytest.raises(StokerError, match=r"--job.cache is for --job.images"):
        job(shards="a.tar", cache=True)


def test_held_out_images_are_never_trained_on(folder):
    streams = job(images=folder).all_streams()
    training, valid = (streams[name].factory() for name in ("train", "valid"))
    paths = [photos.files.path(index) for photos in (training, valid) for index in range(len(photos))]
    assert sorted(paths) == sorted(folder.rglob("*.jpg"))
    assert np.bincount(valid.labels).tolist() == [2, 4, 2]


def test_only_training_is_augmented_and_prediction_sees_what_validation_sees(folder):
    training, valid = (Photos(class_folders(folder), 40, augment) for augment in (True, False))
    random.seed(0)
    assert not np.array_equal(training[0][0], training[0][0])
    assert (training[0][0].shape, training[0][0].dtype) == ((40, 40, 3), np.uint8)
    assert np.array_equal(valid[0][0], read_crop(folder / "007/00.jpg", 40, False, "pillow"))


def test_a_path_that_starts_with_a_tilde_but_names_no_user_is_a_file_name():
    with pytest.raises(StokerError, match=r"~\$a\.jpg: No such file"):
        next(job().predict(ResNet(2, 14, 1), Data({}, {"classes": {}}), iter(["~$a.jpg"])))


def test_depth_50_at_width_64_is_resnet_50():
    with torch.device("meta"):
        model = ResNet(1000, depth=50, width=64)
    assert sum(parameter.numel() for parameter in model.parameters()) == 25_557_032


def test_without_images_it_says_what_it_needs():
    with pytest.raises(StokerError, match=r"needs --job\.images FOLDER"):
        job().train()
