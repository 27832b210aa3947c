"""The status 0 means that the mirror is complete."""

import signal

import pytest

import trainer
from tests import harness
from tests.jobs.editable import JOB
from tests.trainer.mirror.runs import (
    Gate,
    is_upload,
    refusal,
    start,
    status_of,
    steps_in,
    train,
    unmirrored,
)
from tests.trainer.steering import test_time_limit
from trainer.mirror import folder
from trainer.mirror.store_process import StoreProcess
from trainer.mirror.uploader import Uploader


def refuse_uploads(store):
    store.rule = lambda request: 403 if is_upload(request) else None


def test_credentials_that_only_read_are_refused_before_the_first_step(store, url, tmp_path):
    store.rule = lambda request: 403 if request.method == "PUT" else None
    assert f"cannot write to the mirror {url}: access was refused" in refusal(
        tmp_path / "out", "--mirror", url
    )
    assert not (tmp_path / "out").exists()


def test_a_hung_store_fails_every_rank_and_the_same_command_completes_the_mirror(store, url, tmp_path):
    Gate(store, "PUT", "step-", drops=True)
    words = ["--steps", 4, "--mirror", url]
    run = start(tmp_path, *words, "--mirror_wait_seconds", 0.2, ranks=2)
    assert "NOT IN THE MIRROR" in unmirrored(run, tmp_path) and run.codes == [1, 1]
    assert "NOT IN THE MIRROR" in (tmp_path / "train.log").read_text()
    store.reset()
    train(tmp_path, *words)
    assert steps_in(store.names(url)) == [2, 4] and status_of(tmp_path)["state"] == "finished"


def test_a_milestone_that_has_not_arrived_fails_the_run_too(store, url, tmp_path):
    train(tmp_path, "--steps", 6, "--checkpoint.milestone", 4)
    gate = Gate(store, "PUT", "step-00000004", drops=True)
    run = start(tmp_path, "--mirror", url)
    gate.wait()
    run.kill(0, signal.SIGINT)
    assert "has step 6, but not all earlier checkpoints" in unmirrored(run, tmp_path, 128 + signal.SIGINT)


def test_sigterm_lets_the_last_checkpoint_arrive(store, url, tmp_path):
    gate = Gate(store, "PUT", "step-00000002/manifest")
    run = start(tmp_path, "--steps", 2, "--mirror", url)
    run.wait_for("best loss")
    run.kill(0, signal.SIGTERM)
    run.wait_for("waiting up to 600 s")
    gate.open()
    assert "step 2 is in the mirror" in run.finish(check=True).output


def test_ctrl_c_in_training_leaves_a_dead_store_one_try(store, url, tmp_path):
    refuse_uploads(store)
    run = start(tmp_path, "--steps", 10**6, "--mirror", url)
    run.wait_for("step 2/")
    run.kill(0, signal.SIGINT)
    assert "access was refused" in unmirrored(run, tmp_path, 128 + signal.SIGINT)
    assert status_of(tmp_path)["stopped_by"] == "SIGINT"


def fits(words):
    with pytest.raises(trainer.StokerError, match="THE LAST CHECKPOINT IS NOT IN THE MIRROR"):
        trainer.fit(JOB, {"steps": 1, "out": words[0], "mirror": words[1], "mirror_wait_seconds": 0})


def test_fit_raises(store, url, tmp_path):
    refuse_uploads(store)
    harness.Started(f"{__name__}:fits", [tmp_path, url]).finish(check=True)
    assert status_of(tmp_path)["state"] == "unmirrored"


def test_torchrun_does_not_wait_again_for_a_dead_mirror_when_it_restarts_the_ranks(store, url, tmp_path):
    refuse_uploads(store)
    words = [JOB, "--out", tmp_path, "--steps", 1, "--mirror", url, "--mirror_wait_seconds", 0.1]
    result = harness.torchrun(*words, ranks=1, launcher=["--standalone", "--max-restarts=1"]).finish()
    assert result.code == 1 and result.output.count("NOT IN THE MIRROR") == 1, result.output
    assert "is not restarted" in result.output and status_of(tmp_path)["state"] == "unmirrored"


def test_a_time_limit_allows_for_a_slow_store_before_any_upload_has_been_timed(tmp_path, monkeypatch):
    now, mirror = [0.0], folder.MirrorFolder(str(tmp_path), lambda: None)

    def write(path, content, write=mirror.store.write):
        now[0] += 0.5 + len(content) / 1e6
        write(path, content)

    mirror.store.write = write
    monkeypatch.setattr(folder, "monotonic", lambda: now[0])
    uploader = Uploader(StoreProcess(str(tmp_path)), tmp_path)
    uploader.speed = mirror.try_writing(with_bytes=True)
    assert uploader.speed == pytest.approx((0.5, 1e-6), rel=0.01) and now[0] < 2
    assert 3000 < uploader.seconds_to_upload(10**9, 2 * 10**9, seconds_to_write=0) < 3030
    assert not list(tmp_path.glob("checkpoints/*"))


def test_a_run_that_the_time_limit_stops_says_so_beside_its_incomplete_mirror(store, url, tmp_path):
    refuse_uploads(store)
    words = [test_time_limit.JOB, "--out", tmp_path, "--mirror", url, "--mirror_wait_seconds", 0.1]
    run = harness.Started(f"{test_time_limit.__name__}:on_the_jobs_clock", [*words, "--time_limit", "15m"])
    unmirrored(run, tmp_path)
    assert status_of(tmp_path)["stopped_by"] == "--time_limit"
