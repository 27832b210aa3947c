"""Checks that several recipes' tests share."""

import pytest

from tests.harness import reports, same_weights, train, weights


def final(results, key):
    return [report[key] for report in results if key in report][-1]


def resumes_exactly(folder, *job, at=5, steps=12, ranks=(2, 2)):
    """A run that resumes from step `at`, with other loaders, ends as the unbroken run. Returns its folder.

    `ranks` has the number of ranks of each run. tests/faults shows that a kill leaves such a checkpoint.
    """
    unbroken, resumed, middle = folder / "unbroken", folder / "resumed", f"step-{at:08}"
    job = *job, "--steps", steps, "--checkpoint.every", at, "--checkpoint.milestone", at
    train(*job, "--loaders.local", 0, "--queue.size", 2, "--out", unbroken, ranks=ranks[0])
    again = "--resume", unbroken / "checkpoints" / middle, "--loaders.local", 2, "--queue.size", 5
    assert f"resuming at step {at} " in train(*job, *again, "--out", resumed, ranks=ranks[1]).output
    assert same_weights(resumed, unbroken)
    assert not same_weights(resumed, weights(unbroken, middle))
    expected = reports(unbroken)
    for key in {key for report in expected for key in report if key.startswith(("valid/", "baseline/"))}:
        assert final(reports(resumed), key) == pytest.approx(final(expected, key))
    return resumed


def resumes_exactly_on_more_ranks(folder, *job, **when):
    resumes_exactly(folder, *job, "--parallel", "exact", "--batch.per_step", 4, ranks=(1, 3), **when)
