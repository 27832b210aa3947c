"""Local loaders, and the examples that harm them."""

import re
from contextlib import ExitStack
from functools import partial

import psutil
import pytest

from loader_workers.client.open_feed import open_feed
from loader_workers.fleet.waiting import Timeouts
from loader_workers.protocol.messages import Permit
from loader_workers.spec import DataSpec, Stream
from tests.faults.injector import kill
from tests.fleet import paced
from tests.harness import same_weights, wait_until


def test_a_killed_supervisor_is_replaced_even_while_the_rank_holds_a_generators_lock(injector, undisturbed):
    injector.arm(point := "locked-step-3-rank-0")
    run = injector.start("--loaders.local", 2)
    injector.held(point)
    (supervisor,) = injector.processes("stoker-super")
    kill(supervisor)
    wait_until(lambda: set(injector.processes("stoker-super")) - {supervisor})
    injector.release(point)
    run.finish(check=True)
    assert same_weights(injector.out, undisturbed())
    injector.await_empty()


def test_a_frozen_supervisor_does_not_outlive_the_run(injector):
    injector.arm(point := "step-3-rank-0")
    run = injector.start("--loaders.local", 1)
    injector.held(point)
    psutil.Process(*injector.processes("stoker-super")).suspend()
    injector.release(point)
    run.finish(check=True)
    injector.await_empty()


def test_data_that_kills_whoever_opens_it_ends_the_run(injector):
    injector.arm("open-train")
    run = injector.start("--loaders.local", 1)
    for _ in range(4):
        victim = injector.held("open-train")
        psutil.Process(victim).suspend()
        injector.release("open-train")
        injector.arm("open-train")
        kill(victim)
    assert "opening the data keeps killing its process: it died of SIGKILL" in run.finish().output


def test_a_loader_that_hangs_once_is_replaced(injector, undisturbed):
    injector.arm("step-2-rank-0")
    run = injector.start("--loaders.local", 1, "--loaders.hang_seconds", 0.5)
    injector.catch_loader("step-2-rank-0")
    run.finish(check=True)
    assert same_weights(injector.out, undisturbed())


@pytest.mark.parametrize(("loaders", "deadline"), [(2, "reissue_seconds"), (1, "hang_seconds")])
def test_a_batch_slower_than_its_deadline_is_never_lost(injector, undisturbed, loaders, deadline):
    words = "--steps", 1, "--batch.per_step", 2
    hurry = "--loaders.local", loaders, f"--loaders.{deadline}", 0.25
    injector.train(*words, *hurry, env={"FAULT_EXAMPLE_SECONDS": 0.11})
    assert same_weights(injector.out, undisturbed(*words))


@pytest.mark.parametrize("where", ["rank", "local", "host"])
def test_a_failing_example_is_reported_once_with_its_index_and_traceback(injector, where):
    env = {"FAULT_EXAMPLES": "raise:137"}
    if where == "host":
        words = "--loaders.connect", injector.host(env=env).address
    else:
        words = "--loaders.local", int(where == "local")
    result = injector.train(*words, ranks=2, env=env, check=False)
    assert result.code == 1
    for text in result.output, (injector.out / "train.log").read_text():
        assert text.count("example 137 of train") == 1
        assert "in __getitem__" in text and "ValueError: a torn page" in text


@pytest.mark.parametrize(
    ("harm", "cause", "words"),
    [
        ("kill", "it died of SIGKILL", ["--loaders.local", 2]),
        ("kill", "it died of SIGKILL", ["--loaders.local", 5]),  # more than may die before one looks
        ("hang", "it gave no answer in", ["--loaders.local", 1, "--loaders.hang_seconds", 0.2]),
    ],
)
def test_an_example_that_keeps_ending_loaders_ends_the_run_and_is_named(injector, harm, cause, words):
    result = injector.train(*words, env={"FAULT_EXAMPLES": f"{harm}:137"}, check=False)
    assert result.code == 1
    assert re.search(rf"has killed \d+ loaders, at example 137: {cause}", result.output)
    injector.await_empty()


def test_an_example_that_kills_a_hosts_loaders_ends_the_run_but_not_the_host(injector):
    host = injector.host(env={"FAULT_EXAMPLES": "kill:137"})
    assert "at example 137" in injector.train("--loaders.connect", host.address, check=False).output
    injector.train("--loaders.connect", host.address, "--steps", 0, "--out", injector.folder / "other")


def test_skipped_examples_are_listed_once_and_their_limit_holds_across_ranks_and_restarts(injector):
    how = {"ranks": 2, "env": {"FAULT_EXAMPLES": "raise:3,raise:137"}}
    output = injector.train("--loaders.skip_examples", 2, **how).output
    assert sorted(re.findall(r"skipped example (\d+) of train", output)) == ["137", "3"]
    how["env"] = {"FAULT_EXAMPLES": "raise:5"}
    longer = "--steps", 40, "--optim.schedule", "constant"
    result = injector.train("--loaders.skip_examples", 2, *longer, check=False, **how)
    assert result.code == 1
    assert "example 3 of train, example 5 of train, example 137 of train" in result.output


def test_without_memfd_local_loaders_use_sockets_and_say_so_once(injector, undisturbed):
    injector.arm("step-2-rank-0")
    run = injector.start("--loaders.local", 2, ranks=2, env={"FAULT_NO_MEMFD": 1})
    loader = psutil.Process(injector.catch_loader("step-2-rank-0"))
    assert not any("memfd" in one.path for one in psutil.Process(run.pids[0]).memory_maps())
    loader.kill()
    output = run.finish(check=True).output
    assert (
        output.count("not through shared memory") == 1 and "memfd_create failed: Invalid argument" in output
    )
    assert same_weights(injector.out, undisturbed(ranks=2))


def test_validation_overtakes_the_training_batches_that_a_local_loader_has_yet_to_build(injector):
    reads = injector.folder / "reads"
    streams = {name: Stream(partial(paced.Rows, name, 64, 4)) for name in ("train", "valid")}
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setenv("READ_LOG", str(reads))
        patch.setenv("FAULT_POINTS", str(injector.folder / "points"))
        patch.setenv("PACE_FILE", str(injector.folder / "pace"))
        paced.set_pace(injector.folder / "pace", 0.02)
        feed = open_feed(stack, DataSpec(streams), Timeouts(), workers=1)
        feed.describe()
        injector.arm("read-train")
        requests = [feed.release(Permit("batch", "train", i, ids=i.to_bytes(8, "little"))) for i in range(30)]
        feed.send()
        wait_until(lambda: injector.holder("read-train"))
        feed.release(Permit("batch", "valid", ids=bytes(8)))
        feed.send()
        injector.release("read-train")
        feed.wait(requests[-1])
    assert reads.read_text().splitlines().index("valid 0") < 20
