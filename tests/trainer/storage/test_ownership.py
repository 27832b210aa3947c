"""Stoker touches only what it wrote, and one run at a time writes to a folder."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from launch.cli import main
from tests.harness import ROOT, same_weights, stoker, wait_until, weights
from tests.jobs.editable import refusal, saved_steps, start, train
from tests.trainer.mirror.runs import files_of
from trainer import Hook, StokerError
from trainer.storage.ownership import Ownership, is_locked


def write(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize(
    "name",
    [
        *["config.yaml", "metrics.jsonl", "losses.jsonl", "status.json", "train.log"],
        *["checkpoints/best/model.pt", "checkpoints/latest", "checkpoints/step-100/model.safetensors"],
        "pictures/sample-00000100.png",
    ],
)
def test_a_folder_with_a_users_file_in_the_way_is_refused_and_unchanged(tmp_path, name):
    write(tmp_path / name)
    with pytest.raises(StokerError, match=f"is not a run's folder.*could overwrite its {name[:16]}"):
        Ownership(tmp_path).lock()
    assert files_of(tmp_path) == {name: b"mine"}


def test_the_working_directory_keeps_the_config_that_was_given(tmp_path):
    write(tmp_path / "config.yaml", "steps: 1  # mine")
    how = {"cwd": tmp_path, "env": {"PYTHONPATH": ROOT}}
    assert "--out is empty" in refusal(None, "", "--config", "config.yaml", **how)
    assert "could overwrite its config.yaml" in refusal(None, ".", "--config", "config.yaml", **how)
    assert files_of(tmp_path) == {"config.yaml": b"steps: 1  # mine"}


def test_a_start_that_was_refused_does_not_make_a_folder_a_runs(tmp_path):
    refusal(None, tmp_path, "--steps", -1)
    write(tmp_path / "config.yaml")
    assert "could overwrite its config.yaml" in refusal(None, tmp_path)


def keeps_its_own(lr):
    def hook(run):
        write(run.out / "checkpoints/best/model.pt")
        if run.step == 6:  # as `save_pretrained` would, just before that step is saved
            write(run.out / "checkpoints/step-00000006/model.safetensors")
        if run.step == 3:
            write(run.out / "checkpoints/latest/samples/a.txt")

    return {"hooks": {"mine": Hook(hook, every=1)}, "defaults": {"checkpoint.every": 2, "checkpoint.keep": 1}}


def test_what_a_user_or_a_job_puts_in_a_runs_folder_outlasts_pruning_and_resuming(tmp_path):
    mine = ["notes.txt", ".config.yaml", "checkpoints/last.pt"]
    for name in mine:
        write(tmp_path / name)
    train(keeps_its_own, tmp_path, "--steps", 4)
    write(tmp_path / "checkpoints/step-5/model.safetensors")
    train(keeps_its_own, tmp_path, "--steps", 8)
    mine += ["checkpoints/best/model.pt", "checkpoints/step-5/model.safetensors"]
    mine += ["checkpoints/kept-from-step-00000002-1/samples/a.txt"]
    mine += ["checkpoints/kept-from-step-00000006-1/model.safetensors"]
    assert {name for name, content in files_of(tmp_path).items() if content == b"mine"} == set(mine)
    assert saved_steps(tmp_path) == [5, 8]

    before = weights(tmp_path)
    result = stoker("export", tmp_path, tmp_path / "checkpoints/latest/model.safetensors", check=False)
    assert "would be a file of the checkpoint" in result.output and same_weights(before, tmp_path)
    assert "not an earlier export" in stoker("export", tmp_path, tmp_path / "notes.txt", check=False).output


def copies_forks_and_waits(lr):
    def hook(run):
        if run.step == 2 and "WAIT_FOR" in os.environ:
            shutil.copytree(run.out, run.out.with_name("copy"))
            if not (child := os.fork()):
                wait_until(Path(os.environ["WAIT_FOR"]).exists)
                os._exit(0)
            run.say(f"forked {child}")
            wait_until(Path(os.environ["WAIT_FOR"]).exists)

    return {"hooks": {"copy": Hook(hook, every=1)}, "defaults": {"checkpoint.every": 4}}


@pytest.fixture
def waiting(tmp_path):
    run = start(copies_forks_and_waits, tmp_path / "out", "--steps", 8, env={"WAIT_FOR": tmp_path / "go"})
    run.wait_for("forked")
    yield run
    (tmp_path / "go").touch()


def test_the_lock_outlasts_a_copy_of_the_folder_and_no_fork_keeps_it(waiting, tmp_path):
    assert "another run is using" in refusal(copies_forks_and_waits, tmp_path / "out")
    waiting.kill(0, signal.SIGKILL)
    wait_until(lambda: not is_locked(tmp_path / "out"))
    assert "finished at step 3" in train(copies_forks_and_waits, tmp_path / "out", "--steps", 3).output


def test_a_run_whose_folder_was_deleted_and_used_again_writes_nothing_more(waiting, tmp_path):
    shutil.rmtree(tmp_path / "out")
    train(None, tmp_path / "out", "--steps", 1, "--seed", 1)
    before = files_of(tmp_path / "out")
    (tmp_path / "go").touch()
    result = waiting.finish()
    assert result.code == 1 and "another run has been started in" in result.output
    assert files_of(tmp_path / "out") == before


@pytest.mark.parametrize(
    "words", [["status", ""], ["keygen", ""], ["export", "a", "--to", ""], ["replay", ""]]
)
def test_no_command_takes_an_empty_path_for_the_working_directory(words, capsys):
    with pytest.raises(SystemExit):
        main(words)
    assert "it is empty" in capsys.readouterr().err
