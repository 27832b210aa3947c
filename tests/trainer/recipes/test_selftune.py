import numpy as np
import pytest
import torch
from PIL import Image

from loader_workers.context import Context, active
from tests.harness import reports, stoker, train
from tests.trainer.recipes.checks import resumes_exactly_on_more_ranks
from trainer import Data, StokerError
from trainer.recipes.selftune import images, job, ridge
from trainer.recipes.selftune.method import Responsive

PATTERNS = np.stack([np.tri(16), 1 - np.tri(16)])


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    """Two faint patterns under heavy noise, which a network soon learns by heart."""
    random = np.random.default_rng(0)
    labels = random.integers(2, size=400)
    patterns = PATTERNS * 20
    pixels = random.normal(patterns[labels], 100).clip(0, 255).astype(np.uint8)
    path = tmp_path_factory.mktemp("selftune") / "images.npz"
    np.savez(path, images=pixels, labels=np.array(["lower", "upper"])[labels])
    return path


def small(file):
    options = ("--job.width", 8, "--job.warmup_epochs", 0, "--job.hyper_lr", 0.3, "--batch.size", 12)
    return ("selftune", "--job.images", file, *options, "--valid.patience", 10**6)


def curve(out, key):
    return {report["step"]: report[key] for report in reports(out) if key in report}


@pytest.mark.parametrize("start", [0.1, 10])
def test_it_finds_the_best_ridge_penalty_from_either_side(tmp_path, start):
    a, b = (x.T @ y / len(y) for x, y in (ridge.problem(split).tensors for split in (0, 1)))
    best = float(a @ a / (a @ b) - 1)
    assert 0.1 * 5 < best < 10 / 5
    train("trainer.recipes.selftune.ridge:job", "--job.start", start, "--loaders.local", 0, "--out", tmp_path)
    assert curve(tmp_path, "valid/penalty")[1500] == pytest.approx(best, rel=0.05)


def test_it_beats_the_network_left_at_its_starting_values_and_predicts(file, tmp_path):
    out = tmp_path / "run"
    options = ("--job.width", 32, "--job.lr", 0.003, "--batch.size", 20, "--epochs", 40)
    options += ("--optim.plateau_patience", 99, "--valid.patience", 99, "--report.tensorboard", "true")
    train("selftune", "--job.images", file, *options, "--out", out)
    assert curve(out, "valid/accuracy")[400] > 0.7
    assert curve(out, "valid/loss")[400] < curve(out, "valid/baseline_loss")[400]
    assert list(curve(out, "valid/loss")) == [0, *curve(out, "test/loss")] == list(range(0, 401, 10))
    noise = curve(out, "job/noise")
    assert noise[30] == pytest.approx(0.05) != noise[40]

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = EventAccumulator(str(out / "tensorboard")).Reload()
    assert {point.step: point.value for point in board.Scalars("job/noise")} == pytest.approx(noise)
    assert len(board.Tags()["images"]) == 1

    for name, pattern in zip("ab", PATTERNS, strict=True):
        Image.fromarray((pattern * 60 + 10).astype(np.uint8)).convert("RGB").save(tmp_path / f"{name}.png")
    result = stoker("predict", out, stdin="a.png\nb.png\nc.png\n", cwd=tmp_path, check=False)
    assert result.stdout.split() == ["lower", "upper"]
    assert "line 3: cannot read the image 'c.png'" in result.output


def test_prediction_sees_an_image_as_a_viewer_shows_it(tmp_path):
    upright = (PATTERNS[0] * 155 + 100).astype(np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(upright.astype(np.uint16) * 257).save(tmp_path / "16 bits.png")
    Image.fromarray(np.rot90(upright)).save(tmp_path / "turned.png", exif=exif)
    Image.fromarray(np.where(upright == 255, 0, upright)).save(tmp_path / "clear.png", transparency=0)
    Image.fromarray(upright).save(tmp_path / "rare.tga")
    selftune, data, seen = job(width=2), Data({}, {"shape": (1, 16, 16), "classes": ["only"]}), []
    model = selftune.model(data)
    model.register_forward_pre_hook(lambda _, inputs: seen.append((inputs[0][0, 0] * 255).round().tolist()))
    answers = selftune.predict(model, data, iter(["", *map(str, tmp_path.iterdir())]))
    assert list(answers) == ["", *["only"] * 4]
    assert seen == [upright.tolist()] * 4


def test_values_on_their_way_to_the_loaders_resume_exactly_on_any_number_of_ranks(file, tmp_path):
    resumes_exactly_on_more_ranks(tmp_path, *small(file), at=12, steps=28)


def test_a_batch_is_built_with_the_published_values_and_carries_them():
    torch.manual_seed(0)
    values = {"noise": 0.0, "noise_sigma": 1.0, "cutout": -99.0, "cutout_sigma": 0.0}
    token = active.set(Context(0, 0, values, None))
    batch = images.augmented_views([(np.zeros((3, 40, 50), np.uint8), 0)] * 6)
    active.reset(token)
    spread = {view: batch[view].std((1, 2, 3)) for view in ("start", "centre", "perturbed")}
    expected = {"start": 0.05, "centre": 0.5, "perturbed": batch["drawn"]["noise"].sigmoid()}
    for view, value in expected.items():
        torch.testing.assert_close(spread[view], torch.ones(6) * value, rtol=0.05, atol=0)
    assert len(set(batch["drawn"]["noise"].tolist())) == 6


def test_a_response_starts_at_zero_and_leaves_the_base_weights_alone():
    layer, x = Responsive(3, 2, hyperparameters=4), torch.randn(5, 3)
    perturbed = layer(x, torch.randn(5, 4))
    assert torch.equal(perturbed, layer(x, None))
    perturbed.sum().backward()
    assert layer.base.weight.grad is None and layer.gates.grad.any()


def test_without_fashion_mnist_it_generates_images(monkeypatch):
    monkeypatch.setattr(images, "fashion_mnist", lambda split: None)
    assert images.Images(None, "valid").describe() == {"classes": list("0123456789"), "shape": (1, 28, 28)}


def test_colour_images_are_split_three_ways_with_no_overlap(tmp_path):
    pixels = np.arange(20 * 2 * 2 * 3, dtype=np.uint8).reshape(20, 2, 2, 3)
    np.savez(tmp_path / "a.npz", images=pixels, labels=np.arange(20))
    parts = [images.Images(tmp_path / "a.npz", split) for split in ("train", "valid", "test")]
    order = np.concatenate([part.labels for part in parts]).astype(int)
    assert sorted(order) == list(range(20))
    assert (np.concatenate([part.images for part in parts]) == pixels[order].transpose(0, 3, 1, 2)).all()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": np.zeros((8, 4, 4))}, "images must be uint8"),
        ({"images": np.zeros((8, 3, 4, 4), np.uint8)}, "images must be uint8"),
        ({"labels": np.zeros(7, int)}, "labels must be 8 integers or strings"),
        ({"images": np.zeros((2, 4, 4), np.uint8), "labels": [0, 1]}, "too few"),
    ],
)
def test_bad_arrays_are_refused_by_name(tmp_path, arrays, message):
    np.savez(tmp_path / "bad.npz", **{"images": np.zeros((8, 4, 4), np.uint8), "labels": range(8)} | arrays)
    with pytest.raises(StokerError, match=f"bad.npz: .*{message}"):
        images.Images(tmp_path / "bad.npz", "train")
