import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.harness import Started, reports, stoker, train
from tests.trainer.recipes.checks import final, resumes_exactly_on_more_ranks
from trainer import Data, StokerError
from trainer.main import main
from trainer.recipes.grow import job
from trainer.recipes.grow.automaton import Automaton, dilate, replay
from trainer.recipes.grow.scores import chamfer
from trainer.recipes.grow.shapes import GENERATED, Shapes


@pytest.fixture(scope="module")
def bars(tmp_path_factory):
    """A bar across a grid of odd size, in any row: a fragment tells which, and the mean shape cannot."""
    shapes = np.zeros((200, 11, 13), np.uint8)
    shapes[np.arange(200), np.random.default_rng(0).integers(11, size=200)] = 1
    path = tmp_path_factory.mktemp("grow") / "bars.npz"
    np.savez(path, shapes=shapes)
    return path


def small(bars):
    """Short lives and a small pool, so that the lanes top up within a few steps."""
    options = ("--job.width", 2, "--job.max_age", 3, "--job.pool_batches", 2, "--job.sample_steps", 1)
    return ("grow", "--job.shapes", bars, *options, "--batch.size", 5, "--optim.schedule", "constant")


def test_it_beats_every_baseline_and_completes_a_new_fragment(bars, tmp_path):
    options = ("--job.sample_steps", 4, "--job.max_age", 8, "--job.pool_batches", 2, "--optim.lr", 0.01)
    train("grow", "--job.shapes", bars, *options, "--steps", 250, "--hooks.pictures", 200, "--out", tmp_path)
    scores = {key: value for report in reports(tmp_path) for key, value in report.items()}
    for baseline in ("input", "dilation", "mean_shape"):
        assert scores["test/chamfer"] < scores[f"test/chamfer_{baseline}"] / 2
    assert len(list(tmp_path.rglob("*.png"))) == 2
    answer, empty = stoker("predict", tmp_path, stdin="[[4,0],[4,1],[4,2],[4,3]]\n[]\n").stdout.splitlines()
    rows, columns = np.array(json.loads(answer)).T
    assert len(set(columns)) >= 11 and abs(rows - 4).mean() <= 2
    assert empty == "[]"


def with_few_outlines(words):
    GENERATED.update(train=256, valid=16, test=16)  # scoring the baselines on 256 outlines takes seconds
    return main(words)


def test_with_no_options_it_trains_on_outlines_and_its_samples_differ(tmp_path):
    words = "grow", "--steps", 2, "--job.sample_steps", 1, "--job.width", 2, "--out", tmp_path
    Started(f"{__name__}:with_few_outlines", words).finish(check=True)
    assert final(reports(tmp_path), "test/diversity") > 0


def test_the_pools_resume_exactly_and_the_number_of_ranks_does_not_matter(bars, tmp_path):
    resumes_exactly_on_more_ranks(tmp_path, *small(bars))


def test_the_pool_reads_only_when_low_and_retires_the_old():
    torch.manual_seed(0)
    target = torch.ones(4, 30, 30, dtype=torch.bool)
    fragment = torch.zeros_like(target)
    fragment[:, :3, :3] = True
    sizes_at_take = []

    def take():
        sizes_at_take.append(len(lane.state["pool"][0]) if lane.state else 0)
        return fragment, target

    lane, model = SimpleNamespace(state={}, take=take), Automaton(2, radius=1)
    for _ in range(30):
        replay(model, lane, pool_batches=3, max_age=5)
        state, _, age = lane.state["pool"]
        assert age.max() < 5
        assert not any((one & ~dilate(fragment[:1], int(n))).any() for one, n in zip(state, age, strict=True))
    assert max(sizes_at_take) < 12
    assert 30 / 5 <= len(sizes_at_take) <= 30 / 5 + 4


def test_chamfer_distance_agrees_with_brute_force():
    torch.manual_seed(0)
    a, b = torch.rand(2, 20, 7, 12) < 0.15
    pairs = [torch.cdist(x.nonzero().float(), y.nonzero().float()) for x, y in zip(a, b, strict=True)]
    expected = torch.stack([(pair.amin(0).mean() + pair.amin(1).mean()) / 2 for pair in pairs])
    torch.testing.assert_close(chamfer(a, b), expected)


def test_a_sample_that_died_out_gets_the_worst_distance():
    full = torch.ones(1, 3, 4, dtype=torch.bool)
    assert chamfer(~full, full).tolist() == [5]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (np.ones((12, 5)), r"must be \(N, H, W\)"),
        (np.ones((3, 5, 5)), "N at least 10"),
        (np.full((12, 5, 5), 255), "only 0 and 1"),
        (np.arange(12).reshape(12, 1, 1) != 7, r"shapes\[7\] is empty"),
    ],
)
def test_bad_shapes_are_refused_by_name(tmp_path, shapes, message):
    np.savez(tmp_path / "bad.npz", shapes=shapes)
    with pytest.raises(StokerError, match=f"bad.npz: .*{message}"):
        Shapes(tmp_path / "bad.npz", "train")


@pytest.mark.parametrize(
    "line", ["cat", "3", "{}", '""', "[3, 4]", "[[1, 2, 3]]", "[[-1, 0]]", "[[0, 9]]", "[[0.5, 1]]"]
)
def test_a_bad_fragment_is_refused_with_its_line(line):
    answers = job().predict(Automaton(2, 1), Data({}, np.zeros((9, 9))), iter(["[[0, 0]]", line]))
    with pytest.raises(StokerError, match="line 2: expected cells"):
        list(answers)


def test_a_blank_line_gives_a_blank_line():
    assert list(job().predict(Automaton(2, 1), Data({}, np.zeros((9, 9))), iter(["", " "]))) == ["", ""]
