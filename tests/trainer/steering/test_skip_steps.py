"""`--skip_steps`, and the warnings that advise it."""

import random
from collections import deque

import pytest
import torch
from torch.utils._pytree import tree_leaves

from loader_workers import StokerError
from tests.harness import reports, same_weights, train
from tests.jobs.poisoned import write_shards
from trainer.periodic.spikes import WINDOW, is_spike
from trainer.step_ranges import StepRanges
from trainer.storage.checkpoint_folder import find_checkpoint

JOB, OWN_STEP = "tests.jobs.poisoned:job", "tests.jobs.poisoned:with_teacher"


def learned(out):
    """All that training has changed, apart from its position."""
    checkpoint = find_checkpoint(out)
    state = checkpoint.state()
    lanes = [lane["state"] for lane in state["inputs"]["lanes"].values()]
    average = [one[...] for one in checkpoint.tensors("average").values()]
    return tree_leaves(
        [checkpoint.weights(), average, state["optimizers"], state["flags"], state["job"], lanes]
    )


@pytest.mark.parametrize(
    ("job", "ranks", "words"),
    [
        (JOB, 1, []),
        (JOB, 2, ["--job.sgd", "false", "--optim.warmup", 6, "--queue.size", 1]),
        (JOB, 2, ["--parallel", "fsdp"]),
        (OWN_STEP, 1, []),
        (OWN_STEP, 2, ["--job.lanes", "true", "--parallel", "exact"]),
        (OWN_STEP, 2, ["--parallel", "fsdp"]),
    ],
)
def test_eight_steps_without_the_last_four_give_the_state_of_four(tmp_path, job, ranks, words):
    words = [job, *words, "--average.decay", 0.9]
    train(*words, "--out", tmp_path / "four", "--steps", 4, ranks=ranks)
    train(*words, "--out", tmp_path / "eight", "--steps", 8, "--skip_steps", "5:8", ranks=ranks)
    assert find_checkpoint(tmp_path / "eight").step == 8
    for four, eight in zip(learned(tmp_path / "four"), learned(tmp_path / "eight"), strict=True):
        assert torch.equal(four, eight) if isinstance(four, torch.Tensor) else four == eight


@pytest.mark.parametrize("kind", ["indexed", "stream", "own step"])
def test_a_skipped_step_uses_up_its_data_and_nothing_of_it_reaches_the_weights(tmp_path, kind):
    def run(name, bad, *more):
        words = [OWN_STEP if kind == "own step" else JOB, "--job.bad", bad]
        if kind == "stream":
            write_shards(tmp_path, bad)
            words += ["--job.shards", tmp_path / "*.jsonl"]
        train(*words, "--out", tmp_path / name, *more)
        return {line["step"]: line.get("train/loss") for line in reports(tmp_path / name)}

    step = min(step for step, loss in run("spiked", 100).items() if loss > 1e5)
    skipped = run("skipped", 100, "--skip_steps", f"1,{step}")
    assert [at for at, loss in skipped.items() if loss is None] == [1, step]
    if kind != "stream":  # whose order depends on the files' sizes
        run("clean", -1, "--skip_steps", f"1,{step}")
        assert same_weights(tmp_path / "skipped", tmp_path / "clean")
    assert max(filter(None, skipped.values())) < 20


def test_the_checkpoint_remembers_them_and_a_step_that_was_trained_on_is_refused(tmp_path):
    train(JOB, "--out", tmp_path / "whole", "--steps", 12, "--skip_steps", "2,5:8,11")
    words = [JOB, "--out", tmp_path / "parts"]
    train(*words, "--steps", 6, "--skip_steps", "2,5:8")
    train(*words, "--steps", 9)
    refused = train(*words, "--steps", 12, "--skip_steps", "5:9", check=False)
    assert refused.code == 1 and "--skip_steps has step 9, but the run has trained on it" in refused.output
    train(*words, "--steps", 12, "--skip_steps", 11)
    assert same_weights(tmp_path / "whole", tmp_path / "parts")
    assert find_checkpoint(tmp_path / "parts").options["skip_steps"] == "2,5:8,11"


def test_a_start_that_wrote_no_checkpoint_still_passes_on_its_skips(tmp_path):
    words = [JOB, "--out", tmp_path, "--steps", 4]
    train(*words)
    train(*words, "--skip_steps", 6)
    assert find_checkpoint(tmp_path).options["skip_steps"] is None
    assert "leaving out step 6" in train(*words, "--steps", 7).output


def test_ranges_agree_with_sets():
    generator = random.Random(0)
    for _ in range(300):
        spans = [
            [(first := generator.randint(1, 12), first + generator.randint(0, 3)) for _ in range(3)]
            for _ in "ab"
        ]
        one, other = (StepRanges.of(", ".join(f"{first}:{last}" for first, last in some)) for some in spans)
        steps, others = ({step for first, last in some for step in range(first, last + 1)} for some in spans)
        assert {step for step in range(20) if one.around(step)} == steps and StepRanges.of(str(one)) == one
        assert {step for step in range(20) if one.up_to(7).around(step)} == {
            step for step in steps if step <= 7
        }
        assert one.first_outside(other) == min(steps - others, default=None)


@pytest.mark.parametrize("value", ["8:5", "0:3", "5-8", "5:", "", "1,,2", "-1"])
def test_a_bad_range_is_refused(value):
    with pytest.raises(StokerError, match="--skip_steps cannot be"):
        StepRanges.of(value, "skip_steps")


def test_noise_is_no_spike_and_half_as_much_again_on_a_smooth_loss_is():
    generator = random.Random(0)
    for draw in (lambda: generator.gauss(-3, 1)), (lambda: generator.gammavariate(4, 1)), generator.random:
        recent = deque((draw() for _ in range(10)), WINDOW)
        for _ in range(20_000):
            loss = draw()
            assert not is_spike(loss, recent)
            recent.append(loss)
    assert is_spike(4.5, deque(generator.gauss(3, 0.05) for _ in range(WINDOW)))
