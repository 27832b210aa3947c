import signal

import pytest
import torch

from tests.faults.injector import saved_step
from tests.harness import reports, same_weights, weights


def resize(injector, *words):
    """Train on 4 ranks, then 3, then 2, with a signal ending each of the first two stretches."""
    for ranks, step in (4, 5), (3, 12):
        injector.arm(point := f"step-{step}-rank-0")
        run = injector.start(*words, ranks=ranks)
        injector.held(point)
        run.kill(0, signal.SIGTERM)
        injector.release(point)
        assert run.finish().code == 128 + signal.SIGTERM
        assert step < saved_step(injector.out) <= step + 2
    injector.train(*words, ranks=2)


def test_exact_on_four_then_three_then_two_ranks_equals_one_rank(injector, undisturbed):
    resize(injector, "--parallel", "exact")
    assert same_weights(injector.out, undisturbed("--parallel", "exact"))


def test_without_exact_a_resized_run_has_the_same_steps_and_agrees_to_rounding(injector, undisturbed):
    resize(injector, "--optim.eps", 1e-3)  # or Adam would magnify the rounding in gradients that are zero
    ours, theirs = weights(injector.out), undisturbed("--optim.eps", 1e-3)
    for name in ours:
        if name.endswith(("weight", "bias")):  # BatchNorm's statistics are rank 0's alone
            torch.testing.assert_close(ours[name], theirs[name])
    assert [one["train/epoch"] for one in reports(injector.out) if "train/epoch" in one][-1] == pytest.approx(
        2
    )
