"""An amendment plans a schedule again from the rate that the run has."""

import math

import pytest

from tests.harness import reports, same_weights
from tests.shard_files import write_shards


def rates(run):
    return [report["train/lr"] / 0.01 for report in reports(run.out) if "train/lr" in report]


@pytest.fixture
def run(runs):
    (run := runs(job="numbers")).write({"parts": [30]})
    return run


@pytest.mark.parametrize("job", ["numbers", "shards"])
def test_a_constant_run_that_is_cooled_down_has_the_weights_of_wsd(tmp_path, runs, job):
    source = {"files": [str(write_shards(tmp_path / "data", "jsonl", [50, 30]))], "weight": 1, "drop": 5}
    spec = {"parts": [30], "sources": {"a": source}, "epoch": "endless", "form": "dict", "window": 9000}
    planned, cooled = runs("planned", job), runs("cooled", job)
    for run in planned, cooled:
        run.write(spec | {"pack": 9, "late": True, "overlap": True, "shuffle": True})
    words = "--optim.warmup", 5, "--average.decay", 0.9
    planned.train(*words, "--steps", 40, "--optim.schedule", "wsd", "--optim.cooldown", 20)
    cooled.train(*words, "--steps", 20)
    cooled.train("--steps", 40, "--optim.schedule", "linear", "--amend", "cool")
    assert rates(cooled) == pytest.approx([0.2, 0.4, 0.6, 0.8] + [1] * 16 + [1 - at / 20 for at in range(20)])
    assert same_weights(planned.out, cooled.out)


def test_wsd_is_extended_and_branched_and_a_share_of_warm_up_keeps_its_length(run, runs):
    words = "--optim.schedule", "wsd", "--optim.warmup", 0.2, "--optim.cooldown", "40%"
    run.train(*words, "--steps", 10, "--checkpoint.milestone", 5)
    assert rates(run) == pytest.approx([0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25])
    assert "has fallen to nearly zero" in run.refusal("--steps", 20, "--amend", "longer")
    (branch := runs("branch", "numbers")).write({"parts": [30]})
    words = "--resume", run.out / "checkpoints/step-00000005", "--steps", 50
    assert "to plan the schedule again from here, --amend" in branch.refusal(*words)
    branch.train(*words, "--amend", "longer")
    assert rates(branch) == pytest.approx([1] * 25 + [1 - at / 20 for at in range(20)])


def test_a_cosine_falls_from_its_rate_to_its_floor_at_the_new_end(run):
    def cosine(top, at, steps):
        return 0.1 + (top - 0.1) * (1 + math.cos(math.pi * at / steps)) / 2

    run.train("--steps", 8, "--optim.schedule", "cosine", "--optim.floor", 0.1, "--checkpoint.milestone", 4)
    back = "--resume", run.out / "checkpoints/step-00000004"
    run.train(*back, "--amend", "only-batches", "--batch.size", 2)
    assert rates(run) == pytest.approx([cosine(1, at, 8) for at in range(8)])
    run.train(*back, "--branch", "b", "--amend", "longer", "--steps", 14)
    assert rates(run)[4:] == pytest.approx([cosine(cosine(1, 4, 8), at, 10) for at in range(10)])


def test_a_run_that_would_end_within_its_warm_up_falls_from_the_rate_that_it_has(run):
    run.train("--steps", 4, "--optim.warmup", 100)
    run.train("--steps", 9, "--optim.schedule", "linear", "--amend", "early")
    assert rates(run) == pytest.approx([0.01, 0.02, 0.03, 0.04, 0.05, 0.04, 0.03, 0.02, 0.01])


@pytest.mark.parametrize("value", ["1.5", "-1", "120%", "soon"])
def test_a_cooldown_is_steps_or_a_share(run, value):
    refusal = run.refusal("--optim.schedule", "wsd", f"--optim.cooldown={value}")
    assert "give steps, as in 500, or a share of the run" in refusal
