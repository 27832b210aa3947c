"""The two extensions that docs/internals/contributing.md shows, run as they are printed there."""

import re

import pytest
import torch
import torch.distributed as dist

from loader_workers import StokerError
from tests.harness import ROOT, Started, same_weights, train, weights
from trainer.main import main
from trainer.model.average import WeightAverage
from trainer.model.weights import ModelWeights
from trainer.parallel.modes import MODES
from trainer.ranks.group import Group
from trainer.ranks.rendezvous import RankInfo
from trainer.storage.checkpoint import Checkpoint
from trainer.storage.checkpoint_writer import Snapshot
from trainer.storage.layouts import CheckpointLayout
from trainer.storage.manifest import FORMAT, write_manifest
from trainer.train_state import Purpose, TrainState

ALONE = Group(RankInfo(), dist.HashStore())
JOB = ["tests.jobs.regression:job", "--steps", 4, "--batch.per_step", 2]


def from_the_manual(name):
    page, names = (ROOT / "docs/internals/contributing.md").read_text(), {}
    exec(
        next(code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if f"class {name}" in code),
        names,
    )
    return names[name]


def save(path, **parts):
    state, model = TrainState(ALONE, None, "", None), torch.nn.Linear(1, 1)
    state.add("model", ModelWeights(model, ALONE))
    state.add("average", WeightAverage(model, None, ALONE))
    for name, part in parts.items():
        state.add(name, part)
    snapshot = Snapshot()
    snapshot.take(CheckpointLayout(model, ALONE).files(state.state_dict(), state.large_parts))
    write_manifest(path, {"format": FORMAT, "step": 0, "options": {}, "sha256": snapshot.write(path)})


def opened(path, purpose=Purpose.RESUME):
    return TrainState(ALONE, purpose, str(path), Checkpoint.open(path))


def test_a_new_part_is_saved_checked_and_restored(tmp_path):
    kind, path = from_the_manual("ClassCounts"), tmp_path / "saved"
    part = kind(3)
    part.counts += torch.tensor([5, 0, 2])
    save(path, class_counts=part)

    assert opened(path).add("class_counts", kind(3)).counts.tolist() == [5, 0, 2]
    assert opened(path, Purpose.INIT).add("class_counts", kind(3)).counts.tolist() == [0, 0, 0]
    with pytest.raises(StokerError, match=f"cannot resume from {path}: it counts 3 classes, not 4"):
        opened(path).add("class_counts", kind(4))


def test_a_part_that_an_earlier_release_did_not_save_keeps_its_initial_state(tmp_path):
    save(tmp_path / "saved")
    part = opened(tmp_path / "saved").add("class_counts", from_the_manual("ClassCounts")(2))
    assert part.counts.tolist() == [0, 0]


def main_with_the_new_mode(words):
    MODES["no_overlap"] = from_the_manual("NoOverlap")()
    return main(words)


def test_a_new_parallel_mode_trains_and_resumes(tmp_path):
    train(*JOB, "--out", tmp_path / "ddp")
    for out, steps in ("whole", 4), ("parts", 2), ("parts", 4):
        words = [*JOB, "--out", tmp_path / out, "--steps", steps, "--parallel", "no_overlap"]
        entry = "tests.trainer.test_extending:main_with_the_new_mode"
        assert "(gloo, no_overlap" in Started(entry, words, ranks=2).finish(check=True).output
    assert same_weights(tmp_path / "whole", tmp_path / "parts")
    torch.testing.assert_close(weights(tmp_path / "whole"), weights(tmp_path / "ddp"))
