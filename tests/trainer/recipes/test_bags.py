import json

import numpy as np
import pytest
import torch

from loader_workers import StokerError
from tests.harness import reports, stoker, train
from tests.trainer.recipes.checks import final, resumes_exactly
from trainer.recipes.bags import Scorer, job, loss, margin_loss, mean_average_precision
from trainer.recipes.bags.data import collate, default_bags, read_bag, read_bags

CLEAN = {"instances": np.arange(12.0).reshape(2, 3, 2), "labels": np.array([[1, 0], [1, 1]])}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    bags = default_bags(train=False, generated=True)
    rows, path = np.concatenate(bags.members), tmp_path_factory.mktemp("bags") / "my bags.npz"
    np.savez(
        path,
        instances=bags.instances[rows],
        instance_labels=bags.instance_labels[rows],
        sizes=[len(members) for members in bags.members],
        labels=bags.labels,
        names=bags.names,
    )
    return path


def test_it_beats_the_bag_mean_and_labels_instances_that_it_was_never_told_about(file, tmp_path):
    out = tmp_path / "run"
    train("bags", "--job.bags", file, "--epochs", 6, "--optim.lr", 0.01, "--out", out)
    results = reports(out)
    assert final(results, "valid/mAP") > final(results, "baseline/mAP") + 0.1 > 0.6
    assert final(results, "valid/instance_accuracy") > 0.8
    assert len(list(out.glob("checkpoints/step-*"))) == 6

    unseen = default_bags(train=True, generated=True)
    rows = [np.flatnonzero(unseen.instance_labels == label)[:20] for label in (7, 2)]
    np.savez(tmp_path / "bag.npz", instances=[unseen.instances[chosen].mean(0) for chosen in rows])
    empty, answer = stoker("predict", out, stdin=f"\n{tmp_path}/bag.npz\n").stdout.splitlines()
    assert empty == ""
    assert json.loads(answer)["instances"] == ["h", "c"]
    assert set(list(json.loads(answer)["labels"])[:2]) == {"h", "c"}


def test_a_resume_changes_nothing(file, tmp_path):
    resumes_exactly(tmp_path, "bags", "--job.bags", file, "--optim.decay_every", "1epoch")


def test_the_margin_loss_has_its_known_value():
    scores = torch.tensor([[0.5, 0.0, 2.0, 1.5]] * 3)
    labels = torch.tensor([[1, 0, 1, 0], [0, 0, 0, 0], [1, 1, 1, 1]]).bool()
    assert margin_loss(scores, labels) == (0.5 + 2 + 0 + 0.5) / 4


def test_padding_never_reaches_a_bags_score():
    torch.manual_seed(0)
    model = Scorer({"names": list("abc"), "mean": [50.0, -50.0], "spread": [1.0, 1.0]}, 8, 2)
    bags = [
        (
            (np.random.default_rng(size).normal(size=(size, 2)) + np.array([50, -50])).astype("f4"),
            labels,
            np.zeros(size),
        )
        for size, labels in [(1, np.array([True, False, False])), (5, np.array([False, True, False]))]
    ]
    alone = sum(loss(model, collate([bag])).total for bag in bags)
    torch.testing.assert_close(loss(model, collate(bags)).total, alone)


def test_average_precision_has_its_known_value_with_ties_and_absent_labels():
    scores = torch.tensor([[4.0, 1, 0], [3, 1, 0], [2, 1, 0], [1, 1, 0]])
    labels = torch.tensor([[1, 1, 0], [0, 0, 0], [1, 0, 0], [0, 0, 0]]).bool()
    assert mean_average_precision(scores, labels) == pytest.approx(((1 + 2 / 3) / 2 + 1 / 4) / 2)


def test_held_out_bags_are_never_trained_on(file):
    streams = job(bags=file).all_streams()
    training, valid = (np.concatenate(streams[name].factory().members) for name in ("train", "valid"))
    assert sorted([*training, *valid]) == list(range(4000))


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"instances": CLEAN["instances"].astype(np.uint8), "labels": CLEAN["labels"].astype(bool)},
        {"instances": CLEAN["instances"].astype(np.int64), "labels": CLEAN["labels"].astype(float)},
        {"instances": CLEAN["instances"].reshape(6, 2), "sizes": [3.0, 3.0]},
        {"instances": np.pad(CLEAN["instances"], [(0, 0), (0, 2), (0, 0)]), "sizes": np.uint8([3, 3])},
        {"names": np.array([b"0", b"1"])},
    ],
)
def test_every_form_gives_the_same_bags(tmp_path, form):
    np.savez(tmp_path / "bags.npz", **CLEAN | form)
    bags = read_bags(tmp_path / "bags.npz")
    assert [bags.instances[rows].tolist() for rows in bags.members] == CLEAN["instances"].tolist()
    assert (bags.labels.tolist(), bags.names) == ([[True, False], [True, True]], ["0", "1"])


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"labels": [0, 1]}, r"labels \(int64 of shape \(2,\)\) must be 0 or 1"),
        ({"labels": [[1, -1], [1, 1]]}, "labels .* must be 0 or 1"),
        ({"instances": np.zeros((3, 3, 2))}, r"instances .* must be numbers, as \(2 bags"),
        ({"instances": np.zeros((6, 2))}, "instances .* with an array sizes"),
        ({"instances": np.zeros((6, 2)), "sizes": [3, 2]}, "sizes .* must be 6 in total"),
        ({"instances": np.full((2, 3, 2), -1e300)}, r"instances holds -1e\+300, which is infinite"),
        ({"sizes": [3, 0]}, "sizes .* none below 1"),
        ({"sizes": [3, 4]}, "sizes .* must be 3 at most"),
        ({"names": ["a", "a"]}, "names .* must be 2 different names"),
        ({"instance_labels": np.full((2, 3), 2)}, "instance_labels .* from -1 to 1"),
    ],
)
def test_a_bad_array_is_refused_by_name(tmp_path, form, message):
    np.savez(tmp_path / "bags.npz", **CLEAN | form)
    with pytest.raises(StokerError, match=f"bags.npz: {message}"):
        read_bags(tmp_path / "bags.npz")


def test_prediction_refuses_a_file_of_many_bags(tmp_path):
    np.savez(tmp_path / "bags.npz", **CLEAN)
    with pytest.raises(StokerError, match=r"must be one bag's numbers, as \(instances, 2\)"):
        read_bag(tmp_path / "bags.npz", features=2)
