"""`predict`, `evaluate`, `export`, `--init` and `--resume` take a mirror's URL."""

import json

from safetensors.torch import load_file

from tests.harness import ROOT, same_weights
from tests.jobs.editable import JOB, saved_steps
from tests.trainer.mirror.runs import command, stored, train


def test_the_commands_take_a_mirrors_best_checkpoint_or_the_one_named(store, first, tmp_path):
    url = store.upload(first / "mirror")
    (temporary := tmp_path / "temporary").mkdir()
    how = {"cwd": tmp_path, "env": {"TMPDIR": temporary, "PYTHONPATH": ROOT}, "stdin": "a\n"}
    assert "weights of step 2 to export.safetensors" in command("export", url, **how).stdout
    assert same_weights(load_file(tmp_path / "export.safetensors"), stored(first / "out", "best"))
    url = f"file://{first}/mirror"
    there, here = (command("predict", run, "--job", JOB, **how).stdout for run in (url, first / "out"))
    assert there == here
    result = command("evaluate", f"{url}/checkpoints/step-00000004/", "--job", JOB, **how)
    assert json.loads(result.stdout) == {"step": 4, "valid/loss": 2}
    result = command("export", f"{url}/checkpoints/step-00000005", check=False, **how)
    assert result.code == 1 and "step-00000005 holds no whole checkpoint" in result.output
    assert not list(temporary.glob("stoker-*"))


def test_the_same_init_command_goes_on_without_its_download_and_without_its_store(store, first, tmp_path):
    url = store.upload(first / "mirror")
    assert f"starting from {url}/checkpoints/step-00000002" in train(
        tmp_path / "b", "--init", url, "--steps", 1
    )
    assert not list(tmp_path.glob("b/checkpoints/.partial-*"))
    store.reset()
    assert "resuming at step 1" in train(tmp_path / "b", "--init", url, "--steps", 2)
    assert not [request for request in store.requests if "safetensors" in request.path]
    store.refusing = True
    assert "resuming at step 2" in train(tmp_path / "b", "--init", url, "--steps", 3)
    train(tmp_path / "local", "--init", first / "out", "--steps", 3)
    assert same_weights(tmp_path / "b", tmp_path / "local")


def test_resuming_from_a_url_begins_a_new_run_with_the_best_checkpoint(first, tmp_path):
    out, words = tmp_path / "out", ["--resume", f"file://{first}/mirror", "--mirror", tmp_path / "mirror"]
    assert "resuming at step 8" in train(out, *words, "--steps", 9)
    assert "resuming at step 9" in train(out, *words, "--steps", 10)
    assert saved_steps(out) == saved_steps(tmp_path / "mirror") == [2, 8, 9, 10]
