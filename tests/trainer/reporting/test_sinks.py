import json
import shutil
import struct
import sys

import numpy as np
import pytest

from trainer import StokerError
from trainer.reporting.sinks import Sinks

GREY = np.arange(24, dtype=np.uint8).reshape(4, 6)
COLOUR = np.stack([GREY] * 3, axis=-1)


@pytest.fixture(autouse=True)
def offline_wandb(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    yield
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()


def open_sinks(folder, step=None, *, branch="", tensorboard=False, wandb=None, warn=pytest.fail):
    return Sinks(
        folder, step, branch=branch, tensorboard=tensorboard, wandb=wandb, config={"seed": 3}, warn=warn
    )


def attempt(folder, resumed, steps, **which):
    sinks = open_sinks(folder, resumed or None, **which)
    if not resumed:
        sinks.write(0, {"valid/loss": 0})
    for step in steps:
        sinks.write(step, {"train/loss": step})
        sinks.write(step, {"valid/loss": step})
        sinks.write(step, {"valid/loss": step})
    sinks.write(steps[-1], {"grey": GREY})
    sinks.write(steps[-1], {"colour": COLOUR})
    sinks.close()


def board(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(folder / "tensorboard")).Reload()


def wandb_records(folder):
    """What `wandb sync` would upload. Its files are LevelDB logs, and these fit in one block."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in folder.glob("wandb/offline-run-*/*.wandb"):
        log, at = path.read_bytes(), 7
        while at < len(log):
            _, size, _ = struct.unpack_from("<IHB", log, at)
            yield Record.FromString(log[at + 7 : at + 7 + size])
            at += 7 + size


def wandb_rows(folder):
    histories = [record.history for record in wandb_records(folder) if record.HasField("history")]
    return [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in history.item}
        for history in sorted(histories, key=lambda history: history.step.num)
    ]


def test_tensorboard_curves_continue_without_doubled_steps(tmp_path):
    attempt(tmp_path, 0, [1, 2, 3, 4], tensorboard=True)
    attempt(tmp_path, 2, [3, 4, 5], tensorboard=True)
    events = board(tmp_path)
    assert [(point.step, point.value) for point in events.Scalars("train/loss")] == [
        (step, step) for step in range(1, 6)
    ]
    assert [point.step for point in events.Scalars("valid/loss")] == list(range(6))
    for name in ("grey", "colour"):
        assert [(image.step, image.height, image.width) for image in events.Images(name)] == [(5, 4, 6)]


def test_tensorboard_has_every_point_before_the_sink_is_closed(tmp_path):
    sinks = open_sinks(tmp_path, tensorboard=True)
    sinks.write(1, {"train/loss": 0.5})
    assert [point.value for point in board(tmp_path).Scalars("train/loss")] == [0.5]
    sinks.close()


def test_wandb_curves_continue_without_doubled_steps_and_going_back_begins_another_run(tmp_path):
    attempt(tmp_path, 0, [1, 2, 3, 4], wandb="tests")
    attempt(tmp_path, 2, [3, 4, 5], wandb="tests")
    rows = wandb_rows(tmp_path)
    assert [(row["step"], row["train/loss"]) for row in rows if "train/loss" in row] == [
        (step, step) for step in range(1, 6)
    ]
    assert [row["step"] for row in rows if "valid/loss" in row] == list(range(6))
    assert [row["_step"] for row in rows] == list(range(len(rows)))
    assert [row["step"] for row in rows if row.get("colour.width") == 6] == [4, 5]
    runs = [record.run for record in wandb_records(tmp_path) if record.HasField("run")]
    assert len({(run.project, run.run_id) for run in runs}) == 1

    attempt(tmp_path, 2, [3], wandb="tests", branch="back")
    assert [row["step"] for row in wandb_rows(tmp_path) if "train/loss" in row].count(3) == 2
    assert len({record.run.run_id for record in wandb_records(tmp_path) if record.HasField("run")}) == 2


def test_a_sink_that_cannot_start_is_reported_and_the_other_goes_on(tmp_path):
    warnings = []
    (tmp_path / "wandb").write_text("in the way")
    attempt(tmp_path, 0, [1, 2], tensorboard=True, wandb="tests", warn=warnings.append)
    assert len(warnings) == 1 and "Weights & Biases failed" in warnings[0]
    assert len(board(tmp_path).Scalars("train/loss")) == 2


def test_a_sink_that_fails_mid_run_is_reported_once(tmp_path):
    warnings = []
    sinks = open_sinks(tmp_path, tensorboard=True, wandb="tests", warn=warnings.append)
    sinks.write(1, {"train/loss": 1})
    shutil.rmtree(tmp_path / "wandb")
    for step in (2, 3):
        sinks.write(step, {"train/loss": step})
    sinks.close()
    assert len(warnings) == 1 and "Weights & Biases failed" in warnings[0]
    assert len(board(tmp_path).Scalars("train/loss")) == 3


@pytest.mark.parametrize(("extra", "value"), [("tensorboard", True), ("wandb", "tests")])
def test_a_missing_extra_is_an_error_at_the_start(tmp_path, monkeypatch, extra, value):
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(StokerError, match=rf"pip install '\.\[{extra}\]'"):
        open_sinks(tmp_path, **{extra: value})
