"""Old checkpoints open in today's form. tests/releases and tests/trainer/storage resume from them."""

from collections import namedtuple

import pytest

from loader_workers.protocol import nest
from tests.harness import ROOT
from trainer.storage.checkpoint import BLOCK, TREE, Checkpoint
from trainer.storage.checkpoint_writer import Snapshot

STORED = ROOT / "tests/releases/stored"
Own = namedtuple("Own", "value")


@pytest.mark.parametrize(("run", "is_first"), [("080d4e2/resumed", True), ("0e2fe13/token", False)])
def test_a_release_opens_in_todays_form_with_flags_for_what_it_did_differently(run, is_first):
    checkpoint = Checkpoint.open(STORED / run / "run/checkpoints/step-00000004")
    state = checkpoint.state()
    schedule = state["updaters"]["main"]["schedule"]
    assert " ".join(sorted(schedule)) == "bad_validations counts_updates drops fall peaks position steps"
    assert state["early_stopping"].keys() == {"goal", "best", "to_beat", "without_improvement"}
    assert schedule["counts_updates"] == is_first and state["frozen_parts"] != is_first
    assert (checkpoint.metadata["given"] is None) == is_first == ("lineage" not in checkpoint.manifest)


def test_the_first_releases_best_step_needs_none_of_the_jobs_classes(tmp_path):
    snapshot = Snapshot()
    snapshot.take({BLOCK: {"judge": {"best": (0.5, 2)}, "job": {"own": Own(1)}}})
    checkpoint = Checkpoint(tmp_path / "saved", {"sha256": snapshot.write(tmp_path / "saved")})
    tree = checkpoint.path / TREE
    tree.write_bytes(tree.read_bytes().replace(b"Own", b"Not"))
    with pytest.raises(nest.Malformed):
        checkpoint.state()
    assert checkpoint.best_step == 2
