"""`stoker export --to`, with and without a job's own `export`."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from loader_workers import StokerError
from tests.harness import same_weights, stoker, weights
from tests.jobs import editable
from trainer.storage.checkpoint import Checkpoint
from trainer.storage.manifest import FORMAT, write_manifest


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


def test_what_a_killed_export_left_is_cleared_and_a_useless_option_is_refused(run, tmp_path):
    (tmp_path / ".partial-export-left").mkdir()
    assert "--optim.lr would have no effect" in export(run, tmp_path, "--optim.lr", 5, check=False).output
    export(run, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["notes", "own.safetensors"]


def projected(lr):
    def model():
        net = nn.Linear(4, 4)
        net.register_buffer("projection", torch.randn(4), persistent=False)
        print(f"drew {net.projection.tolist()}")
        return net

    return {"model": model, "export": lambda *_: None}


def test_a_random_buffer_that_is_not_saved_is_drawn_as_in_training(tmp_path):
    (drawn,) = re.findall("drew .*", editable.train(projected, tmp_path, "--steps", 1).output)
    assert drawn in export(tmp_path, tmp_path / "export", edit=projected).output


def wrapped(lr):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    layers = lambda: [nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4)]  # noqa: E731
    return {"model": lambda: nn.Sequential(*map(checkpoint_wrapper if lr > 0.1 else lambda x: x, layers()))}


def test_a_wrapper_that_renames_parameters_changes_nothing_that_is_stored(tmp_path):
    words = ["--average.decay", 0.9, "--checkpoint.frozen_once", True]
    for name, lr, starts in ("plain", 0, [4]), ("wrapped", 1, [2, 4]):
        for steps in starts:
            editable.train(wrapped, tmp_path / name, *words, "--job.lr", lr, "--steps", steps)
        stoker("export", tmp_path / name)
    for pattern in "export.safetensors", "checkpoints/frozen/*":
        plain, other = (next((tmp_path / name).glob(pattern)) for name in ("plain", "wrapped"))
        assert plain.read_bytes() == other.read_bytes()


@pytest.mark.parametrize("replaced", [False, True])
def test_a_checkpoint_that_goes_while_it_is_read_is_an_error(run, tmp_path, replaced):
    checkpoint = Checkpoint.open(shutil.copytree(run / "checkpoints/latest", tmp_path / "copy"))
    with pytest.raises(StokerError, match="deleted or replaced while it was read"), checkpoint.reading():
        bias = checkpoint.stored_weights()["bias"]
        if replaced:
            write_manifest(
                checkpoint.path, {"format": FORMAT, "step": 3, "sha256": checkpoint.manifest["sha256"]}
            )
        else:
            shutil.rmtree(checkpoint.path)
        bias[...]
