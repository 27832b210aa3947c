"""An error, a hang-up or a closed terminal costs no step that was finished."""

import os
import pdb
import signal
import sys
import time

import pytest
import torch
from torch import nn

from loader_workers import InOrder
from tests.harness import Started, same_weights
from tests.jobs.editable import JOB, pairs, refusal, saved_steps, squares, train
from trainer import Hook, Loss, Stream, main
from trainer.ranks import watchdog


def fail_in(place):
    if os.environ.get("FAIL") == place and os.environ.get("RANK", "1") == "1":
        raise ValueError(f"a bug in {place}")


class Rows:
    def __init__(self):
        self.rows = pairs()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, i):
        if i == 95 and os.environ.get("FAIL") == "data":
            raise ValueError("a bug in data")
        return self.rows[i]


def buggy(lr):
    runs = []

    def loss(model, batch):
        result = squares(model, batch)
        if runs[0].step == 5:
            fail_in("loss" if model.training else "valid")
        return result

    return {
        "model": lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)),
        "train": Stream(Rows, sampler=InOrder()),
        "valid": pairs,
        "loss": loss,
        "setup": runs.append,
        "hooks": {"probe": Hook(lambda run: fail_in("hook"), every=5)},
        "defaults": {"steps": 8, "batch.per_step": 2, "valid.every": 5},
    }


@pytest.mark.parametrize(
    ("place", "ranks", "options"),
    [
        ("valid", 1, []),
        ("valid", 2, []),
        ("hook", 2, []),
        ("loss", 1, []),
        ("data", 1, []),
        ("data", 2, ["--loaders.local", 1]),
    ],
)
def test_an_error_saves_the_steps_before_it(tmp_path, place, ranks, options):
    result = train(buggy, tmp_path / "parts", *options, ranks=ranks, env={"FAIL": place}, check=False)
    assert result.code == 1 and result.output.count(f"ValueError: a bug in {place}") == 1
    assert "resuming at step 5" in train(buggy, tmp_path / "parts", ranks=ranks).output
    train(buggy, tmp_path / "whole", ranks=ranks)
    assert same_weights(tmp_path / "whole", tmp_path / "parts")


def sharded(lr):
    return buggy(lr) | {"hooks": {}}


def test_an_error_on_one_rank_in_validation_saves_under_fsdp_too(tmp_path):
    assert train(sharded, tmp_path, "--parallel", "fsdp", ranks=2, env={"FAIL": "valid"}, check=False).code
    assert saved_steps(tmp_path) == [5]


def test_a_typo_in_the_metric_costs_no_training(tmp_path):
    assert "--valid.metric is los, but validation gives loss" in refusal(
        buggy, tmp_path, "--valid.metric", "los"
    )
    assert "resuming at step 5" in train(buggy, tmp_path, "--valid.metric", "loss").output


def broken(lr):
    return {"loss": lambda model, batch: model(batch[0]).sum()}


def test_an_error_in_the_first_step_leaves_no_checkpoint_to_stand_in_the_way(tmp_path):
    assert "must return trainer.Loss" in refusal(broken, tmp_path)
    assert not saved_steps(tmp_path)


def in_step_3(work):
    def step(run):
        if run.step == 2:
            work()
        run.update(run.optimizer, squares, run.batches())

    return {"step": step, "defaults": {"steps": 6, "report.every": 1}}


def hung_up(lr):
    signal.signal(signal.SIGHUP, signal.SIG_IGN if "NOHUP" in os.environ else signal.SIG_DFL)
    return in_step_3(lambda: os.kill(os.getpid(), signal.SIGHUP))


@pytest.mark.parametrize(("env", "code", "step"), [({}, 128 + signal.SIGHUP, 3), ({"NOHUP": 1}, 0, 6)])
def test_sighup_saves_unless_it_is_ignored(tmp_path, env, code, step):
    assert train(hung_up, tmp_path, env=env, check=False).code == code
    assert saved_steps(tmp_path) == [step]


def piped_to_head(lr):
    def close_the_reader():
        reader, writer = os.pipe()
        os.close(reader)
        for stream in sys.stdout, sys.stderr:
            os.dup2(writer, stream.fileno())
        print("the job is the first to notice", flush=True)

    return in_step_3(close_the_reader)


def test_a_run_goes_on_when_nobody_reads_its_output(tmp_path):
    train(piped_to_head, tmp_path)
    assert "finished at step 6" in (tmp_path / "train.log").read_text()


def diverging(lr):
    runs = []

    def loss(model, batch):
        result = squares(model, batch)
        return Loss(
            result.total * (torch.nan if runs[0].step >= int(os.environ["GOOD"]) else 1), result.count
        )

    return {"loss": loss, "setup": runs.append}


@pytest.mark.parametrize("options", [[], ["--precision", "fp16"]])
def test_a_run_of_nans_ends_early_and_its_last_good_checkpoint_is_kept(tmp_path, options):
    options = [*options, "--steps", 3000, "--checkpoint.every", 10, "--checkpoint.keep", 1]
    error = refusal(diverging, tmp_path, *options, env={"GOOD": 25}, ranks=2)
    assert "since step 26," in error and f"{tmp_path}/checkpoints/step-00000020;" in error
    assert saved_steps(tmp_path) == list(range(20, 121, 10))


def test_a_short_run_that_never_had_a_finite_gradient_fails(tmp_path):
    assert "since step 1, and 3 updates" in refusal(diverging, tmp_path, "--steps", 3, env={"GOOD": 0})


def steep(lr):
    return {"loss": lambda model, batch: Loss(squares(model, batch).total * 1e6, 8)}


def test_fp16_finding_its_scale_is_no_divergence(tmp_path):
    for steps in 5, 150:
        assert "skipped_steps" in train(steep, tmp_path, "--steps", steps, "--precision", "fp16").output


class SlowReader:
    def readline(self):
        time.sleep(4)
        return "continue\n"


def debugged(lr):
    def look_around():
        if os.environ["RANK"] == "1":
            pdb.Pdb(stdin=SlowReader(), stdout=sys.stdout, nosigint=True).set_trace()

    return in_step_3(look_around)


def test_time_in_a_debugger_is_no_stall_on_any_rank(tmp_path):
    assert "(Pdb)" in train(debugged, tmp_path, "--stall_timeout_seconds", 2, ranks=2).output


def slow(lr):
    return in_step_3(lambda: time.sleep(1.5))


def slow_to_open(lr):
    return {"train": lambda: time.sleep(5) or pairs()}


def with_a_short_startup_limit(words):
    watchdog.STARTUP_SECONDS = 3
    return main.main(words)


def test_the_stall_timeout_also_bounds_opening_the_data(tmp_path):
    env, words = {"EDIT": f"{__name__}:slow_to_open"}, [JOB, "--out", tmp_path, "--stall_timeout_seconds", 60]
    assert Started(f"{__name__}:with_a_short_startup_limit", words, env=env).finish(check=True).code == 0


def test_the_stall_timeout_can_be_turned_off(tmp_path):
    assert "finished" in train(slow, tmp_path, "--stall_timeout_seconds", 0, "--loaders.local", 1).output


def uncounted(lr):
    return {"loss": lambda model, batch: Loss(squares(model, batch).total, 0)}


def test_a_run_that_counted_nothing_fails(tmp_path):
    assert "the count of every Loss was 0" in refusal(uncounted, tmp_path, "--steps", 3)
