import json
import os
import re
import signal

import pytest

from launch.cli import main
from tests.harness import start, train

JOB = "tests.cluster.bottleneck_job:job"


@pytest.fixture
def status(capsys):
    def run(*target, code=0):
        assert main(["status", *map(str, target)]) == code
        return capsys.readouterr()[code == 1]

    return run


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("status") / "runs/done"
    said = train(JOB, "--steps", 4, "--out", out, "--loaders.local", 0, ranks=2).output
    return out, said


def test_a_finished_run_gets_the_diagnosis_that_it_ended_with(finished, status):
    out, said = finished
    lines = status(out).splitlines()
    assert lines[0].startswith(f"{out}: finished at step 4 of 4, epoch 0")
    assert "  checkpoint                      step 4" in lines
    assert [line.split()[0] for line in lines[-4:-2]] == ["0", "1"]
    assert lines[-1] in said.splitlines()


def test_the_default_is_the_run_that_reported_last(finished, status, monkeypatch):
    out, _ = finished
    older = out.with_name("older")
    older.mkdir()
    (older / "status.json").write_text("{}")
    os.utime(older / "status.json", (0, 0))
    monkeypatch.chdir(out.parent.parent)
    assert status().startswith("runs/done: finished")


def test_a_live_run_answers_by_folder_and_by_url_and_a_killed_one_is_not_called_running(tmp_path, status):
    options = ["--steps", 10**6, "--report.every", 2, "--job.step_seconds", 0.05, "--metrics.port", 0]
    run = start(JOB, *options, "--out", tmp_path)
    url = run.wait_for(re.compile(r"metrics at (\S+)\n"))[1]
    run.wait_for("step 4/")
    for target in (tmp_path, url, url.removesuffix("/metrics")):
        assert re.match(r"\S+ running at step \d+ of 1,000,000, epoch 0, about .* left", status(target))
    run.kill(0, signal.SIGKILL)
    run.finish()
    assert "killed at step" in status(tmp_path, code=3)


def test_a_frozen_rank_takes_the_place_of_the_diagnosis(finished, status, tmp_path, monkeypatch):
    data = json.loads((finished[0] / "status.json").read_text())
    data |= {"state": "running", "frozen": [{"rank": 2, "host": "gpu-7"}]}
    (tmp_path / "status.json").write_text(json.dumps(data))
    monkeypatch.setattr("launch.status.is_locked", lambda _: True)
    first, *_, last = status(tmp_path).splitlines()
    assert ": held up at step 4" in first and last == "rank 2 on gpu-7 is frozen or cut off"


def test_values_that_are_not_finite_and_many_ranks_are_shown_briefly(finished, status, tmp_path):
    data = json.loads((finished[0] / "status.json").read_text())
    data["reported"]["train/loss"] = data["best"]["score"] = None
    data["usage"] = [
        data["usage"][0] | {"rank": rank, "peer_seconds": float(rank != 63)} for rank in range(64)
    ]
    (tmp_path / "status.json").write_text(json.dumps(data))
    shown = status(tmp_path)
    assert re.search(r"train/loss +not finite", shown)
    assert re.search(r"\n +63 .*\n  and 48 more", shown)


@pytest.mark.parametrize("content", ["", "[]", "{}", '{"state": "finished"}'])
def test_a_damaged_status_is_named(tmp_path, status, content):
    (tmp_path / "status.json").write_text(content)
    assert f"error: {tmp_path} gives no status" in status(tmp_path, code=1)


def test_no_run_is_one_clear_message(tmp_path, status, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert f"there is no run in {tmp_path}/runs" in status(code=1)
    assert "missing has no status.json" in status("missing", code=1)
