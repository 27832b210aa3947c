"""Training goes on whatever the store does, and the mirror is usable after any request."""

import itertools
import os
import re
import shutil
import signal
import threading
import urllib.request
from pathlib import Path
from unittest.mock import Mock

import pytest

from tests import harness
from tests.harness import same_weights, stoker, wait_until
from tests.jobs.editable import JOB, saved_steps
from tests.trainer.mirror.runs import (
    Gate,
    children,
    is_upload,
    start,
    steps_in,
    store_process_of,
    stored,
    train,
)
from trainer.mirror.errors import Refused
from trainer.mirror.folder import MirrorFolder
from trainer.mirror.update import MirrorUpdater, RunStart
from trainer.storage.catalogue import read_catalogue
from trainer.storage.checkpoint import Checkpoint
from trainer.storage.checkpoint_folder import CheckpointFolder
from trainer.storage.files import checksums
from trainer.storage.going_back import History
from trainer.storage.manifest import FORMAT, Damaged, write_manifest


def test_a_dead_store_shows_in_the_metrics_and_the_mirror_catches_up_when_it_is_back(store, url, tmp_path):
    store.rule = lambda request: 403 if is_upload(request) else None
    run = start(tmp_path, "--steps", 8, "--mirror", url, env={"WAIT_AT": 8, "WAIT_FOR": tmp_path / "go"})
    address = run.wait_for(re.compile(r"metrics at (\S+)\n"))[1]

    def metric(name):
        text = urllib.request.urlopen(address).read().decode()
        return (
            float(found[1])
            if (found := re.search(rf'trainer_mirror_{name}{{rank="0"}} (\S+)', text))
            else None
        )

    run.wait_for("step 8/")
    wait_until(lambda: metric("failing"))
    assert metric("lag_seconds") > 0 and metric("step") is None
    assert re.search(r"BEHIND.*\n.*access was refused", stoker("status", address).stdout)
    store.rule = None
    wait_until(lambda: (metric("step"), metric("lag_seconds"), metric("failing")) == (6, 0, 0))
    (tmp_path / "go").touch()
    assert f"step 8 is in the mirror {url}" in run.finish(check=True).output
    assert f"step 8 in {url}\n" in stoker("status", tmp_path).stdout


def test_a_slow_store_finishes_a_pruned_checkpoint_and_goes_for_the_best_and_newest(store, url, tmp_path):
    out, gate = tmp_path / "out", Gate(store, "PUT", "step-00000001/")
    words = ["--checkpoint.every", 1, "--checkpoint.keep", 3, "--steps", 8, "--mirror", url]
    run = start(out, *words, env={"WAIT_AT": 2, "WAIT_FOR": tmp_path / "go"})
    gate.wait()
    (tmp_path / "go").touch()
    run.wait_for("best loss")
    assert saved_steps(out) == [2, 6, 7, 8]
    gate.open()
    run.finish(check=True)
    assert steps_in(one.path for one in store.requests if one.method == "PUT") == [1, 2, 8, 7, 6]
    assert steps_in(store.names(url)) == [2, 6, 7, 8]


def test_the_process_that_copies_has_no_torch_and_is_replaced_if_it_dies(store, url, tmp_path):
    gate = Gate(store, "PUT", "manifest.json", drops=True)
    run = start(tmp_path, "--steps", 2, "--mirror", url, "--loaders.local", 1)
    gate.wait()
    assert "libtorch" not in Path(f"/proc/{store_process_of(run)}/maps").read_text()
    store.rule = None
    os.kill(store_process_of(run), signal.SIGKILL)
    assert "step 2 is in the mirror" in run.finish(check=True).output


def test_the_checkpoint_that_is_written_after_an_error_is_mirrored(tmp_path):
    words = ["--steps", 8, "--checkpoint.every", 100, "--mirror", tmp_path / "mirror"]
    assert "the validation failed" in train(tmp_path / "out", *words, env={"FAIL_AT": 4}, check=False)
    assert same_weights(stored(tmp_path / "mirror", "step-00000004"), tmp_path / "out")


def leftovers(words):
    from trainer.main import main

    assert main(words) == 0
    assert not [one for one in threading.enumerate() if "mirror" in one.name or "fsspec" in one.name]
    assert not children(os.getpid())


def test_a_run_leaves_no_thread_and_no_child_in_its_process(tmp_path):
    words = [JOB, "--steps", 1, "--out", tmp_path / "out", "--mirror", tmp_path / "mirror"]
    harness.Started(f"{__name__}:leftovers", words).finish(check=True)


class Killed(BaseException):
    pass


def save(out, step, content, best_step=None, milestone=False, run="a"):
    (folder := out / f"checkpoints/step-{step:08d}").mkdir(parents=True, exist_ok=True)
    names = ["model.safetensors", "state.bin"]
    for name in names:
        (folder / name).unlink(missing_ok=True)
        (folder / name).write_text(f"{name} {step} {content}")
    metadata = {"step": step, "milestone": milestone, "best_step": best_step, "lineage": {"run": run}}
    sha256 = dict(zip(names, checksums(folder / name for name in names), strict=True))
    write_manifest(
        folder, {"format": FORMAT, **metadata, "options": {"checkpoint.keep": 1}, "sha256": sha256}
    )


def update(out, mirror, changes=None):
    """One start's updates, killed before the first change to the mirror that `changes` does not allow."""
    (store, updater), made = updater_of(out, mirror), itertools.count()

    def counted(method):
        def change(*arguments):
            if changes is not None and next(made) >= changes:
                raise Killed
            return method(*arguments)

        return change

    store.write, store.upload, store.delete = map(counted, (store.write, store.upload, store.delete))
    try:
        while not updater.update(has_claimed=False):
            pass
    except Killed:
        return False
    return True


def restored(mirror, to):
    """The content of the checkpoint that a restore would pick, which is verified."""
    folder = MirrorFolder(str(mirror), lambda: None)
    contents = folder.contents()
    assert not contents.damaged
    for newest in contents.live()[-1:]:
        folder.download(newest, to)
        return (to / f"step-{newest.step:08d}/state.bin").read_text().removeprefix("state.bin ")


def again(out):
    save(out, 4, "new")


def later(out):
    shutil.rmtree(out / "checkpoints/step-00000004")
    save(out, 6, "new")


def back(out):
    History(out / "checkpoints").go_on_from(2)
    shutil.rmtree(out / "checkpoints/step-00000004")
    save(out, 3, "new")


@pytest.mark.parametrize(
    ("change", "seen"),
    [(again, ["4 old", "4 new"]), (later, ["4 old", "6 new"]), (back, ["4 old", None, "3 new"])],
)
def test_a_kill_after_any_request_leaves_a_whole_checkpoint_and_never_a_mix(tmp_path, change, seen):
    picked = []
    for changes in itertools.count():
        out, mirror, copy = (tmp_path / f"{name}-{changes}" for name in ("out", "mirror", "copy"))
        save(out, 4, "old")
        update(out, mirror)
        change(out)
        done = update(out, mirror, changes)
        picked.append(restored(mirror, tmp_path / "restored"))
        by_hand = CheckpointFolder(shutil.copytree(mirror, copy) / "checkpoints")
        by_hand.recover()
        assert by_hand.newest()
        assert update(out, mirror) and restored(mirror, tmp_path / "restored") == seen[-1]
        assert len(list(mirror.glob("checkpoints/*/*"))) == 3
        if done:
            break
    assert [content for content, _ in itertools.groupby(picked)] == seen


def test_a_damaged_checkpoint_does_not_push_a_good_one_out_of_the_mirror(tmp_path):
    out, mirror = tmp_path / "out", tmp_path / "mirror"
    save(out, 4, "old")
    update(out, mirror)
    later(out)
    (out / "checkpoints/step-00000006/state.bin").write_text("damaged")
    with pytest.raises(Damaged):
        update(out, mirror)
    assert Checkpoint.open(mirror / "checkpoints/step-00000004")


def test_the_mirrors_best_stays_until_a_better_one_has_arrived(tmp_path):
    out, mirror = tmp_path / "out", tmp_path / "mirror"
    save(out, 4, "old", best_step=4)
    update(out, mirror)
    shutil.rmtree(out / "checkpoints/step-00000004")
    save(out, 8, "new", best_step=6)
    update(out, mirror)
    assert [one.step for one in read_catalogue(mirror / "checkpoints")] == [4, 8]


def test_a_file_that_was_cut_short_in_the_mirror_is_sent_again(tmp_path):
    save(out := tmp_path / "out", 4, "old")
    update(out, mirror := tmp_path / "mirror")
    (mirror / "checkpoints/step-00000004/state.bin").write_text("state")
    assert update(out, mirror) and restored(mirror, tmp_path / "copy") == "4 old"


def test_any_fsspec_file_system_can_hold_a_mirror(tmp_path):
    out, mirror = tmp_path / "out", f"memory://{tmp_path.name}/a"
    save(out, 4, "old", milestone=True)
    update(out, mirror)
    back(out)
    assert update(out, mirror) and restored(mirror, tmp_path / "copy") == "3 new"
    folder = MirrorFolder(mirror, lambda: None)
    assert [one.step for one in folder.contents().whole] == [3]
    assert sum(path.startswith("set-aside-step-00000004") for path in folder.files) == 3


def updater_of(out, mirror, run="a"):
    folder = MirrorFolder(str(mirror), lambda **_: None)
    return folder.store, MirrorUpdater(folder, RunStart(out, run, os.urandom(4).hex(), in_place=True))


def test_catching_up_takes_as_many_listings_for_sixty_milestones_as_for_six(tmp_path):
    def listings_for(count):
        for step in range(1, count + 1):
            save(tmp_path / f"out-{count}", step, "", milestone=True)
        store, updater = updater_of(tmp_path / f"out-{count}", mirror := tmp_path / f"mirror-{count}")
        store.files_in = Mock(wraps=store.files_in)
        while not updater.update(has_claimed=False):
            pass
        assert len(read_catalogue(mirror / "checkpoints")) == count
        return store.files_in.call_count

    assert listings_for(60) == listings_for(6)


def test_a_new_checkpoint_does_not_wait_for_all_the_old_milestones(tmp_path):
    for step in range(1, 6):
        save(tmp_path / "out", step, "", milestone=True)
    (store, updater), paths = updater_of(tmp_path / "out", tmp_path / "mirror"), []

    def upload(file, path, upload=store.upload):
        paths.append(path)
        if path.endswith("00003/manifest.json"):
            save(tmp_path / "out", 6, "")
        upload(file, path)

    store.upload = upload
    while not updater.update(has_claimed=False):
        pass
    assert steps_in(paths) == [5, 4, 3, 6, 2, 1]


def test_another_try_sends_only_the_files_that_have_not_arrived(tmp_path):
    save(tmp_path / "out", 4, "old")
    (store, updater), names = updater_of(tmp_path / "out", tmp_path / "mirror"), []

    def upload(file, path, upload=store.upload):
        names.append(name := Path(path).name)
        if name == "state.bin" and names.count(name) == 1:
            raise ConnectionError
        upload(file, path)

    store.upload = upload
    with pytest.raises(ConnectionError):
        updater.update(has_claimed=False)
    assert updater.update(has_claimed=True) and restored(tmp_path / "mirror", tmp_path / "copy") == "4 old"
    assert sorted(names) == ["manifest.json", "model.safetensors", "state.bin", "state.bin"]


def test_two_new_runs_that_commit_at_once_leave_no_checkpoint_with_the_files_of_both(tmp_path):
    save(tmp_path / "a", 4, "of a")
    save(tmp_path / "b", 4, "of b", run="b")
    (store, first), (its_store, second) = (updater_of(tmp_path / run, tmp_path / "m", run) for run in "ab")

    def before_the_manifest(store, action):
        def upload(file, path, upload=store.upload):
            if path.endswith("manifest.json"):
                store.upload = upload
                action()
            upload(file, path)

        store.upload = upload

    def second_replaces_the_files():
        with pytest.raises(Killed):
            second.update(has_claimed=False)

    before_the_manifest(store, second_replaces_the_files)
    before_the_manifest(its_store, Mock(side_effect=Killed))
    with pytest.raises(Refused, match="another process has begun to write"):
        first.update(has_claimed=False)
    assert second.update(has_claimed=True) and restored(tmp_path / "m", tmp_path / "copy") == "4 of b"
