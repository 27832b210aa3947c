"""A lost rank is replaced, the survivors save the last whole step, and no bit of the weights changes."""

import ctypes
import json
import os
import re
import signal
import site
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch

from tests.faults.injector import kill, metric, saved_step, status_of
from tests.harness import reports, same_weights, wait_until
from tests.jobs import fragile
from trainer import Hook, Loss, StokerError, fit
from trainer.main import main
from trainer.recovery import parent
from trainer.reporting.records import read_losses
from trainer.storage.checkpoint_folder import find_checkpoint

NO_SAVES = "--checkpoint.every", 0, "--valid.every", 0
TOTAL_CELLS = [8 * examples for examples in (120, 224, 344, 448)]
"""At each report. A step has 24 examples, but an epoch's ninth and last step has 8."""


def costs(output):
    """The steps that each recovery says it has lost."""
    found = re.findall(r"recovered in \S+ s, and (\S+) steps? w\w+ lost", output)
    return [0 if one == "no" else int(one) for one in found]


def logged_steps(out, key):
    return [one["step"] for one in reports(out) if key in one]


def losses_reported(out):
    keys = "step", "train/loss", "train/max_gradient_norm"
    return [[one[key] for key in keys] for one in reports(out) if "train/loss" in one]


def total_cells(out):
    return [one["train/total_cells"] for one in reports(out) if "train/loss" in one]


def finish(injector, run):
    output = run.finish(check=True).output
    assert "error" not in output and "Traceback" not in output
    injector.await_empty()
    return output


@pytest.mark.parametrize("mode", ["ddp", "exact"])
def test_each_killed_rank_is_replaced_and_no_step_is_lost(injector, undisturbed, mode):
    points = ["step-3-rank-2", "step-7-rank-0", "step-13-rank-3"]
    injector.arm(*points, "step-18-rank-0")
    run = injector.start("--parallel", mode, ranks=4, parents=True)
    for point in points:
        injector.kill_at(point)
    injector.held("step-18-rank-0")
    url = status_of(injector.out)["metrics"][1]
    assert (metric(url, "trainer_recoveries_total"), metric(url, "trainer_lost_steps_total")) == (3, 0)
    assert 0 < metric(url, "trainer_goodput_ratio") < 1
    injector.release("step-18-rank-0")
    output = finish(injector, run)
    assert re.findall(r"resuming at step (\d+)", output) == ["3", "7", "13"] and costs(output) == [0, 0, 0]
    assert re.search(r"no step was lost: rank 0 on \S+ was lost: it died of SIGKILL", output)
    assert same_weights(injector.out, undisturbed("--parallel", mode, ranks=4))
    assert logged_steps(injector.out, "train/loss") == [5, 10, 15, 20]
    assert total_cells(injector.out) == TOTAL_CELLS
    assert [step for step, *_ in read_losses(injector.out)] == list(range(1, 21))
    assert {"restarts": 3, "recoveries": 3, "lost_steps": 0}.items() <= status_of(injector.out).items()


@pytest.mark.parametrize(
    "words",
    [
        (),
        ("--checkpoint.sharded", True, "--loaders.skip_examples", 1),
        ("--queue.size", 1, "--precision", "fp16"),
    ],
)
def test_a_survivors_checkpoint_is_the_one_that_rank_0_would_have_written(injector, words):
    words = *words, "--checkpoint.every", 7, "--checkpoint.keep", 9, "--steps", 8, "--valid.every", 4
    injector.train(*words, "--out", injector.folder / "calm", ranks=3)
    injector.arm(point := "step-7-rank-0")
    run = injector.start(*words, "--checkpoint.every", 0, ranks=3)
    injector.kill_at(point)
    output = run.finish().output
    assert output.count("error: ") == 1 and "error: lost contact with rank 0 on" in output
    ours, theirs = (
        find_checkpoint(injector.folder / out / "checkpoints/step-00000007") for out in ("run", "calm")
    )
    assert same_weights(ours.weights(), theirs.weights())
    assert ours.manifest["options"] | {"out": 0, "checkpoint.every": 7} == theirs.manifest["options"] | {
        "out": 0
    }
    ours, theirs = ours.state(), theirs.state()
    assert ours.pop("window")["main"]["updates"] == theirs.pop("window")["main"]["updates"]
    assert ours.pop("unrecorded") and ours.pop("done") | {"save": 7} == theirs.pop("done")
    if not words[0].endswith("sharded"):  # whose optimizer state is in other files
        torch.testing.assert_close(
            *(one["optimizers"]["main"]["state"] for one in (ours, theirs)), rtol=0, atol=0
        )
    assert repr(ours | {"optimizers": 0}) == repr(theirs | {"optimizers": 0})


def test_the_report_after_a_recovery_has_the_loss_of_all_its_steps(injector):
    injector.train("--out", calm := injector.folder / "calm", ranks=2)
    injector.arm(point := "step-8-rank-0")
    run = injector.start(ranks=2, parents=True)
    injector.kill_at(point)
    finish(injector, run)
    for key in "train/loss", "train/max_gradient_norm", "valid/loss":
        ours, theirs = ([one[key] for one in reports(out) if key in one] for out in (injector.out, calm))
        assert ours == pytest.approx(theirs, rel=1e-5)


def two_optimizers():
    """Its second optimizer raises at step 7, once the first has stepped, if a file says so."""

    class Failing(torch.optim.AdamW):
        def step(self):
            if os.path.exists("fail") and runs[0].step == 6:
                raise ValueError("the second optimizer failed")
            super().step()

    def optimizers(model):
        matrices, others = ([one for one in model.parameters() if one.ndim == ndim] for ndim in (2, 1))
        return torch.optim.Muon(matrices), Failing(others)

    def setup(run):
        runs.append(run)
        base.setup(run)

    base, runs = fragile.job(), []
    return replace(base, optimizer=optimizers, setup=setup, data_options=None)


def test_several_optimizers_lose_no_step_with_a_rank_and_are_never_saved_half_stepped(injector):
    how = {"job": f"{__name__}:two_optimizers", "ranks": 2}
    injector.train(*NO_SAVES, "--out", calm := injector.folder / "calm", **how)
    (injector.folder / "fail").touch()
    injector.arm(point := "step-3-rank-0")
    run = injector.start(*NO_SAVES, parents=True, **how)
    injector.kill_at(point)
    output = run.finish().output
    assert costs(output) == [0] and "the second optimizer failed" in output
    assert saved_step(injector.out) < 7
    (injector.folder / "fail").unlink()
    injector.train(*NO_SAVES, **how)
    assert same_weights(injector.out, calm)


def dies_in_a_report():
    def derived(means):
        fragile.reach(f"report-rank-{os.environ['RANK']}")  # after the ranks' sums are gathered
        return 1.0

    def setup(run):
        job.setup(run)
        take = run._updaters.first.sums.take
        run._updaters.first.sums.take = lambda: fragile.reach(f"gather-rank-{run.rank}") or take()

    job = fragile.job()
    return replace(job, derived={"one": derived}, setup=setup, data_options=None)


@pytest.mark.parametrize("point", ["report-rank-0", "gather-rank-0", "gather-rank-1"])
def test_a_death_within_a_report_leaves_each_report_once(injector, point):
    injector.arm(point)
    run = injector.start("--steps", 10, job=f"{__name__}:dies_in_a_report", ranks=2, parents=True)
    injector.kill_at(point)
    assert "resuming at step 5" in finish(injector, run)
    losses = [loss for _, _, loss, _ in read_losses(injector.out)]
    reported = {one["step"]: one["train/loss"] for one in reports(injector.out) if "train/loss" in one}
    assert logged_steps(injector.out, "train/loss") == [5, 10] and len(losses) == 10
    assert total_cells(injector.out) == TOTAL_CELLS[:2]
    assert reported[5] == pytest.approx(sum(losses[:5]) / 5, rel=1e-5)


@pytest.mark.parametrize("point", ["valid-8-rank-0", "valid-8-rank-1", "save-10-rank-0"])
def test_a_kill_in_a_validation_or_a_save_loses_no_step(injector, undisturbed, point):
    injector.arm(point)
    run = injector.start(ranks=2, parents=True)
    injector.kill_at(point)
    assert costs(finish(injector, run)) == [0]
    assert same_weights(injector.out, undisturbed(ranks=2))
    assert logged_steps(injector.out, "valid/loss") == [8, 16, 20]


def test_the_run_goes_back_for_a_milestone_that_died_with_rank_0(injector):
    injector.arm("save-10-rank-0", "step-12-rank-1")
    run = injector.start(*NO_SAVES, "--checkpoint.milestone", 10, ranks=2, parents=True)
    injector.held("step-12-rank-1")
    injector.kill_at("save-10-rank-0")
    assert costs(finish(injector, run)) == [12]
    assert (injector.out / "checkpoints/step-00000010").exists()


def test_kills_during_a_recovery_are_survived(injector, undisturbed):
    injector.arm("step-7-rank-0", "save-7-rank-1", "save-7-rank-2")
    run = injector.start(ranks=3, parents=True)
    injector.held("step-7-rank-0")
    injector.arm("setup-rank-2")
    injector.kill_at("step-7-rank-0")
    saving = wait_until(lambda: injector.holder("save-7-rank-1") or injector.holder("save-7-rank-2"))
    kill(saving)
    injector.release("save-7-rank-*")
    injector.kill_at("setup-rank-2")
    assert "resuming at step 7" in finish(injector, run)
    assert same_weights(injector.out, undisturbed(ranks=3))


def counting(changes: str = "state"):
    """Its loss changes what a broken step must not leave changed."""

    def setup(run):
        job.setup(run)
        runs.append(run)
        run.state["calls"] = 0

    def loss(model, batch):
        if model.training and changes == "state":
            runs[0].state["calls"] += 1
        elif model.training and not done.count(runs[0].step):
            done.append(runs[0].step)
            if changes == "weights":
                model[0].weight.data.mul_(0.99)
            elif runs[0].step == 6:  # a step that is not checked bit by bit
                model[0].weight.detach().mul_(0.99)
        plain = job.loss(model, batch)
        return Loss(plain.total * (1 + runs[0].state["calls"] / 100), plain.count)

    job, runs, done = fragile.job(), [], []
    return replace(job, setup=setup, loss=loss, data_options=None)


def shrinking():
    """Its hook changes the weights and the rate before it needs the other ranks."""

    def hook(run):
        run.model[1].weight.data.mul_(0.9)
        run.optimizer.param_groups[0]["weight_decay"] *= 2
        return run.evaluate("valid")

    job = fragile.job()
    defaults = job.defaults | {"average.decay": None}
    return replace(job, hooks={"shrink": Hook(hook, 7)}, defaults=defaults, data_options=None)


@pytest.mark.parametrize(
    ("job", "words", "point"),
    [
        (f"{fragile.__name__}:job", ("--parallel", "fsdp"), "step-7-rank-1"),
        (f"{fragile.__name__}:job", ("--job.updates", 2), "step-7-rank-1"),
        (f"{__name__}:counting", (), "step-7-rank-0"),
        (f"{__name__}:counting", ("--job.changes", "weights"), "step-7-rank-1"),
        (f"{__name__}:counting", ("--job.changes", "weights_once"), "step-6-rank-1"),
        (f"{__name__}:shrinking", (), "valid-7-rank-0"),
    ],
)
def test_a_step_that_cannot_be_proved_whole_is_not_kept_and_the_cost_is_said(injector, job, words, point):
    words = *words, "--steps", 9, "--report.every", 4
    injector.train(*words, "--out", injector.folder / "calm", job=job, ranks=2)
    injector.arm(point)
    run = injector.start(*words, job=job, ranks=2, parents=True)
    injector.held(point)
    wait_until(lambda: (injector.out / "checkpoints/step-00000005").exists())
    injector.kill_at(point)
    output = finish(injector, run)
    resumed = int(re.search(r"resuming at step (\d+)", output)[1])  # later than 5 if rank 0 held a copy
    assert costs(output) == [int(point.split("-")[1]) - resumed] == [status_of(injector.out)["lost_steps"]]
    assert ("the last whole step was not saved, since" in output) == (costs(output) != [0])
    assert same_weights(injector.out, injector.folder / "calm")
    assert losses_reported(injector.out) == losses_reported(injector.folder / "calm")


def test_rank_0_holds_a_recent_copy_for_a_step_that_cannot_be_proved_whole(injector):
    injector.arm(early := "step-3-rank-0", late := "step-9-rank-1")
    run = injector.start("--parallel", "fsdp", *NO_SAVES, "--steps", 10, ranks=2, parents=True)
    injector.held(early)
    url = status_of(injector.out)["metrics"][0]
    began = metric(url, "trainer_phase_seconds_total")
    wait_until(lambda: metric(url, "trainer_phase_seconds_total") > began + 3)  # by when a copy is due
    injector.release(early)
    injector.kill_at(late)
    assert costs(finish(injector, run))[0] < 7


def test_a_stream_goes_on_from_the_same_row(injector):
    job, words = "tests.jobs.streamed:job", ("--steps", 14, "--batch.partitions", 4)
    injector.train(*words, "--out", injector.folder / "calm", job=job, ranks=3)
    injector.arm(*(points := ["step-3-rank-0", "step-9-rank-2"]))
    run = injector.start(*words, job=job, ranks=3, parents=True)
    for point in points:
        injector.kill_at(point)
    assert costs(finish(injector, run)) == [0, 0]
    assert same_weights(injector.out, injector.folder / "calm")


def slow_to_update():
    def setup(run):
        job.setup(run)
        hook = lambda *_: fragile.reach(f"update-{run.step}-rank-{run.rank}")  # noqa: E731
        run.optimizer.register_step_post_hook(hook)

    job = fragile.job()
    return replace(job, setup=setup, data_options=None)


def test_a_survivor_finishes_an_update_that_it_has_begun(injector):
    injector.arm(victim := "update-8-rank-0", survivor := "update-8-rank-1")
    run = injector.start("--steps", 9, job=f"{__name__}:slow_to_update", ranks=2, parents=True)
    injector.held(survivor)
    injector.kill_at(victim)
    time.sleep(1.5)  # by when the watchdog has tried to interrupt it
    injector.release(survivor)
    assert "resuming at step 9" in finish(injector, run)
    assert [step for step, *_ in read_losses(injector.out)] == list(range(1, 10))
    assert logged_steps(injector.out, "train/loss") == [5, 9]


def with_a_child():
    def setup(run):
        job.setup(run)
        subprocess.Popen(["sleep", "600"])

    job = fragile.job()
    return replace(job, setup=setup, data_options=None)


def test_what_a_job_has_started_ends_with_its_rank_or_with_the_parent(injector):
    injector.arm("step-3-rank-0", "step-5-rank-0")
    run = injector.start(job=f"{__name__}:with_a_child", parents=True)
    injector.kill_at("step-3-rank-0")
    injector.held("step-5-rank-0")
    assert len(injector.processes("sleep")) == 1
    run.kill()
    injector.await_empty()


def crashing(how: str):
    def loss(model, batch):
        if os.environ["RANK"] == "1" and runs[0].step == 3:
            print("crashing", flush=True)
            {"segfault": lambda: ctypes.string_at(0), "exit": lambda: os._exit(0), "raise": lambda: 1 / 0}[
                how
            ]()
        return job.loss(model, batch)

    job, runs = fragile.job(), []
    return replace(job, loss=loss, setup=runs.append, data_options=None)


@pytest.mark.parametrize(
    ("how", "tries", "error"),
    [
        ("exit", 4, "it exited with status 0. 3 attempts in a row have got no further"),
        ("segfault", 4, "it died of SIGSEGV. 3 attempts"),
        ("raise", 1, "ZeroDivisionError"),
    ],
)
def test_a_crash_is_tried_a_few_times_and_an_exception_once(injector, how, tries, error):
    run = injector.start("--job.how", how, job=f"{__name__}:crashing", ranks=2, parents=True)
    output = run.finish().output
    assert run.codes == [1, 1] and output.count("crashing\n") == tries and output.count("\nerror: ") == 1
    assert (" in loss\n" in output) == (how != "exit")
    status = status_of(injector.out)
    assert status["state"] == "failed" and error in status["error"] and error in output
    assert (injector.out / "train.log").read_text().count(error) == 1
    injector.await_empty()


def test_a_lone_rank_is_replaced_and_goes_on_from_its_checkpoint(injector, undisturbed):
    injector.arm(point := "step-7-rank-0")
    run = injector.start(parents=True)
    injector.held(point)
    wait_until(lambda: (injector.out / "checkpoints/step-00000005").exists())
    injector.kill_at(point)
    assert costs(finish(injector, run)) == [2] and same_weights(injector.out, undisturbed())


def test_a_run_whose_code_was_edited_is_saved_but_not_restarted(injector):
    code = injector.folder / "mine.py"
    code.write_text("from tests.jobs.fragile import job\n")
    injector.arm(point := "step-7-rank-1")
    run = injector.start(job="mine:job", ranks=2, parents=True)
    injector.held(point)
    code.write_text("from tests.jobs.noisy import job\n")
    injector.kill_at(point)
    assert f"since {code} has changed since it began" in run.finish().output and run.codes == [1, 1]
    assert saved_step(injector.out) == 7 and status_of(injector.out)["state"] == "failed"


def test_an_installed_job_that_was_edited_while_the_run_started_is_not_restarted(injector):
    code = injector.folder / "site-packages/mine.py"
    code.parent.mkdir()
    code.write_text("from tests.jobs.fragile import job\n")
    injector.arm("open-train")
    entry = "tests.faults.test_recovery:main_with_user_site"
    run = injector.start_entry(entry, [code.parent, "mine:job", "--loaders.local", 0], ranks=2, parents=True)
    injector.held("open-train")
    code.write_text("from tests.jobs.noisy import job\n")
    injector.kill_at("open-train")
    assert f"since {code} has changed since it began" in run.finish().output and run.codes == [1, 1]


def main_with_user_site(words):
    sys.path.append(folder := words.pop(0))
    site.USER_SITE = folder
    return main(words)


def test_a_rank_is_not_replaced_once_the_run_is_told_to_stop(injector):
    injector.arm(point := "step-7-rank-1")
    run = injector.start(ranks=2, parents=True)
    victim = injector.held(point)
    for rank in range(2):
        run.kill(rank, signal.SIGTERM)
    kill(victim)
    output = run.finish().output
    assert all(run.codes) and "recovered" not in output and saved_step(injector.out) == 7
    injector.await_empty()


def test_a_signal_during_a_recovery_stops_the_run(injector):
    injector.arm(point := "step-7-rank-1")
    run = injector.start(ranks=2, parents=True)
    injector.held(point)
    injector.arm("open-train")
    injector.kill_at(point)
    injector.held("open-train")
    for rank in range(2):
        run.kill(rank, signal.SIGTERM)
    run.finish()
    assert status_of(injector.out)["state"] == "stopped" and saved_step(injector.out) == 7


def impatient(words):
    from trainer import main

    parent.REPLACE_STOPPED_SECONDS = 9
    return main.main(words)


@pytest.mark.parametrize("rank", [0, 2])
def test_a_frozen_rank_is_named_and_then_replaced(injector, undisturbed, rank):
    injector.arm(point := f"step-7-rank-{rank}")
    words = [f"{fragile.__name__}:job", "--out", injector.out]
    run = injector.start_entry(f"{__name__}:impatient", words, ranks=3, parents=True)
    kill(injector.held(point), signal.SIGSTOP)
    injector.release(point)
    named = re.compile(rf"warning: rank {rank} on {os.uname().nodename} is frozen")
    run.wait_for(named)
    status = wait_until(lambda: (status := status_of(injector.out))["frozen"] and status)
    assert status["frozen"] == [{"rank": rank, "host": os.uname().nodename}] and not status["diagnosis"]
    wait_until(lambda: named.search((injector.out / "train.log").read_text()))
    output = finish(injector, run)
    assert len(named.findall(output)) == 1 and "it was stopped for 9 s" in output and costs(output) == [0]
    assert status_of(injector.out)["lost_seconds"] > 9
    assert same_weights(injector.out, undisturbed(ranks=3))


def test_the_mirror_gets_the_last_whole_step_when_rank_0_is_lost_with_its_disk(injector, undisturbed):
    words = "--mirror", injector.folder / "mirror"
    injector.arm(point := "step-7-rank-0")
    run = injector.start_entry(f"{__name__}:on_own_disks", [f"{fragile.__name__}:job", *words], ranks=3)
    injector.held(point)
    wait_until(lambda: (injector.folder / "mirror/checkpoints/step-00000005/manifest.json").exists())
    injector.kill_at(point)
    assert run.finish().output.count("saved step 7 in the mirror") == 1
    assert not list(injector.folder.glob("disk-[12]/*"))
    assert "resuming at step 7" in injector.train(*words, ranks=3).output
    assert same_weights(injector.out, undisturbed(ranks=3))
    assert [step for step, *_ in read_losses(injector.out)] == list(range(1, 21))


def on_own_disks(words):
    from trainer import main

    return main.main([*words, "--out", f"disk-{os.environ['RANK']}"])


def fits(words):
    with pytest.raises(StokerError, match="lost contact with rank 1"):
        fit(fragile.job, {"out": words[0]})
    print(json.dumps({"still alive": True}))


def test_fit_saves_the_last_whole_step_and_raises(injector):
    injector.arm(point := "step-7-rank-1")
    run = injector.start_entry(f"{__name__}:fits", [injector.out], ranks=2)
    injector.kill_at(point)
    assert "still alive" in run.finish().output and saved_step(injector.out) == 7
