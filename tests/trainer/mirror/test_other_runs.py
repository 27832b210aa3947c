"""One experiment is never taken for another."""

import shutil

import pytest

import trainer
from tests import harness
from tests.harness import ROOT
from tests.jobs.editable import JOB, saved_steps
from tests.trainer.mirror.runs import files_of, refusal, train


@pytest.fixture
def mirror(first, tmp_path):
    return shutil.copytree(first / "mirror", tmp_path / "mirror")


def test_a_copied_config_with_another_rate_does_not_resume_as_its_run(first, tmp_path):
    before, words = files_of(first / "mirror"), ["--config", first / "out/config.yaml", "--steps", 12]
    error = refusal(tmp_path / "b", *words, "--optim.lr", 0.5)
    assert "--optim.lr is 0.001 in the checkpoint but 0.5 now" in error
    assert f"--resume {first}/mirror" in error and files_of(first / "mirror") == before
    assert not saved_steps(tmp_path / "b")
    branch = ["--resume", first / "mirror", "--mirror", tmp_path / "mirror"]
    assert "resuming at step 8" in train(tmp_path / "b", *words, "--optim.lr", 0.5, *branch)
    assert files_of(first / "mirror") == before


@pytest.mark.parametrize("words", [["--job.lr", 0.5, "--steps", 12], ["--steps", 6]])
def test_a_jobs_own_option_and_an_earlier_end_also_make_another_experiment(mirror, tmp_path, words):
    assert f"with other options: {words[0]} is" in refusal(tmp_path / "b", "--mirror", mirror, *words)


@pytest.mark.parametrize("form", ["{}", "file://{}"])
def test_resume_with_the_same_mirror_goes_on_with_other_options_in_another_folder(mirror, tmp_path, form):
    words = ["--mirror", mirror, "--resume", form.format(mirror), "--optim.lr", 0.5, "--steps", 10]
    assert "resuming at step 8" in train(tmp_path / "b", *words)
    assert saved_steps(mirror)[-1] == 10


def sweep(_):
    def refused(cause, options):
        with pytest.raises(trainer.StokerError, match=cause):
            trainer.fit(JOB, options)

    trainer.fit(JOB, {"steps": 2, "optim.lr": 0.1, "out": "0.1/run"})
    refused("with other options: --optim.lr is 0.1", {"steps": 4, "optim.lr": 0.5, "out": "0.5/run"})
    refused("--optim.lr is left out", {"steps": 2, "out": "baseline"})
    refused("no step left to train.*--optim.lr is 0.1", {"steps": 2, "optim.lr": 0.5, "out": "0.1/run"})
    assert trainer.fit(JOB, {"steps": 2, "out": "0.1/run"}).finished


def test_no_run_of_a_sweep_returns_the_weights_of_another(tmp_path):
    env = {"STOKER_MIRROR": tmp_path / "mirror", "PYTHONPATH": ROOT}
    harness.Started(f"{__name__}:sweep", [], env=env, cwd=tmp_path).finish(check=True)


def test_a_mirrored_run_does_not_go_on_without_its_mirror_unless_it_is_told_to(tmp_path):
    out, mirror = tmp_path / "out", tmp_path / "mirror"
    train(out, "--steps", 2, "--mirror", mirror)
    assert f"give --mirror {mirror} again, or --mirror null" in refusal(out, "--steps", 4)
    train(out, "--steps", 4, "--mirror", "null")
    assert "finished at step 6" in train(out, "--steps", 6) and saved_steps(mirror) == [2]
