"""A data set that exits, hangs, meets I/O errors or starts processes, in a run."""

import os
import re
import signal

import psutil
import pytest

from loader_workers import Shuffle
from loader_workers.plan.indexed import IndexedCursor, SizePlan
from loader_workers.plan.seeds import derive
from tests.faults.injector import kill, metric, rank_urls
from tests.harness import same_weights, wait_until

_PLAN = SizePlan([200], Shuffle(), derive(0, "train"), 4, False)
BATCHES = [batch.ids.tolist() for batch in _PLAN.take(IndexedCursor(), 50)[0]]
SHORT = "--steps", 3


@pytest.mark.parametrize("loaders", [0, 1])
@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"FAULT_EXAMPLES": "exit:137"}, "error: example 137 of train failed: it called sys.exit(None)"),
        ({"FAULT_OPENING": "exit"}, "error: opening the train data failed: it called sys.exit(None)"),
    ],
    ids=["example", "opening"],
)
def test_sys_exit_in_a_data_set_is_an_error_that_says_where(injector, env, message, loaders):
    result = injector.train("--loaders.local", loaders, env=env, check=False)
    assert result.code == 1 and message in result.output
    injector.await_empty()


def test_a_hang_in_the_very_first_batch_is_ended_and_named(injector):
    words, example = ("--loaders.local", 1, "--loaders.hang_seconds", 0.1), BATCHES[0][0]
    output = injector.train(*words, env={"FAULT_EXAMPLES": f"hang:{example}"}, check=False).output
    assert re.search(
        rf"batch 0 of train has killed \d loaders, at example {example}: it gave no answer", output
    )


@pytest.mark.parametrize("where", ["rank", "local", "host"])
def test_an_io_error_is_retried_counted_and_changes_no_bit(injector, undisturbed, where):
    env = {"FAULT_EXAMPLES": f"blip:{BATCHES[2][2]}"}
    host = injector.host(env=env) if where == "host" else None
    words = ("--loaders.connect", host.address) if host else ("--loaders.local", int(where == "local"))
    injector.arm("step-2-rank-0")
    run = injector.start(*words, *SHORT, "--loaders.reissue_seconds", 1000, env=env)
    injector.held("step-2-rank-0")
    assert metric(*rank_urls(run), "trainer_io_retries_total") == 1
    assert not host or metric(host.url, "loader_io_retries_total") == 1
    injector.release("step-2-rank-0")
    output = run.finish(check=True).output
    assert f"retried example {BATCHES[2][2]} of train: ConnectionResetError: a blip" in output
    assert same_weights(injector.out, undisturbed(*SHORT))


@pytest.mark.parametrize(
    ("loaders", "end"),
    [(1, "finish"), (1, "kill"), (1, "kill the group"), (0, "finish"), (0, "kill the group")],
)
def test_a_data_sets_processes_end_with_the_run(injector, loaders, end):
    env = {"FAULT_EXAMPLES": f"helpers:{BATCHES[2][0]}", "FAULT_OPENING": "helpers"}
    injector.arm("step-2-rank-0")
    run = injector.start("--loaders.local", loaders, *SHORT, env=env)
    injector.held("step-2-rank-0")
    wait_until(lambda: len(injector.processes("sleep")) >= 6)
    if end == "finish":
        injector.release("step-2-rank-0")
        run.finish(check=True)
        assert not injector.processes("sleep")
    else:
        (os.kill if end == "kill" else os.killpg)(run.pids[0], signal.SIGKILL)
    injector.await_empty()


def test_a_dead_loaders_fork_does_not_hide_its_death(injector, undisturbed):
    injector.arm("step-2-rank-0")
    words = "--loaders.local", 1, "--loaders.reissue_seconds", 1000, "--steps", 5
    run = injector.start(*words, env={"FAULT_EXAMPLES": f"helpers:{BATCHES[2][0]}"})
    kill(injector.catch_loader("step-2-rank-0"))
    run.finish(check=True)
    assert same_weights(injector.out, undisturbed("--steps", 5))
    injector.await_empty()


def test_a_killed_reaper_is_replaced(injector, undisturbed):
    injector.arm("step-1-rank-0")
    run = injector.start("--loaders.local", 1, *SHORT)
    injector.held("step-1-rank-0")
    kill(*injector.processes("stoker-reaper"))
    wait_until(lambda: injector.processes() == run.pids)
    injector.release("step-1-rank-0")
    run.finish(check=True)
    assert same_weights(injector.out, undisturbed(*SHORT))
    injector.await_empty()


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGTERM])
def test_loaders_survive_a_signal_to_every_process_and_build_the_batch_that_it_harmed_again(
    injector, undisturbed, number
):
    injector.arm("child", "step-2-rank-0")
    run = injector.start("--loaders.local", 1, *SHORT, env={"FAULT_EXAMPLES": f"child:{BATCHES[8][0]}"})
    injector.held("child")
    (child,) = injector.processes("cat")
    survivors = set(injector.processes()) - {child}
    for pid in (*survivors - set(run.pids), child):
        kill(pid, number)
    wait_until(lambda: psutil.Process(child).status() == psutil.STATUS_ZOMBIE)
    injector.release("child")
    injector.held("step-2-rank-0")
    assert survivors <= set(injector.processes())
    injector.release("step-2-rank-0")
    run.finish(check=True)
    assert same_weights(injector.out, undisturbed(*SHORT))


def test_a_hangup_drains_a_host_and_spares_the_children_of_its_data_set(injector, undisturbed):
    host = injector.host(bind=injector.address(), env={"FAULT_EXAMPLES": f"child:{BATCHES[8][0]}"})
    injector.arm("child")
    run = injector.start("--loaders.connect", host.address, *SHORT)
    injector.held("child")
    os.killpg(host.pids[0], signal.SIGHUP)
    assert injector.processes("cat")
    injector.release("child")
    assert "drained" in host.finish(check=True).output
    injector.host(bind=host.address)
    run.finish(check=True)
    assert same_weights(injector.out, undisturbed(*SHORT))
