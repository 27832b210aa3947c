"""Runs on data with a length, and on foreign streams, through amendments."""

from collections import Counter

import pytest

from tests.faults.injector import saved_step, status_of
from tests.harness import reports


def numbers(parts):
    return [1000 * part + at for part, size in enumerate(parts) for at in range(size)]


@pytest.mark.parametrize("sampler", ["shuffle", "in order"])
def test_an_epoch_has_each_example_once_through_other_batches_and_appended_examples(runs, sampler):
    run = runs(job="numbers")
    stages = [
        ([40, 20], "--steps", 3),
        ([40, 20], "--steps", 6, "--batch.tokens", 9, "--batch.pool", 8),
        ([50, 25, 7], "--steps", 9),
        ([50, 25, 7], "--epochs", 2, "--batch.size", 7, "--batch.per_step", 2, "--optim.schedule", "linear"),
    ]
    for number, (parts, *words) in enumerate(stages):
        run.write({"parts": parts, "sampler": sampler})
        run.train(*words, *["--amend", number] * bool(number))
    assert sorted(run.taken(epoch=0)) == sorted(run.taken(epoch=1)) == numbers([50, 25, 7])
    assert status_of(run.out)["target_steps"] == (end := saved_step(run.out))
    assert reports(run.out)[-1]["train/lr"] == pytest.approx(0.01 / (end - 9))


def test_a_mix_takes_new_weights_and_finishes_its_passes(runs):
    run = runs(job="numbers")
    run.write({"parts": [60, 12], "weights": [1, 1]})
    run.train("--steps", 7)
    run.write({"parts": [60, 12], "weights": [3, 1]})
    assert "sampler's weights is [1, 1] in the checkpoint but [3, 1] now" in run.refusal("--epochs", 3)
    run.train("--epochs", 3, "--amend", "a")
    assert sum(one >= 1000 for one in run.taken(epoch=2)) == 18
    counts = Counter(run.taken())
    for part in numbers([60]), numbers([0, 12]):
        assert max(counts[one] for one in part) - min(counts[one] for one in part) <= 1


@pytest.mark.parametrize(
    ("before", "after", "words", "reason"),
    [
        ({}, {"parts": [25]}, [], "it has lost examples"),
        ({}, {"parts": [35], "shift": 5}, [], "may not have been appended"),
        ({"sampler": "replacement"}, {"parts": [35]}, [], "only Shuffle, InOrder and Mix"),
        ({"count": 30}, {}, ["--batch.size", 5], "only Shards and its stages"),
        ({"count": 30}, {}, ["--job.count", 0], "another kind of data set"),
    ],
)
def test_a_change_that_cannot_be_followed_needs_a_new_epoch(runs, before, after, words, reason):
    (run := runs(job="numbers")).write(spec := {"parts": [30], **before})
    run.train("--steps", 4, "--job.count", before.get("count", 0))
    run.write(spec := spec | after)
    words = *words, "--amend", "a", "--epochs", 2
    assert reason in (refusal := run.refusal(*words)) and "add --new_epoch" in refusal
    run.train(*words, "--new_epoch")
    assert (len(run.taken(epoch=0)), len(run.taken(epoch=1))) == (12, spec["parts"][0])


def test_lanes_take_other_data_only_in_a_new_epoch(runs):
    (run := runs(job="numbers")).write({"parts": [30]})
    run.train("--steps", 2, "--job.lanes", True, "--batch.per_step", 2)
    run.write({"parts": [36]})
    assert "each lane has its own place" in run.refusal("--steps", 8, "--amend", "a")
    run.train("--steps", 8, "--amend", "a", "--new_epoch")
    assert sorted(run.taken(range(2, 8))) == numbers([36])


def test_a_foreign_stream_takes_another_step_size_as_it_is(runs):
    (run := runs(job="numbers")).write({"parts": [1]})
    run.train("--steps", 4, "--job.count", 30)
    run.train("--epochs", 1, "--amend", "a", "--batch.per_step", 3)
    assert (sorted(run.taken()), saved_step(run.out)) == (numbers([30]), 6)


def test_a_lockstep_job_takes_other_ranks(runs):
    (run := runs(job="numbers")).write({"parts": [60]})
    run.train("--steps", 4, "--job.lockstep", True, ranks=2)
    run.train("--epochs", 1, "--amend", "a", ranks=3)
    assert sorted(run.taken()) == numbers([60])
    assert saved_step(run.out) == status_of(run.out)["target_steps"] == 8


def test_the_checkpoint_that_an_amendment_begins_from_stays_as_it_was(runs):
    (run := runs(job="numbers")).write({"parts": [30]})
    run.train("--steps", 4)
    manifest = (path := run.out / "checkpoints/step-00000004/manifest.json").read_text()
    run.write({"parts": [30], "valid": 5})
    run.train("--steps", 8, "--amend", "a", "--batch.size", 5, "--valid.every", 4, "--optim.lr", 0)
    assert path.read_text() == manifest
    assert (run.out / "checkpoints/best").resolve() == path.parent


def test_another_validation_set_starts_the_best_score_afresh(runs):
    (run := runs(job="numbers")).write({"parts": [30], "valid": 1})
    run.train("--steps", 4, "--valid.every", 2, "--optim.lr", 0, "--valid.patience", 1)
    assert status_of(run.out)["best"]["step"] == 2
    run.write({"parts": [30], "valid": 9})
    assert "the valid data has changed: its length is 1 in the checkpoint but 9 now" in run.refusal()
    assert "the best score starts afresh" in run.train("--steps", 99, "--amend", "a").output
    assert (status_of(run.out)["best"]["step"], saved_step(run.out)) == (6, 8)
