"""`stoker export --to`, with and without a job's own `export`."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.harness import same_weights, stoker, weights
from tests.jobs import editable


def exporting(lr):
    def export(model, data, folder):
        save_file(model.state_dict(), folder / "own.safetensors")
        (folder / "notes").mkdir()
        (folder / "notes/data.txt").write_text(f"{data.learned} {model.training} {lr}")
        assert lr, "no rate"

    return {"export": export, "learn": len}


def export(run, to, *words, edit=exporting, **how):
    env = {"EDIT": f"{__name__}:{edit.__name__}"} if edit else {}
    return stoker("export", run, "--to", to, "--job", editable.JOB, *words, env=env, **how)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    editable.train(exporting, out := tmp_path_factory.mktemp("run"), "--steps", 3, "--average.decay", 0.5)
    return out


def test_the_job_is_given_the_averaged_model_its_data_and_its_options(run, tmp_path):
    assert "the averaged weights of step 3" in export(run, tmp_path, "--job.lr", 2).stdout
    average = load_file(run / "checkpoints/latest/average.safetensors")
    assert same_weights(load_file(tmp_path / "own.safetensors"), average)
    assert (tmp_path / "notes/data.txt").read_text() == "96 False 2.0"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["notes", "own.safetensors"]
    export(run, tmp_path / "raw", "--raw")
    assert same_weights(load_file(tmp_path / "raw/own.safetensors"), weights(run))
    assert not torch.equal(average["weight"], weights(run)["weight"])


def test_without_a_hook_the_folder_gets_the_weights(run, tmp_path):
    export(run, tmp_path / "new/folder", "--raw", edit=None)
    written, saved = tmp_path / "new/folder/model.safetensors", run / "checkpoints/latest/model.safetensors"
    assert written.read_bytes() == saved.read_bytes()


def test_a_failed_export_leaves_nothing_and_no_file_is_overwritten(run, tmp_path):
    assert "no rate" in export(run, tmp_path, "--job.lr", 0, check=False).output
    assert not [*tmp_path.iterdir()]
    (tmp_path / "own.safetensors").write_text("mine")
    assert "is not an empty folder" in export(run, tmp_path, check=False).output
    assert (tmp_path / "own.safetensors").read_text() == "mine"
