"""`stoker save`, `stoker stop`, SIGUSR1, saving by time, and what a run tells of itself."""

import json
import re
import signal
import time
import tomllib
from datetime import datetime

import pytest
import torch

from loader_workers import StokerError
from tests.faults.injector import saved_step, status_of
from tests.harness import ROOT, reports, same_weights, stoker, wait_until
from trainer.cadence import Cadence, SaveInterval
from trainer.reporting.records import read_losses
from trainer.storage.checkpoint_folder import find_checkpoint

ENDLESS = "--steps", 10**6, "--valid.every", 0, "--checkpoint.keep", 99


def checkpoints(injector):
    return list(injector.out.glob("checkpoints/step-*"))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_live_run_saves_and_stops_on_request_and_changes_no_bit(injector, ranks):
    words = *ENDLESS, "--checkpoint.every", 0, "--optim.schedule", "constant"
    run = injector.start(*words, ranks=ranks, parents=True)
    run.wait_for("step 5/")
    assert (
        stoker("save", injector.out).stdout == f"step {saved_step(injector.out)} is saved in {injector.out}\n"
    )
    run.kill(ranks - 1, signal.SIGUSR1)
    wait_until(lambda: len(checkpoints(injector)) == 2)
    said, step = stoker("stop", injector.out).stdout, saved_step(injector.out)
    assert said.startswith(f"stopped at step {step};")
    assert f"stopped by stoker stop at step {step}" in run.finish(check=True).output
    assert not list(injector.out.glob(".*-requested"))
    for command in "save", "stop":
        assert "nothing is training in" in stoker(command, injector.out, check=False).output
    injector.train(*words, "--steps", step, "--out", injector.folder / "calm", ranks=ranks)
    assert same_weights(injector.out, injector.folder / "calm")


def test_a_request_from_before_the_command_is_dropped(injector):
    injector.train("--steps", 2, "--optim.schedule", "constant")
    (injector.out / ".stop-requested").touch()
    time.sleep(0.05)  # the start of a process is known to a hundredth of a second
    injector.arm(point := "step-3-rank-0")
    injector.start("--steps", 4, "--optim.schedule", "constant")
    injector.held(point)
    assert not (injector.out / ".stop-requested").exists()


def test_a_time_between_checkpoints_is_kept_by_all_ranks(injector):
    injector.start(*ENDLESS, "--checkpoint.every", "0.2s", ranks=2)
    wait_until(lambda: len(checkpoints(injector)) >= 3)


@pytest.mark.parametrize(
    ("value", "count", "in_epochs", "seconds"),
    [
        (1000, 1000, False, 1800),
        ("2epoch", 2, True, 1800),
        ("30m", 0, False, 1800),
        ("1h30m", 0, False, 5400),
        ("5000, 2h", 5000, False, 7200),
        (0, 0, False, float("inf")),
    ],
)
def test_half_an_hour_is_at_risk_unless_the_user_says_otherwise(value, count, in_epochs, seconds):
    assert SaveInterval.of(value) == (Cadence(count, in_epochs), seconds)


@pytest.mark.parametrize("value", ["30min", "1:30", "100,", "100,200", "0m", "10m,5", -1])
def test_a_bad_interval_is_refused_with_examples(value):
    with pytest.raises(StokerError, match=r"--checkpoint\.every cannot be .* as in 30m"):
        SaveInterval.of(value)


def test_the_records_have_times_norms_and_versions(injector):
    began = time.time()
    injector.train()
    assert all(began <= one["time"] <= time.time() for one in reports(injector.out))
    for line in (injector.out / "train.log").read_text().splitlines():
        assert began - 1 <= datetime.fromisoformat(line.partition(" ")[0]).timestamp() <= time.time()
    norms = [norm for *_, norm in read_losses(injector.out)]
    largest = [one["train/max_gradient_norm"] for one in reports(injector.out) if "train/loss" in one]
    assert largest == [max(norms[start : start + 5]) for start in range(0, 20, 5)]
    ours = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert find_checkpoint(injector.out).manifest["versions"] == {"stoker": ours, "torch": torch.__version__}


def test_the_status_of_a_failed_run_has_its_error_and_is_not_0(injector):
    injector.train(env={"FAULT_EXAMPLES": "raise:3"}, check=False)
    shown = stoker("status", injector.out, check=False)
    assert shown.code == 3 and re.search(r": failed at step.*error: .*a torn page", shown.stdout, re.DOTALL)
    as_json = stoker("status", injector.out, "--json", check=False)
    assert as_json.code == 3 and json.loads(as_json.stdout) == status_of(injector.out)


def test_the_status_counts_the_steps_that_a_restart_has_lost(injector):
    injector.arm(point := "step-12-rank-0")
    run = injector.start("--report.every", 1, "--valid.every", 0, "--checkpoint.every", 0)
    injector.kill_at(point)
    run.finish()
    assert "the run was last seen at step 12, so 12 steps were lost" in injector.train().output
    assert re.search(
        r"restarts +1, of which 0 by itself\n +lost to faults +12 steps",
        stoker("status", injector.out).stdout,
    )
