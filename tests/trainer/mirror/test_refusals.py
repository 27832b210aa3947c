"""What `--mirror` must not overwrite, and the stores and URLs that it cannot do with."""

import shutil

import pytest

from tests import harness
from tests.harness import same_weights, wait_until
from tests.jobs.editable import JOB, saved_steps
from tests.object_store import KEY, STALL
from tests.trainer.mirror.runs import Gate, files_of, refusal, start, steps_in, stored, train, unmirrored
from trainer.mirror import urls
from trainer.mirror.errors import Refused


def test_another_runs_mirror_is_refused_and_nothing_of_it_is_kept(first, tmp_path):
    mirror, before = first / "mirror", files_of(first / "mirror")
    for words in ["--seed", 1], ["--resume", first / "out"], ["--init", first / "out"]:
        assert str(mirror) in refusal(tmp_path, *words, "--mirror", mirror).splitlines()[0]
        assert files_of(tmp_path).keys() == {".lock", "train.log"}
    train(tmp_path, "--steps", 6)
    assert f"the mirror {mirror} holds another run" in refusal(tmp_path, "--mirror", mirror)
    assert files_of(mirror) == before


def test_a_restore_that_was_killed_before_the_run_was_accepted_is_undone(first, tmp_path):
    shutil.copytree(first / "out/checkpoints", tmp_path / "checkpoints", symlinks=True)
    (tmp_path / "checkpoints/.restoring").touch()
    assert "resuming" not in train(tmp_path, "--seed", 1, "--steps", 1)


def test_of_two_new_runs_only_one_gets_the_mirror_and_half_an_upload_locks_nobody_out(store, url, tmp_path):
    gate = Gate(store, "PUT", "model.safetensors")
    slow = start(tmp_path / "slow", "--steps", 2, "--seed", 1, "--mirror", url)
    gate.wait()
    wait_until(lambda: "checkpoints/step-00000002/state.bin" in store.names(url))
    store.rule = None
    assert "resuming" not in train(tmp_path / "fast", "--steps", 2, "--mirror", url)
    gate.open()
    output = unmirrored(slow, tmp_path / "slow")
    assert "NOT IN THE MIRROR" in output and "holds another run" in output
    assert same_weights(stored(store.download(url, tmp_path / "copy"), "step-00000002"), tmp_path / "fast")


def test_a_run_that_is_started_elsewhere_takes_over_the_mirror(tmp_path):
    words, wait = ["--mirror", tmp_path / "mirror"], {"WAIT_AT": 4, "WAIT_FOR": tmp_path / "go"}
    old = start(tmp_path / "old", *words, "--steps", 8, env=wait)
    wait_until((tmp_path / "mirror/checkpoints/step-00000002/manifest.json").exists)
    train(tmp_path / "new", *words, "--steps", 3)
    (tmp_path / "go").touch()
    assert "another process has begun to write" in unmirrored(old, tmp_path / "old")
    assert saved_steps(tmp_path / "mirror") == [2, 3]


def test_unrelated_files_are_neither_overwritten_nor_pruned(tmp_path):
    out, mirror = tmp_path / "out", tmp_path / "mirror"
    (mirror / "checkpoints").mkdir(parents=True)
    for name in "config.yaml", "notes.txt", "checkpoints/last.pt":
        (mirror / name).write_text("mine")
    assert "could overwrite its config.yaml" in refusal(out, "--mirror", mirror)
    (mirror / "config.yaml").unlink()
    train(out, "--steps", 4, "--mirror", mirror)
    (mirror / "checkpoints/step-00000004/scores.txt").write_text("mine")
    train(out, "--steps", 6, "--checkpoint.keep", 1, "--mirror", mirror)
    assert steps_in(sorted(files := files_of(mirror))) == [2, 6] and list(files.values()).count(b"mine") == 3
    assert "must lie apart from the run's own folder" in refusal(out, "--mirror", out)


def test_a_run_with_no_checkpoint_does_not_start_without_reading_its_mirror(store, url, tmp_path):
    assert "NoSuchBucket" in refusal(tmp_path / "out", "--mirror", "s3://no-bucket/a")
    store.refusing = True
    error = refusal(tmp_path / "out", "--mirror", url)
    assert f"cannot read the mirror {url}: access was refused" in error and KEY not in error
    store.rule = lambda request: STALL
    words = [JOB, "--out", tmp_path / "out", "--mirror", url]
    result = harness.Started("tests.trainer.mirror.runs:impatient", words).finish()
    assert result.code == 1 and "no answer for 0.5 s" in result.output
    assert not (tmp_path / "out").exists()


def test_a_missing_library_is_named_with_its_extra(store, url, tmp_path):
    (tmp_path / "s3fs.py").write_text("raise ModuleNotFoundError(name='s3fs')")
    assert "pip install '.[s3]'" in refusal(tmp_path / "out", "--mirror", url, env={"PYTHONPATH": tmp_path})


@pytest.mark.parametrize(
    "url",
    [
        "s3://key:hush@b/a",
        "s3://key:hu/sh@b/a",
        "https://hush@127.0.0.1/a",
        "az://c/a?sig=hush",
        "zip::s3://b/hush",
    ],
)
def test_a_url_that_may_hold_a_secret_is_refused_without_being_quoted(url):
    with pytest.raises(Refused) as refused:
        urls.checked(url)
    assert "hu" not in str(refused.value)


def test_a_url_whose_bucket_was_a_variable_that_is_not_set_names_no_other_bucket():
    with pytest.raises(Refused, match="names no bucket"):
        urls.checked("s3:///runs/a")


def test_a_name_before_the_host_is_no_secret():
    for url in "abfs://container@account/a", "sftp://me@127.0.0.1:22/a", "s3://b/lr@0.1", "oci://b@space/a":
        assert urls.checked(f"{url}/") == url
