"""`--checkpoint.frozen_once`: a run stores its frozen weights once."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from tests.harness import same_weights, stoker, weights
from tests.jobs import editable
from tests.trainer.storage.test_sharded import FSDP, SHARDED, assembled, train
from trainer.storage.checkpoint import Checkpoint

ONCE = ["--checkpoint.frozen_once", "true"]


def stored(out, which="latest"):
    return Checkpoint.open(out / "checkpoints" / which).weights()


def frozen_files(out):
    return sorted(path.name for path in out.glob("checkpoints/frozen/*"))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    words = ["--average.decay", 0.5, "--valid.every", 0]
    train(folder / "plain", *words, "--steps", 12)
    train(folder / "once", *words, *ONCE, "--steps", 4)
    return folder


@pytest.fixture
def once(runs, tmp_path):
    """Copied with the links followed, as many tools do."""
    return shutil.copytree(runs / "once", tmp_path / "once")


def test_checkpoints_hold_what_trains_and_pruning_spares_the_rest(runs, once):
    (name,) = frozen_files(once)
    written = (once / "checkpoints/frozen" / name).stat().st_mtime_ns
    train(once, "--steps", 12, "--checkpoint.keep", 1)
    assert same_weights(stored(once), weights(runs / "plain"))
    assert frozen_files(once) == [name] and (once / "checkpoints/frozen" / name).stat().st_mtime_ns == written
    frozen = {"table.weight", "blocks.0.0.weight", "blocks.0.0.bias"}
    assert load_file(once / "checkpoints/frozen" / name).keys() == frozen
    for part in "model", "average":
        assert not load_file(once / f"checkpoints/latest/{part}.safetensors").keys() & frozen
    for run in once, runs / "plain":
        stoker("export", run / "checkpoints/latest")
    assert (once / "export.safetensors").read_bytes() == (runs / "plain/export.safetensors").read_bytes()


def test_a_run_resumed_in_another_folder_does_not_need_the_first(runs, once, tmp_path):
    train(tmp_path / "other", "--resume", once, "--steps", 8)
    shutil.rmtree(once)
    train(tmp_path / "other", "--steps", 12)
    assert same_weights(stored(tmp_path / "other"), weights(runs / "plain"))


def test_going_back_keeps_the_checkpoints_that_are_set_aside_whole(runs, once):
    train(once, "--resume", once / "checkpoints/step-00000002", "--steps", 3)
    assert same_weights(stored(once, "set-aside-1/step-00000004"), stored(runs / "once"))


def test_the_option_can_be_turned_off_and_the_file_goes_with_its_last_checkpoint(runs, once):
    train(once, "--steps", 12, "--checkpoint.keep", 1, "--checkpoint.frozen_once", "false")
    assert same_weights(once, runs / "plain")
    assert len(frozen_files(once)) == any(step <= 4 for step in editable.saved_steps(once))


def test_a_checkpoint_copied_alone_says_what_it_needs(runs, tmp_path):
    alone = shutil.copytree(runs / "once/checkpoints/step-00000004", tmp_path / "alone")
    assert "needs its run's folder checkpoints/frozen" in stoker("export", alone, check=False).output
    shutil.copytree(runs / "once/checkpoints/frozen", alone / "frozen")
    stoker("export", alone, tmp_path / "file", "--raw")
    assert same_weights(load_file(tmp_path / "file"), stored(runs / "once"))


def test_a_changed_file_is_refused(once):
    (file,) = once.glob("checkpoints/frozen/*")
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    assert f"frozen/{file.name} does not match" in train(once, "--steps", 8, check=False).output


def test_shards_are_frozen_once_too(runs, tmp_path):
    train(tmp_path / "a", *FSDP, *ONCE, "--steps", 2, ranks=2)
    train(tmp_path / "b", *FSDP, *ONCE, *SHARDED, "--steps", 1, ranks=2)
    train(tmp_path / "b", "--steps", 2, ranks=2)
    assert [len(frozen_files(tmp_path / run)) for run in "ab"] == [1, 2]
    assert same_weights(assembled(tmp_path / "b"), stored(tmp_path / "a"))


def thawing(lr):
    """The first layer is written through `.data` from step 3 on, and the second trains from step 5 on."""

    def model():
        layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
        layers[:3].requires_grad_(False)
        return layers

    def step(run):
        if run.step >= 3:
            run.model[0].weight.data.lerp_(run.model[3].weight.data, 0.1)
        run.model[1].requires_grad_(run.step >= 5)
        run.update(run.optimizer, editable.squares, run.batches())

    return {"model": model, "step": step, "optimizer": lambda model: torch.optim.Adam(model.parameters(), lr)}


def test_frozen_weights_that_change_after_all_are_saved(tmp_path):
    editable.train(thawing, tmp_path / "plain", "--steps", 8)
    for steps in 2, 4, 6, 8:
        editable.train(thawing, tmp_path / "once", *ONCE, "--steps", steps, "--checkpoint.every", 1)
    assert same_weights(stored(tmp_path / "once"), weights(tmp_path / "plain"))
    assert sorted(weights(tmp_path / "once")) == ["0.weight", "1.bias", "1.weight", "3.bias", "3.weight"]
