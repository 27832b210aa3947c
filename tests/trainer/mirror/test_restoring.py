"""A run whose folder is gone, or out of date, goes on from its mirror."""

import json
import shutil

import pytest

from tests import harness
from tests.harness import reports, same_weights, wait_until
from tests.jobs.editable import saved_steps
from tests.trainer.mirror.runs import (
    Gate,
    command,
    files_of,
    has_ended,
    refusal,
    start,
    steps_in,
    store_process_of,
    stored,
    train,
    unmirrored,
)
from tests.trainer.storage.test_resume import FIXTURE

KEEP = ["--checkpoint.keep", 2, "--checkpoint.milestone", 4]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    train(out := tmp_path_factory.mktemp("unbroken"), "--steps", 14, *KEEP)
    return out


@pytest.fixture
def out(first, tmp_path):
    return shutil.copytree(first / "out", tmp_path / "out", symlinks=True)


@pytest.fixture
def mirror(first, tmp_path):
    return shutil.copytree(first / "mirror", tmp_path / "mirror")


def losses(out):
    return [(line["step"], line.get("train/loss"), line.get("valid/loss")) for line in reports(out)]


def test_kills_in_an_upload_and_a_download_and_a_lost_folder_change_no_bit(store, url, unbroken, tmp_path):
    out, words = tmp_path / "out", ["--steps", 14, *KEEP, "--mirror", url]
    gate = Gate(store, "PUT", "step-00000014/state.bin", drops=True)
    run = start(out, *words, env={"WAIT_AT": 12, "WAIT_FOR": tmp_path / "go"})
    wait_until(lambda: steps_in(store.names(url)) == [2, 4, 8, 10])
    (tmp_path / "go").touch()
    gate.wait()
    wait_until(lambda: "checkpoints/step-00000014/model.safetensors" in store.names(url))
    child = store_process_of(run)
    run.kill()
    run.finish()
    wait_until(lambda: has_ended(child))
    shutil.rmtree(out)
    newest = steps_in(store.names(url))[-1]

    gate = Gate(store, "GET", "step-00000002/state.bin", drops=True)
    run = start(out, *words)
    gate.wait()
    run.kill()
    run.finish()

    store.reset()
    assert newest in (10, 12) and f"resuming at step {newest} from {url}" in train(out, *words)
    assert same_weights(out, unbroken) and same_weights(stored(out, "best"), stored(unbroken, "best"))
    assert losses(out) == losses(unbroken) and "step 2/" in (out / "train.log").read_text()
    assert steps_in(store.names(url)) == saved_steps(unbroken) == [2, 4, 8, 12, 14]
    assert not list(out.glob("checkpoints/.partial-*"))
    by_hand = store.download(url, tmp_path / "by_hand")
    output = train(by_hand, "--steps", 14)
    assert "resuming at step 14" in output and f"this run was mirrored to {url}" in output


def test_sharded_frozen_and_averaged_checkpoints_come_back_on_two_ranks(tmp_path):
    out, mirror = tmp_path / "out", tmp_path / "mirror"
    words = ["--average.decay", 0.5, "--checkpoint.sharded", "true", "--checkpoint.frozen_once", "true"]
    train(tmp_path / "unbroken", *words, "--steps", 8, ranks=2)
    train(out, *words, "--steps", 4, "--mirror", mirror, ranks=2)
    shared = {file: file.stat().st_ino for file in mirror.glob("checkpoints/frozen/*")}
    (unused := mirror / f"checkpoints/frozen/{'0' * 64}.safetensors").touch()
    shutil.rmtree(out)
    assert "resuming at step 4" in train(out, *words, "--steps", 8, "--mirror", mirror, ranks=2)
    assert len(shared) == 2 and shared == {file: file.stat().st_ino for file in unused.parent.iterdir()}
    command("export", f"file://{mirror}/checkpoints/latest", tmp_path / "mirrored")
    command("export", tmp_path / "unbroken/checkpoints/latest", tmp_path / "local")
    assert (tmp_path / "mirrored").read_bytes() == (tmp_path / "local").read_bytes()


def test_a_damaged_copy_is_named_and_the_one_before_is_used(mirror, unbroken, tmp_path):
    (mirror / "checkpoints/step-00000008/state.bin").write_bytes(b"damaged")
    (mirror / "checkpoints/step-00000006/model.safetensors").unlink()
    output = train(tmp_path / "new", "--steps", 14, "--mirror", mirror)
    assert "step-00000008 is damaged: state.bin does not match" in output and "00000006 is damaged" in output
    assert "resuming at step 4" in output and same_weights(tmp_path / "new", unbroken)
    assert same_weights(stored(mirror, "step-00000008"), stored(unbroken, "step-00000008"))


def test_a_mirror_with_only_damaged_checkpoints_does_not_start_over(mirror, tmp_path):
    for file in mirror.glob("checkpoints/*/state.bin"):
        file.write_bytes(b"damaged")
    assert "has no whole checkpoint" in refusal(tmp_path / "new", "--mirror", mirror)


def test_a_damaged_checkpoint_in_the_folder_is_replaced_from_the_mirror(out, mirror):
    (out / "checkpoints/step-00000008/state.bin").write_bytes(b"damaged")
    assert "resuming at step 8" in train(out, "--mirror", mirror)


def test_a_folder_that_is_older_than_its_mirror_takes_the_newer_work(out, mirror, tmp_path):
    elsewhere = tmp_path / "another_machine/out"
    train(elsewhere, "--steps", 8, "--mirror", mirror)
    train(elsewhere, "--steps", 14, "--optim.lr", 0.1, "--mirror", mirror)
    train(out, "--steps", 10)
    assert "resuming at step 14" in train(out, "--steps", 14, "--mirror", mirror)
    assert same_weights(out, elsewhere) and losses(out) == losses(elsewhere)


def test_an_old_folder_that_starts_while_the_store_is_dead_overwrites_nothing(store, out, mirror, tmp_path):
    train(tmp_path / "elsewhere", "--steps", 14, "--mirror", mirror)
    url, store.refusing = store.upload(mirror), True
    run = start(out, "--steps", 10, "--mirror", url)
    run.wait_for("cannot read the mirror")
    store.refusing = False
    assert "has newer work than this folder, at step 14" in unmirrored(run, out)
    assert files_of(store.download(url, tmp_path / "after")) == files_of(mirror)


def test_steps_that_the_run_went_back_from_while_the_store_was_dead_are_not_restored(
    store, out, mirror, tmp_path
):
    url, store.refusing = store.upload(mirror), True
    back = ["--resume", out / "checkpoints/step-00000004", "--optim.lr", 0.1, "--steps", 5, "--mirror", url]
    assert "NOT IN THE MIRROR" in unmirrored(start(out, *back, "--mirror_wait_seconds", 0), out)
    store.reset()
    gate = Gate(store, "DELETE", "step-", drops=True)
    run = start(out, *back)
    gate.wait()
    run.end()
    store.reset()
    assert steps_in(store.names(url)) == [2, 4, 6, 8]
    assert "step 4" in command("export", f"{url}/checkpoints/latest", tmp_path / "weights").stdout
    assert "resuming at step 5" in train(out, *back)
    assert steps_in(store.names(url)) == [2, 4, 5]


def test_a_run_goes_back_to_a_checkpoint_that_only_its_mirror_has(first, mirror, tmp_path):
    back = ["--resume", f"file://{mirror}/checkpoints/step-00000004", "--mirror", mirror]
    assert "resuming at step 4" in train(tmp_path / "new", *back, "--steps", 5)
    assert saved_steps(mirror) == [2, 4, 5]
    (milestone,) = mirror.glob("checkpoints/set-aside-*")
    assert same_weights(stored(mirror, milestone.name), stored(first / "out", "step-00000008"))
    shutil.rmtree(tmp_path / "new")
    assert "resuming at step 5" in train(tmp_path / "new", *back, "--steps", 6)


def test_a_milestone_that_was_gone_back_from_stays_whole_in_the_store(store, url, tmp_path):
    words = ["--mirror", url, "--checkpoint.milestone", 4, "--checkpoint.frozen_once", "true"]
    train(tmp_path / "lost", *words, "--steps", 4)
    train(tmp_path / "new", *words, "--resume", f"{url}/checkpoints/step-00000002", "--steps", 3)
    names = [name.split("/", 2)[2] for name in store.names(url) if "set-aside-step-00000004" in name]
    assert steps_in(store.names(url)) == [2, 3]
    assert sorted(name.split("/")[0] for name in names) == sorted(
        ["frozen", *(path.name for path in (tmp_path / "lost/checkpoints/step-00000004").iterdir())]
    )


def test_a_run_of_release_080d4e2_keeps_its_mirror(tmp_path):
    out, mirror = tmp_path / "out", tmp_path / "mirror"
    shutil.copytree(FIXTURE / "step-00000003", out / "checkpoints/step-00000003")
    words = ["tests.jobs.regression:job", "--mirror", mirror, "--loaders.local", 0]
    harness.train(*words, "--out", out, "--steps", 3)
    assert "resuming at step 3" in harness.train(*words, "--out", tmp_path / "new", "--steps", 8).output
    assert "resuming at step 8" in harness.train(*words, "--out", out, "--steps", 8).output


def test_steps_to_skip_outlive_a_folder_that_is_lost_before_its_next_save(out, mirror, tmp_path):
    words = ["--steps", 12, "--mirror", mirror, "--checkpoint.every", 0]
    run = start(out, *words, "--skip_steps", 9, env={"WAIT_AT": 10, "WAIT_FOR": tmp_path / "never"})
    wait_until(lambda: "skip_steps: '9'" in (mirror / "config.yaml").read_text())
    run.end()
    shutil.rmtree(out)
    assert saved_steps(mirror)[-1] == 8 and "leaving out step 9" in train(out, *words)


@pytest.mark.parametrize("marker_tells", [True, False])
def test_a_mirror_that_has_lost_its_manifests_is_not_taken_for_an_empty_one(
    out, mirror, tmp_path, marker_tells
):
    for manifest in mirror.glob("checkpoints/*/manifest.json"):
        manifest.unlink()
    if not marker_tells:  # as release 0e2fe13 wrote it
        marker = json.loads((mirror / "stoker-mirror.json").read_bytes())
        del marker["has_saved"]
        (mirror / "stoker-mirror.json").write_text(json.dumps(marker))
    before = files_of(mirror)
    assert "their manifests are gone" in refusal(tmp_path / "new", "--mirror", mirror)
    assert files_of(mirror) == before
    train(out, "--mirror", mirror)
    assert steps_in(sorted(files_of(mirror))) == [2, 4, 6, 8]
