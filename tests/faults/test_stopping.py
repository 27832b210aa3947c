"""Signals, stalls, and runs that meet each other."""

import os
import signal

import psutil
import pytest

from loader_workers import Shuffle
from loader_workers.plan.indexed import IndexedCursor, SizePlan
from loader_workers.plan.seeds import derive
from tests.faults.injector import kill, metric, rank_urls, saved_step
from tests.harness import reports, same_weights, wait_until


def signal_all(run, number):
    for pid in run.pids:
        os.killpg(pid, number)  # as torchrun does, so the loaders get it too


def assert_stopped(injector, run, number):
    output = run.finish().output
    assert set(run.codes) == {128 + number}, output
    assert f"stopped by {number.name} at step {saved_step(injector.out)}" in output


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("point", ["step-6-rank-1", "valid-8-rank-1", "save-10-rank-0"])
def test_a_signal_saves_and_changes_nothing(injector, undisturbed, point, number):
    injector.arm(point)
    run = injector.start(ranks=2)
    injector.held(point)
    for _ in range(3 if number == signal.SIGTERM else 1):  # Slurm and torchrun each send one
        signal_all(run, number)
    injector.release(point)
    assert_stopped(injector, run, number)
    injector.await_empty()
    injector.train(ranks=2)
    assert same_weights(injector.out, undisturbed(ranks=2))
    assert [one["step"] for one in reports(injector.out) if "valid/loss" in one] == [8, 16, 20]


@pytest.mark.parametrize("point", ["step-2-rank-0", "valid-8-rank-0"])
def test_a_signal_to_one_rank_saves_while_another_is_starved(injector, undisturbed, point):
    injector.arm(point)
    run = injector.start("--loaders.local", 2, "--queue.size", 1, "--loaders.reissue_seconds", 1000, ranks=2)
    injector.held(point)
    for pid in injector.processes("stoker-super") + injector.processes("stoker-loader"):
        kill(pid, signal.SIGSTOP)
    run.kill(1, signal.SIGTERM)
    injector.release(point)
    assert_stopped(injector, run, signal.SIGTERM)
    injector.await_empty()
    injector.train(ranks=2)
    assert same_weights(injector.out, undisturbed(ranks=2))


def test_a_signal_lets_a_jobs_own_step_finish_though_it_waits_for_batches(injector, undisturbed):
    words = "--job.updates", 2, "--steps", 4
    injector.arm(point := "step-1-rank-0")
    run = injector.start(*words, "--queue.size", 1, "--loaders.local", 1)
    injector.held(point)
    injector.arm("read-train")
    run.kill(0, signal.SIGTERM)
    injector.release(point)
    kill(injector.held("read-train"), signal.SIGSTOP)
    (url,) = rank_urls(run)
    waited = metric(url, "trainer_data_wait_seconds_total")
    wait_until(lambda: metric(url, "trainer_data_wait_seconds_total") > waited + 0.5)
    kill(injector.held("read-train"))
    assert_stopped(injector, run, signal.SIGTERM)
    injector.train(*words)
    assert same_weights(injector.out, undisturbed(*words))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_while_the_data_is_being_opened_ends_the_run_quietly(injector, number):
    injector.arm("open-train")
    run = injector.start(ranks=2)
    injector.held("open-train")
    signal_all(run, number)
    assert "Traceback" not in run.finish().output and all(run.codes)
    injector.await_empty()


def test_a_second_ctrl_c_does_not_wait(injector):
    injector.arm(point := "step-2-rank-0")
    run = injector.start()
    injector.held(point)
    wait_until(lambda: kill(run.pids[0], signal.SIGINT) or run.codes != [None])
    assert run.codes == [-signal.SIGINT]
    injector.await_empty()


def test_a_rank_that_waits_for_a_dead_ranks_loaders_ends(injector):
    plan = SizePlan([200], Shuffle(), derive(0, "train"), 4, False)
    draws, _ = plan.take(IndexedCursor(), 6)
    words = "--loaders.local", 1, "--queue.size", 1, "--batch.size", 4, "--batch.per_step", 2
    run = injector.start(*words, ranks=2, env={"FAULT_EXAMPLES": f"hang:{draws[5].ids[0]}"})
    run.wait_for("rank 1: waiting for batch 5")
    run.kill(0)
    assert "error: lost contact with rank 0" in run.finish().output
    injector.await_empty()


def test_a_stalled_run_says_what_each_rank_does_with_stacks(injector):
    injector.arm("step-1-rank-1", "step-1-rank-2")
    run = injector.start("--stall_timeout_seconds", 5, ranks=3)
    injector.held("step-1-rank-1")
    frozen = psutil.Process(injector.held("step-1-rank-2"))
    frozen.suspend()
    wait_until(lambda: run.codes[:2] == [1, 1])
    frozen.kill()
    for text in run.finish().output, (injector.out / "train.log").read_text():
        assert text.count("the run stalled for 5 s (--stall_timeout_seconds)") == 1
        _, waiting, stuck, silent = text.partition("stalled")[2].split("\nrank ")
        assert waiting.startswith("0 is waiting for the other ranks") and "buckets.py" in waiting
        assert stuck.startswith("1 is in the forward pass") and "in loss" in stuck and "in reach" in stuck
        assert silent.startswith("2 is frozen or cut off") and "lockstep=True" in silent
    injector.await_empty()


def test_a_second_run_in_a_live_folder_is_refused_and_writes_nothing(injector, undisturbed):
    injector.arm("save-5-rank-0", "step-6-rank-0")
    first = injector.start()
    injector.held("save-5-rank-0")
    injector.held("step-6-rank-0")
    files = lambda: {one: one.read_bytes() for one in injector.out.rglob("*") if one.is_file()}  # noqa: E731
    before = files()
    second = injector.train(ranks=2, check=False)
    assert second.code == 1 and second.output.count(f"another run is using {injector.out}") == 1
    assert files() == before
    injector.release("save-5-rank-0")
    injector.release("step-6-rank-0")
    first.finish(check=True)
    assert same_weights(injector.out, undisturbed())


def test_two_runs_on_one_host_do_not_collide(injector, undisturbed):
    runs = {}
    for step in 3, 2:
        injector.arm(point := f"step-{step}-rank-0")
        out = injector.folder / f"run-{step}"
        runs[out] = injector.start("--out", out, "--metrics.port", "null", ranks=2)
        injector.held(point)
    assert len({url for run in runs.values() for url in rank_urls(run)}) == 4
    injector.release("step-*")
    for out, run in runs.items():
        run.finish(check=True)
        assert same_weights(out, undisturbed(ranks=2))


def test_a_run_makes_nothing_that_could_outlive_its_processes(injector):
    """Shared memory and sockets without names go with the last process, however that ends."""
    injector.arm(point := "step-3-rank-0")
    injector.start("--loaders.local", 2, ranks=2)
    injector.held(point)
    processes = [psutil.Process(pid) for pid in injector.processes()]
    shared = {
        one.path for process in processes for one in process.memory_maps(grouped=False) if one.perms == "rw-s"
    }
    assert any(path.startswith("/memfd:stoker-") for path in shared)
    assert all(path.startswith(("/memfd:", "/dev/zero")) for path in shared), shared
    sockets = {one.laddr for process in processes for one in process.net_connections("unix") if one.laddr}
    assert sockets and all(name.startswith("@") for name in sockets), sockets
