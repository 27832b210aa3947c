"""A schedule does what its name says, or the start that would bend it is refused."""

import pytest
from torch.optim import lr_scheduler

from tests.jobs.editable import curve, refusal, saved_steps, train

EACH_STEP = ["--report.every", 1, "--optim.lr", 1]


def test_a_constant_run_cannot_be_extended_with_a_schedule_that_has_already_ended(tmp_path):
    train(None, tmp_path, "--steps", 4, *EACH_STEP)
    for floor in 0, 0.1:
        error = refusal(None, tmp_path, "--steps", 8, "--optim.schedule", "linear", "--optim.floor", floor)
        assert "the linear schedule ends at step 4" in error and "flat" in error
        assert "from here, give --amend" in error
    train(None, tmp_path, "--steps", 6)
    assert curve(tmp_path, "train/lr") == [1] * 6


def test_a_run_whose_schedule_falls_to_zero_keeps_its_length(tmp_path):
    train(None, tmp_path, "--steps", 4, "--optim.schedule", "cosine", "--checkpoint.every", 2, *EACH_STEP)
    back = ["--resume", tmp_path / "checkpoints/step-00000002"]
    assert "nearly zero" in refusal(None, tmp_path, "--epochs", 1)
    assert "with --init, since its schedule has ended" in refusal(None, tmp_path, "--optim.lr", 0.5)
    error = refusal(None, tmp_path, *back, "--steps", 3)
    assert "ends at step 3 may not reach its floor" in error and "Give --steps 4" in error
    assert saved_steps(tmp_path) == [2, 4]

    train(None, tmp_path, "--steps", 5, "--optim.schedule", "constant")
    assert "nearly zero" in refusal(None, tmp_path, *back), "it takes the later length, and the old schedule"
    train(None, tmp_path, *back, "--steps", 4, "--optim.schedule", "linear")
    assert curve(tmp_path, "train/lr")[2:] == [0.5, 0.25]


def test_a_run_whose_schedule_has_a_floor_is_extended_at_its_last_rate(tmp_path):
    train(None, tmp_path, "--steps", 2, "--optim.schedule", "linear", "--optim.floor", 0.5, *EACH_STEP)
    assert "keeps its last rate" in train(None, tmp_path, "--steps", 4).output
    assert curve(tmp_path, "train/lr") == [1, 0.75, 0.75, 0.75]


def cosine(lr):
    return {"scheduler": lambda optimizer, horizon: lr_scheduler.CosineAnnealingLR(optimizer, horizon)}


def cosine_with_floor(lr):
    return {"scheduler": lambda optimizer, horizon: lr_scheduler.CosineAnnealingLR(optimizer, horizon, 0.5)}


def one_cycle(lr):
    return {"scheduler": lambda optimizer, horizon: lr_scheduler.OneCycleLR(optimizer, 1, horizon)}


def one_cycle_of_five_steps(lr):
    return {"scheduler": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1, 5)}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (cosine, "the job's CosineAnnealingLR ends at step 5"),
        (one_cycle, "the job's OneCycleLR ends at step 5"),
        (one_cycle_of_five_steps, "has total_steps=5, but the run has 6 steps"),
    ],
)
def test_a_jobs_scheduler_that_ends_at_zero_is_not_extended(tmp_path, edit, message):
    train(edit, tmp_path, "--steps", 5)
    error = refusal(edit, tmp_path, "--steps", 6)
    assert message in error and "--init" in error


def test_a_jobs_scheduler_with_a_floor_is_extended_at_its_last_rate(tmp_path):
    for steps in 2, 4:
        train(cosine_with_floor, tmp_path, "--steps", steps, *EACH_STEP)
    assert curve(tmp_path, "train/lr") == pytest.approx([1, 0.75, 0.75, 0.75])


def falling(steps):
    return {"scheduler": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)}


def over_two_steps(lr):
    return falling(2)


def over_four_steps(lr):
    return falling(4)


def test_a_lambda_that_has_changed_gives_the_very_next_rate(tmp_path):
    train(over_two_steps, tmp_path, "--steps", 2, *EACH_STEP)
    train(over_four_steps, tmp_path, "--steps", 3)
    assert "run again" not in train(over_four_steps, tmp_path, "--steps", 4).output
    assert curve(tmp_path, "train/lr") == [1, 0.5, 0.5, 0.25]
