"""The records hold each step once, however the run was interrupted."""

import os
import signal
from dataclasses import replace

import torch

from tests.harness import reports, train
from tests.jobs import regression
from tests.trainer.reporting.test_sinks import board
from trainer import Hook
from trainer.reporting.records import read_losses

JOB = f"{__name__}:job"


def job():
    fault = os.environ.get("FAULT")

    def validate(run):
        if fault == f"stop at {run.step}":
            signal.raise_signal(signal.SIGTERM)
        results = run.evaluate("valid")
        run.picture("grey", torch.zeros(2, 2, dtype=torch.uint8))
        return results

    def hook(run):
        if fault == f"kill at {run.step}":
            os.kill(os.getpid(), signal.SIGKILL)
        assert fault != f"fail at {run.step}"

    defaults = {"steps": 8, "report.every": 1, "valid.every": 2, "loaders.local": 0, "batch.size": 4}
    hooks = {"fault": Hook(hook, every=2)}
    return replace(regression.job(), validate=validate, hooks=hooks, defaults=defaults, data_options=None)


def test_each_step_is_recorded_once_after_stops_kills_failures_and_going_back(tmp_path):
    words = [JOB, "--out", tmp_path / "run", "--report.tensorboard"]
    # The stop cuts a validation short, which then runs twice. The failure saves the state from before one.
    for fault in "stop at 2", "kill at 2", "fail at 4":
        assert train(*words, env={"FAULT": fault}, check=False).code
    train(*words)
    train(*words, "--resume", tmp_path / "run/checkpoints/step-00000006")
    train(JOB, "--out", tmp_path / "unbroken")

    losses = list(read_losses(tmp_path / "run"))
    assert losses == list(read_losses(tmp_path / "unbroken")) and len(losses) == 8
    events = board(tmp_path / "run")
    for key, steps in ("train/loss", [*range(1, 9)]), ("valid/loss", [2, 4, 6, 8]):
        assert [line["step"] for line in reports(tmp_path / "run") if key in line] == steps
        assert [point.step for point in events.Scalars(key)] == steps
    assert [image.step for image in events.Images("grey")] == [2, 4, 6, 8]
