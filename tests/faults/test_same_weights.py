"""On four ranks, where the order of a sum shows, no fault changes a bit of the weights."""

import signal

import psutil

from tests.faults.injector import kill, metric, rank_urls, saved_step
from tests.harness import reports, same_weights, wait_until

TWO_LOADERS = "--loaders.local", 2


def test_the_comparison_would_notice_another_order_of_summation(undisturbed):
    assert not same_weights(undisturbed(ranks=4), undisturbed(ranks=1))


def test_killed_loaders_are_replaced(injector, undisturbed):
    injector.arm("step-2-rank-0", "step-11-rank-0")
    run = injector.start(*TWO_LOADERS, "--loaders.reissue_seconds", 1000, ranks=4)
    kill(injector.catch_loader("step-2-rank-0"))
    injector.held("step-11-rank-0")
    loaders = injector.processes("stoker-loader")
    for loader in loaders:
        kill(loader)
    injector.release("step-11-rank-0")
    run.finish(check=True)
    assert loaders and same_weights(injector.out, undisturbed(ranks=4))
    injector.await_empty()


def test_a_frozen_loader_is_passed_over_at_default_settings_and_may_wake_late(injector, undisturbed):
    injector.arm("step-2-rank-0", "step-12-rank-0")
    run = injector.start(*TWO_LOADERS, ranks=4)
    frozen = injector.catch_loader("step-2-rank-0")
    kill(frozen, signal.SIGSTOP)
    injector.held("step-12-rank-0")
    assert sum(metric(url, "trainer_permits_reissued_total") for url in rank_urls(run))
    # It now writes old batches, while the ranks hold newer ones.
    injector.release("read-train")
    kill(frozen, signal.SIGCONT)
    injector.release("step-12-rank-0")
    run.finish(check=True)
    assert same_weights(injector.out, undisturbed(ranks=4))


def test_the_only_loader_is_replaced_when_frozen(injector, undisturbed):
    injector.arm("step-2-rank-0")
    run = injector.start("--loaders.local", 1, "--loaders.hang_seconds", 1, ranks=4)
    frozen = psutil.Process(injector.catch_loader("step-2-rank-0"))
    frozen.suspend()
    run.finish(check=True)
    assert not frozen.is_running() and same_weights(injector.out, undisturbed(ranks=4))


def test_the_survivors_of_a_rank_that_nobody_replaces_save_and_end(injector, undisturbed):
    injector.arm(point := "step-12-rank-0")
    run = injector.start(*TWO_LOADERS, ranks=4)
    injector.kill_at(point)
    output = run.finish().output
    assert all(run.codes) and output.count("error: ") == 1 and "Traceback" not in output
    injector.await_empty()
    assert "resuming at step 12" in injector.train(*TWO_LOADERS, ranks=4).output
    assert same_weights(injector.out, undisturbed(ranks=4))
    assert [one["step"] for one in reports(injector.out) if "train/loss" in one] == [5, 10, 15, 20]


def test_a_kill_during_a_save_keeps_the_previous_checkpoint(injector, undisturbed):
    injector.arm("save-15-rank-0")
    run = injector.start(*TWO_LOADERS, ranks=4)
    injector.held("save-15-rank-0")
    for pid in run.pids:  # no rank may be left to save
        kill(pid, signal.SIGSTOP)
    for pid in run.pids:
        kill(pid)
    run.finish()
    injector.await_empty()
    assert saved_step(injector.out) == 10 and list(injector.out.glob("checkpoints/.partial-*/*"))
    assert "resuming at step 10" in injector.train(*TWO_LOADERS, ranks=4).output
    assert same_weights(injector.out, undisturbed(ranks=4))
    assert not list(injector.out.glob("checkpoints/.*"))


def test_the_only_loader_host_is_replaced_by_a_new_one(injector, undisturbed):
    host = injector.host(bind=injector.address(), workers=2)
    injector.arm("step-2-rank-0")
    run = injector.start("--loaders.connect", host.address, ranks=4)
    injector.catch_loader("step-2-rank-0")
    host.kill()
    wait_until(lambda: set(injector.processes()) == set(run.pids))
    injector.host(bind=host.address)
    run.finish(check=True)
    assert same_weights(injector.out, undisturbed(ranks=4))
