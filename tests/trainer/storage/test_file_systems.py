"""A run's folder on a file system that lacks something, as SMB and mounted buckets do."""

import errno
import fcntl
import os

from tests.harness import ROOT, Started, same_weights, stoker, weights
from tests.jobs.editable import JOB, refusal, saved_steps, train
from tests.trainer.storage.test_lineage import best_at_2, exported
from trainer import main
from trainer.storage import catalogue, checkpoint_folder
from trainer.storage.checkpoint_folder import CheckpointFolder
from trainer.storage.checkpoint_writer import CheckpointWriter


def unsupported(*_, **__):
    raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))


def files_only(call):
    return lambda file, *rest: unsupported() if os.path.isdir(file) else call(file, *rest)


def without_locks(call):
    return lambda file, what, *rest: unsupported() if what == fcntl.F_OFD_SETLK else call(file, what, *rest)


def on_a_bucket(words):
    os.chmod = os.symlink = os.link = unsupported
    fcntl.fcntl = without_locks(fcntl.fcntl)
    os.fsync = files_only(os.fsync)
    if "NO_RENAME" in os.environ:
        os.rename = files_only(os.rename)
    return main.main(words)


def train_on_a_bucket(out, *words, **env):
    env["EDIT"] = f"{best_at_2.__module__}:best_at_2"
    return Started(f"{__name__}:on_a_bucket", [JOB, "--out", out, *words], env=env).finish()


def test_a_run_needs_no_chmod_links_locks_or_directory_sync(tmp_path):
    for steps in 5, 12:
        result = train_on_a_bucket(tmp_path / "bucket", "--steps", steps, "--checkpoint.keep", 1)
        assert result.code == 0 and f"finished at step {steps}" in result.output, result.output
    train(best_at_2, tmp_path / "disk", "--steps", 12)
    assert saved_steps(tmp_path / "bucket") == [2, 12]
    assert same_weights(weights(tmp_path / "bucket", "step-00000012"), tmp_path / "disk")
    assert same_weights(exported(tmp_path / "bucket"), weights(tmp_path / "disk", "best"))
    assert "step 2" in stoker("export", tmp_path / "bucket/checkpoints/best").stdout


def test_a_folder_in_which_no_save_could_work_is_refused_at_the_start(tmp_path):
    result = train_on_a_bucket(tmp_path, "--steps", 5, NO_RENAME=1)
    assert result.code == 1 and f"cannot write {tmp_path}/checkpoints" in result.output
    assert not (tmp_path / "metrics.jsonl").exists()


def test_a_url_is_not_taken_for_a_folder(tmp_path):
    how = {"cwd": tmp_path, "env": {"PYTHONPATH": ROOT}}
    assert "memory://bucket/run is a URL" in refusal(None, "memory://bucket/run", **how)
    assert "a memory:// URL" in refusal(None, "run", "--init", "memory://bucket/run", **how)
    assert not list(tmp_path.iterdir())


def test_a_save_reads_no_more_manifests_as_milestones_gather(tmp_path, monkeypatch):
    folder, reads = CheckpointFolder(tmp_path), []
    writer = CheckpointWriter(folder)
    read = catalogue.read_manifest
    for module in catalogue, checkpoint_folder:
        monkeypatch.setattr(module, "read_manifest", lambda path: reads.append(path) or read(path))
    for step in range(30):
        writer.hold({}, {"step": step, "milestone": step % 2 == 0, "best_step": None})
        writer.write_held(2, pinned=[])
    writer.wait()
    assert list(folder.steps()) == [*range(0, 30, 2), 29]
    assert len(reads) == 30 + 14  # once when a checkpoint is added, and once before it is pruned
