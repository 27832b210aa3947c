"""The ranks' weights and optimizer state are compared."""

import os
import re
import signal
import time
from dataclasses import replace

import pytest

from tests.faults.injector import metric, saved_step, status_of
from tests.harness import same_weights, wait_until
from tests.jobs import fragile

HSDP = "--parallel", "fsdp", "--fsdp.shard_over", 1


@pytest.mark.parametrize(("rank", "words"), [(1, ()), (0, ()), (2, HSDP)])
def test_a_flipped_bit_is_named_and_leaves_no_trace(injector, undisturbed, rank, words):
    injector.arm(f"flip-step-11-rank-{rank}", point := "step-18-rank-0")
    run = injector.start(*words, ranks=4, parents=True)
    injector.held(point)
    assert metric(status_of(injector.out)["metrics"][3], "trainer_replica_differences_total") == 1
    injector.release(point)
    output = run.finish(check=True).output
    assert re.search(
        rf"lost: rank {rank} on \S+ differed from the other ranks at step \d+, in model/0.weight", output
    )
    assert "error" not in output and status_of(injector.out)["replica_differences"] == {str(rank): 1}
    assert same_weights(injector.out, undisturbed(*words, ranks=4))


def test_replicas_are_compared_between_saves_too(injector):
    """The first comparison falls due while the ranks are held just before a save."""
    injector.arm(point := "step-4-rank-0", "flip-step-30-rank-2")
    words = "--checkpoint.every", 0, "--valid.every", 0, "--steps", 10**6
    run = injector.start(*words, ranks=3, parents=True)
    injector.held(point)
    run.kill(0, signal.SIGUSR1)
    time.sleep(2)
    injector.release(point)
    run.wait_for(re.compile(r"recovered in .*: rank 2 on \S+ differed"))


def test_a_flip_is_not_saved_by_the_survivors_of_a_kill(injector, undisturbed):
    injector.arm("flip-step-11-rank-0", point := "step-12-rank-3")
    run = injector.start(ranks=4, parents=True)
    injector.kill_at(point)
    run.finish(check=True)
    assert same_weights(injector.out, undisturbed(ranks=4))


def test_without_a_majority_the_run_stops_before_saving(injector, undisturbed):
    injector.arm("flip-step-11-rank-1")
    run = injector.start(ranks=2, parents=True)
    assert re.search(r"error: rank 1 on \S+ differs from rank 0 .* no majority", run.finish().output)
    assert run.codes == [1, 1] and saved_step(injector.out) <= 11
    injector.train(ranks=2)
    assert same_weights(injector.out, undisturbed(ranks=2))


def one_sided():
    def loss(model, batch):
        if os.environ["RANK"] == "1" and runs[0].step == 6:
            runs[0].optimizer.state[model[4].bias]["exp_avg_sq"][0] += 1
        return job.loss(model, batch)

    job, runs = fragile.job(), []
    return replace(job, loss=loss, setup=runs.append, data_options=None)


def test_a_difference_that_comes_again_ends_the_run_unless_it_is_meant(injector):
    run = injector.start(job=f"{__name__}:one_sided", ranks=3, parents=True)
    output = run.finish().output
    assert run.codes == [1, 1, 1] and output.count("recovered in") == 1 and output.count("error: ") == 1
    assert re.search(
        r"error: rank 1 on .* had done so before the run went back.*--compare_replicas false", output
    )
    assert saved_step(injector.out) <= 6
    injector.train("--compare_replicas", "false", job=f"{__name__}:one_sided", ranks=3)


def test_with_no_parent_to_restart_the_ranks_a_difference_ends_the_run(injector):
    injector.arm("flip-step-11-rank-1")
    run = injector.start(ranks=3)
    assert re.search(r"error: rank 1 on \S+ differed from the other ranks", run.finish().output)
    wait_until(lambda: status_of(injector.out)["state"] == "failed")
    assert saved_step(injector.out) <= 11
