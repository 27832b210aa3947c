"""`--resume`, `--init` and the best checkpoint, when folders are moved, copied and gone back into."""

import os
import shutil

import pytest
from safetensors.torch import load_file

from tests.harness import ROOT, reports, same_weights, stoker, weights
from tests.jobs.editable import refusal, saved_steps, train


def best_at_2(lr):
    defaults = {"valid.every": 2, "checkpoint.every": 2, "report.every": 2}
    return {"validate": lambda run: {"loss": abs(run.step - 2)}, "defaults": defaults}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    train(best_at_2, out := tmp_path_factory.mktemp("trained"), "--steps", 8, "--checkpoint.keep", 4)
    return out


@pytest.fixture
def a(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "a", symlinks=True)


def resumed_at(out, *words, **how):
    return int(train(best_at_2, out, *words, **how).output.partition("resuming at step ")[2].split()[0])


def exported(out):
    stoker("export", out)
    return load_file(out / "export.safetensors")


def test_a_run_goes_back_once_for_each_branch_even_after_a_move(a, tmp_path):
    back = ["--resume", "checkpoints/step-00000004", "--checkpoint.keep", 1]
    env = {"PYTHONPATH": ROOT}
    assert resumed_at(".", *back, "--steps", 9, cwd=a, env=env) == 4
    assert [line["step"] for line in reports(a / "checkpoints/set-aside-1")][-1] == 8
    moved = a.rename(tmp_path / "moved")
    output = train(best_at_2, ".", *back, "--steps", 10, cwd=moved, env=env).output
    assert "resuming at step 9" in output and "give a new --branch" in output
    assert saved_steps(moved) == [2, 4, 10]
    steps = [resumed_at(".", *back, "--branch", 2, "--steps", end, cwd=moved, env=env) for end in (6, 7)]
    assert steps == [4, 6]
    assert resumed_at(".", *back, "--steps", 8, cwd=moved, env=env) == 7  # a forgotten label is no new one


def test_going_back_keeps_the_runs_latest_length_and_retention(a):
    train(best_at_2, a, "--steps", 16, "--checkpoint.keep", 20)
    assert resumed_at(a, "--resume", a / "checkpoints/step-00000006") == 6
    assert saved_steps(a) == list(range(2, 17, 2))


@pytest.mark.parametrize("source", ["", "checkpoints/latest", "checkpoints/step-00000008"])
def test_the_same_command_goes_on_whatever_becomes_of_its_source(a, tmp_path, source):
    b, resume = tmp_path / "b", ["--resume", a / source]
    assert resumed_at(b, *resume, "--steps", 9) == 8
    train(best_at_2, a, "--steps", 12)
    assert resumed_at(b, *resume, "--steps", 10) == 9
    shutil.rmtree(a)
    assert resumed_at(b, *resume, "--steps", 11) == 10


def test_another_run_at_the_same_path_is_another_source(a, tmp_path):
    assert resumed_at(tmp_path / "b", "--resume", a, "--steps", 9) == 8
    shutil.rmtree(a)
    train(best_at_2, a, "--steps", 3)
    assert resumed_at(tmp_path / "b", "--resume", a, "--steps", 4) == 3


def test_the_best_checkpoint_comes_along_into_another_folder(a, trained, tmp_path):
    train(best_at_2, tmp_path / "b", "--resume", a, "--steps", 20, "--checkpoint.keep", 1)
    shutil.rmtree(a)
    assert saved_steps(tmp_path / "b") == [2, 20]
    assert same_weights(exported(tmp_path / "b"), weights(trained, "best"))


@pytest.mark.parametrize("left_out", [("best", "latest"), ("step-*",)])
def test_the_best_checkpoint_survives_a_copy_that_drops_or_follows_links(trained, tmp_path, left_out):
    copy = shutil.copytree(trained, tmp_path / "copy", ignore=shutil.ignore_patterns(*left_out))
    assert same_weights(exported(copy), weights(trained, "best"))
    assert resumed_at(copy, "--steps", 20, "--checkpoint.keep", 1) == 8
    assert same_weights(weights(copy, "best"), weights(trained, "best"))


def test_init_resumes_a_run_that_began_from_those_weights_and_refuses_another(a, tmp_path):
    b = tmp_path / "b"
    train(best_at_2, b, "--init", a, "--steps", 3)
    moved = a.rename(tmp_path / "moved")
    assert resumed_at(b, "--init", moved / "checkpoints/step-00000002", "--steps", 4) == 3
    assert resumed_at(b, "--init", a, "--steps", 5) == 4  # it is gone
    for out in b, moved:
        assert "did not begin from" in refusal(
            best_at_2, out, "--init", moved / "checkpoints/latest", "--steps", 9
        )


def initialised_by_default(lr):
    return {"defaults": {"init": os.environ["INIT"]}}


def test_a_jobs_default_for_init_holds_beside_a_given_out(trained, tmp_path):
    train(initialised_by_default, tmp_path, "--steps", 0, env={"INIT": trained})
    assert same_weights(tmp_path, weights(trained, "best"))
