"""Under the real launcher, on one host."""

import signal

import psutil
import pytest

from tests.faults.injector import kill, saved_step
from tests.harness import same_weights, wait_until


def test_max_restarts_resumes_and_a_signal_to_torchrun_saves(injector, undisturbed):
    injector.arm("step-7-rank-1", "step-12-rank-0")
    run = injector.torchrun(ranks=2, launcher=["--standalone", "--max-restarts=1"])
    victim = injector.held("step-7-rank-1")
    wait_until(lambda: (injector.out / "checkpoints/latest").exists())
    kill(victim)
    injector.held("step-12-rank-0")
    run.wait_for("resuming at step 5")
    run.kill(0, signal.SIGINT)
    wait_until(lambda: run.output.count("closing signal SIGINT") == 2)
    injector.release("step-12-rank-0")
    assert f"stopped by SIGINT at step {run.finish() and saved_step(injector.out)}" in run.output
    injector.await_empty()
    injector.train(ranks=2)
    assert same_weights(injector.out, undisturbed(ranks=2))


def ranks_of(run):
    return [child for child in psutil.Process(run.pids[0]).children() if "trainer.main" in child.cmdline()]


def test_sigkill_of_torchrun_before_a_rank_has_begun_leaves_nothing(injector):
    """A rank ties its life to torchrun's first of all. Python's own start comes before even that."""
    (injector.folder / "sitecustomize.py").write_text(
        "import os, signal\nos.kill(os.getpid(), signal.SIGSTOP)\n"
    )
    run = injector.torchrun(ranks=2, env={"PYTHONPATH": injector.folder})
    wait_until(lambda: [rank.status() for rank in ranks_of(run)] == [psutil.STATUS_STOPPED] * 2)
    ranks = ranks_of(run)
    run.kill()
    run.finish()
    for rank in ranks:
        rank.resume()
    injector.await_empty()
    assert "torchrun ended while this rank was starting" in run.output and not injector.out.exists()


@pytest.mark.parametrize("point", ["importing", "open-train", "save-5-rank-0"])
def test_sigkill_of_torchrun_leaves_nothing(injector, point):
    injector.arm(point)
    run = injector.torchrun(ranks=1)
    if point == "importing":
        wait_until(
            lambda: any("libtorch" in one.path for rank in ranks_of(run) for one in rank.memory_maps())
        )
    else:
        injector.held(point)
    run.kill()
    injector.await_empty()
    assert "finished" not in run.output
