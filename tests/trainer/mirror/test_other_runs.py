"""One experiment is never taken for another."""

import shutil
from dataclasses import replace

import pytest
import torch

import trainer
from tests import harness
from tests.harness import ROOT
from tests.jobs import editable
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
    namesake = tmp_path / "out"
    assert f"this is another: {words[0]}" in refusal(namesake, "--mirror", mirror, *words)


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
    refused("this is another: --optim.lr is 0.1", {"steps": 4, "optim.lr": 0.5, "out": "0.5/run"})
    refused("--optim.lr is left out", {"steps": 2, "out": "baseline"})
    refused("no step left to train.*--optim.lr is 0.1", {"steps": 2, "optim.lr": 0.5, "out": "0.1/run"})
    assert trainer.fit(JOB, {"steps": 2, "out": "0.1/run"}).finished


def test_no_run_of_a_sweep_returns_the_weights_of_another(tmp_path):
    env = {"STOKER_MIRROR": tmp_path / "mirror", "PYTHONPATH": ROOT}
    harness.Started(f"{__name__}:sweep", [], env=env, cwd=tmp_path).finish(check=True)


def stages(_):
    for _ in range(2):
        for steps, rate in (2, 0.1), (4, 0.01), (6, 0.001):
            result = trainer.fit(JOB, {"steps": steps, "optim.lr": rate})
        assert result.step == 6
    for options in {"steps": 2, "optim.lr": 0.5}, {"steps": 3}:
        with pytest.raises(trainer.StokerError, match="this is another"):
            trainer.fit(JOB, options)
    assert trainer.fit(JOB, {"steps": 6, "optim.schedule": "constant"}).finished


def test_a_script_that_trains_in_stages_can_be_run_again(tmp_path):
    harness.Started(f"{__name__}:stages", [], env={"PYTHONPATH": ROOT}, cwd=tmp_path).finish(check=True)


def sweep_of_objects(_):
    def with_rate(rate):
        return replace(editable.job(), optimizer=lambda model: torch.optim.SGD(model.parameters(), rate))

    for options, cause in ({"out": "named"}, "the optimizer has another lr"), ({}, "a Job object"):
        trainer.fit(with_rate(0.1), {"steps": 2, **options})
        with pytest.raises(trainer.StokerError, match=f"no step left to train.*{cause}"):
            trainer.fit(with_rate(0.2), {"steps": 2, **options})
    assert trainer.fit(with_rate(0.1), {"steps": 2, "out": "named"}).step == 2

    first, second = (lambda lr=0.0: editable.job() for _ in range(2))
    assert trainer.fit(first, {"steps": 2}).step == trainer.fit(first, {"steps": 2}).step == 2
    with pytest.raises(trainer.StokerError, match="defined again"):
        trainer.fit(second, {"steps": 2})


def test_nor_does_one_whose_jobs_differ_only_in_their_code(tmp_path):
    harness.Started(f"{__name__}:sweep_of_objects", [], env={"PYTHONPATH": ROOT}, cwd=tmp_path).finish(True)


@pytest.mark.parametrize("option", ["--init", "--resume"])
def test_a_source_that_is_not_there_is_not_taken_for_another_runs_best(first, tmp_path, option):
    train(tmp_path / "b", option, first / "out/checkpoints/best", "--steps", 3)
    assert "other" in refusal(tmp_path / "b", option, first / "other/checkpoints/best", "--steps", 4)


def test_a_run_from_scratch_does_not_take_a_fine_tunings_mirror(first, tmp_path):
    train(tmp_path / "tuned", "--init", first / "out", "--steps", 1, "--mirror", tmp_path / "m")
    assert "--init is left out" in refusal(tmp_path / "scratch", "--steps", 4, "--mirror", tmp_path / "m")


def test_a_mirror_is_not_taken_for_a_runs_own_folder(first):
    before = files_of(first / "mirror")
    assert "is a run's mirror" in refusal(first / "mirror") and files_of(first / "mirror") == before


def test_a_mirror_that_was_given_as_a_relative_path_is_known_from_any_working_directory(tmp_path):
    train("out", "--steps", 1, "--mirror", "mirror", cwd=tmp_path, env={"PYTHONPATH": ROOT})
    assert "is a run's mirror" in refusal(tmp_path / "mirror")


def test_a_mirrored_run_does_not_go_on_without_its_mirror_unless_it_is_told_to(tmp_path):
    out, mirror = tmp_path / "out", tmp_path / "mirror"
    train(out, "--steps", 2, "--mirror", mirror)
    assert f"give --mirror {mirror} again, or --mirror null" in refusal(out, "--steps", 4)
    train(out, "--steps", 4, "--mirror", "null")
    assert "finished at step 6" in train(out, "--steps", 6) and saved_steps(mirror) == [2]
