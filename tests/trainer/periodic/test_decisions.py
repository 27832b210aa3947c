"""What scores and skipped steps decide, and the mistakes that other trainers make there."""

import signal
from unittest.mock import ANY

import pytest
from safetensors.torch import load_file

from tests.harness import reports, same_weights, stoker, train, weights

NOISY, SCRIPTED = "tests.jobs.noisy:job", "tests.jobs.scripted:job"


def column(out, key):
    return [line[key] for line in reports(out) if key in line]


def kept(out):
    return sorted(int(path.name[5:]) for path in (out / "checkpoints").glob("step-*"))


def link(out, name):
    return int((out / "checkpoints" / name).readlink().name[5:])


@pytest.mark.parametrize("parallel", ["ddp", "exact"])
def test_a_skipped_step_counts_but_changes_no_weight_buffer_or_average(tmp_path, parallel):
    options = ["--steps", 4, "--checkpoint.every", 1, "--average.decay", 0.5, "--parallel", parallel]
    train(NOISY, "--out", tmp_path, *options, ranks=2, env={"POISON": "3"})
    for name in "model", "average":
        two, three, four = (
            load_file(tmp_path / f"checkpoints/step-0000000{n}/{name}.safetensors") for n in (2, 3, 4)
        )
        assert same_weights(two, three) and not same_weights(three, four)
    assert column(tmp_path, "train/skipped_steps") == [1]


def test_the_schedule_is_held_back_once_for_a_skipped_step(tmp_path):
    options = ["--steps", 6, "--optim.warmup", 10, "--report.every", 1]
    train(NOISY, "--out", tmp_path, *options, env={"POISON": "2"})
    assert column(tmp_path, "train/lr") == pytest.approx([0.001, 0.002, 0.003, 0.003, 0.004, 0.005])
    assert column(tmp_path, "train/loss")[1] is None  # not a number, in strict JSON


def test_a_checkpoint_holds_the_raw_weights_after_its_steps_update(tmp_path):
    train(SCRIPTED, "--out", tmp_path, "--steps", 0, "--average.decay", 0.5)
    raw = mean = weights(tmp_path)["weight"].item()
    train(SCRIPTED, "--out", tmp_path, "--steps", 12)
    for update in range(12):
        raw -= 1
        mean += (raw - mean) * (1 - min(0.5, (1 + update) / (10 + update)))
    assert weights(tmp_path)["weight"].item() == pytest.approx(raw)
    assert column(tmp_path, "valid/weight")[-1] == pytest.approx(mean)
    for flags, value in ([], mean), (["--raw"], raw):
        stoker("export", tmp_path / "checkpoints/latest", *flags)
        assert load_file(tmp_path / "export.safetensors")["weight"].item() == pytest.approx(value)


def test_best_milestones_and_patience_survive_resuming(tmp_path):
    options = ["--job.scores", "5 1 4 3 4 4 4 4 4 4 4", "--valid.patience", 7, "--checkpoint.every", 1]
    options += ["--checkpoint.keep", 2, "--checkpoint.milestone", "2epoch"]
    for steps in 3, 5:
        train(SCRIPTED, "--out", tmp_path, *options, "--steps", steps, ranks=2)
    output = train(SCRIPTED, "--out", tmp_path, *options, "--steps", 100, ranks=3).output
    assert "best loss 1 at step 2" in output and "stopping early" in output
    assert (link(tmp_path, "best"), link(tmp_path, "latest"), kept(tmp_path)) == (2, 9, [2, 4, 8, 9])
    assert '"step": 2' in stoker("evaluate", tmp_path, "--job", SCRIPTED).stdout


def test_validations_off_the_cadence_move_neither_plateau_nor_patience(tmp_path):
    options = [SCRIPTED, "--job.scores", "9 5 1 4 9 6 9 6 9 6 9 6", "--valid.every", 2, "--valid.patience", 3]
    options += ["--optim.schedule", "plateau", "--optim.plateau_patience", 1, "--valid.at_start"]
    train(*options, "--out", tmp_path / "whole", "--steps", 50)
    for steps in 3, 5, 6, 7, 50:
        train(*options, "--out", tmp_path / "parts", "--steps", steps)
    for out in tmp_path / "whole", tmp_path / "parts":
        assert column(out, "train/lr") == [1, 1, 1, 1, 1, 1, 0.5, 0.5, 0.25, 0.25]
    assert same_weights(tmp_path / "whole", tmp_path / "parts")
    steps = [line["step"] for line in reports(tmp_path / "parts") if "valid/loss" in line]
    assert steps == sorted(set(steps))


def test_patience_starts_after_its_grace_and_higher_can_be_better(tmp_path):
    options = [
        "--job.scores",
        "9 1",
        "--valid.mode",
        "max",
        "--valid.patience",
        2,
        "--valid.patience_after",
        "3epoch",
    ]
    train(SCRIPTED, "--out", tmp_path, "--steps", 50, *options)
    assert (link(tmp_path, "best"), link(tmp_path, "latest")) == (1, 8)


def test_a_validation_that_a_signal_cut_short_is_made_up_on_resuming(tmp_path):
    options = [NOISY, "--out", tmp_path, "--steps", 5, "--valid.every", 2]
    train(*options, env={"PAUSE_AT": 2, "PAUSE_WITH": int(signal.SIGTERM)}, check=False)
    assert kept(tmp_path) == [2] and not column(tmp_path, "valid/loss")
    train(*options)
    assert [line["step"] for line in reports(tmp_path) if "valid/loss" in line] == [2, 4, 5]


def test_hooks_run_in_eval_mode_on_their_own_cadence_and_at_the_end(tmp_path):
    for name, options, steps in ("own", [], [4, 8, 9]), ("given", ["--hooks.probe", 5], [5, 9]):
        train(SCRIPTED, "--out", tmp_path / name, "--steps", 9, *options)
        probes = [line for line in reports(tmp_path / name) if "probe/training" in line]
        assert probes == [{"step": step, "time": ANY, "probe/training": 0} for step in steps]


@pytest.mark.parametrize(
    ("limits", "end"), [(["--epochs", 2], 4), (["--epochs", 2, "--steps", 3], 3), ([], 2)]
)
def test_the_first_limit_reached_ends_the_run(tmp_path, limits, end):
    train(SCRIPTED, "--out", tmp_path, *limits)
    assert link(tmp_path, "latest") == end
