"""Under the real launcher, on one host."""

import signal
import subprocess
import sys

import psutil
import pytest

from tests.faults.injector import saved_step, status_of
from tests.harness import same_weights, wait_until


def test_a_rank_is_replaced_with_no_flag_and_a_signal_to_torchrun_saves(injector, undisturbed):
    injector.arm("step-7-rank-1", "step-12-rank-0")
    run = injector.torchrun(ranks=2)
    injector.kill_at("step-7-rank-1")
    injector.held("step-12-rank-0")
    run.wait_for("resuming at step 7")
    run.kill(0, signal.SIGINT)
    wait_until(lambda: run.output.count("closing signal SIGINT") == 2)
    injector.release("step-12-rank-0")
    assert f"stopped by SIGINT at step {run.finish() and saved_step(injector.out)}" in run.output
    injector.await_empty()
    injector.train(ranks=2)
    assert same_weights(injector.out, undisturbed(ranks=2))


@pytest.mark.parametrize(("is_stuck", "state", "step"), [(False, "stopped", 8), (True, "failed", 7)])
def test_the_ranks_save_when_torchrun_dies(injector, is_stuck, state, step):
    """torchrun has no handler for SIGUSR1."""
    injector.arm(point := "step-7-rank-1")
    run = injector.torchrun("--steps", 1000, ranks=2)
    injector.held(point)
    run.kill(0, signal.SIGUSR1)
    if not is_stuck:
        run.finish()
        injector.release(point)
    injector.await_empty()
    assert saved_step(injector.out) >= step and status_of(injector.out)["state"] == state


def test_a_parent_touches_no_cuda_and_has_no_thread_that_a_fork_would_lose():
    program = """if True:
        import threading, torch
        touched = []
        torch.cuda._is_compiled = lambda: True
        torch.cuda._lazy_init = lambda: touched.append("init")
        torch._C._cuda_getDeviceCount = lambda: touched.append("driver") or 0
        torch._C._cuda_getCurrentRawStream = lambda _: touched.append("stream")
        torch.cuda._device_count_nvml = lambda: 0
        import trainer.main
        trainer.main.preload()
        print(touched, threading.active_count())
        torch.cuda.is_available()
        print(touched)
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[] 1\n['driver']\n"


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


@pytest.mark.parametrize("point", ["importing", "open-train"])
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
