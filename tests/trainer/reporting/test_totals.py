"""The running total of a tally. The tally here is in no proportion to the count."""

import os

import torch

from loader_workers import InOrder
from tests.faults.injector import status_of
from tests.harness import reports, train
from trainer import Job, Loss, Stream
from trainer.step.tallies import Tallies

JOB = f"{__name__}:job"


def job(own_step: bool = False):
    """Step n has the rows from 4n - 4 up to 4n, and each row is as many tokens as its number."""
    runs = []
    if "NO_TOTALS" in os.environ:  # the checkpoint is then as an earlier release wrote it
        Tallies.with_ranks = lambda *_: None

    def loss(model, rows):
        if os.environ.get("FAILING_ROW") == str(int(rows[0])):
            raise ValueError("a bad row")
        if os.environ.get("SAVING_ROW") == str(int(rows[0])):
            runs[0].save()
        return Loss(model(rows[:, None].float()).square().sum(), len(rows), tallies={"tokens": rows.sum()})

    return Job(
        model=lambda: torch.nn.Linear(1, 1),
        train=Stream(lambda: range(100), sampler=InOrder()),
        valid=lambda: range(4),
        loss=loss,
        setup=runs.append,
        step=(lambda run: run.update(run.optimizer, loss, run.batches())) if own_step else None,
        defaults={"steps": 12, "batch.size": 2, "batch.per_step": 2, "report.every": 4, "valid.every": 4},
    )


def totals(out):
    return {one["step"]: one.get("train/total_tokens") for one in reports(out) if "train/loss" in one}


def test_the_total_is_exact_after_a_failed_step_and_between_reports_on_other_ranks(tmp_path):
    failed = train(JOB, "--out", out := tmp_path / "run", env={"FAILING_ROW": 22}, check=False)
    assert "a bad row" in failed.output and status_of(out)["checkpoint_step"] == 5
    output = train(JOB, "--out", out, env={"SAVING_ROW": 38}, ranks=2).output
    assert totals(out) == {step: sum(range(4 * step)) for step in (4, 5, 8, 12)}
    assert status_of(out)["reported"]["train/total_tokens"] == sum(range(48))
    assert "tokens/s" in output and "total_tokens" not in output

    train(JOB, "--out", tmp_path / "rest", "--resume", out / "checkpoints/step-00000010")
    assert totals(tmp_path / "rest")[12] == sum(range(48))
    train(JOB, "--out", tmp_path / "new", "--init", out, "--steps", 1)
    assert totals(tmp_path / "new") == {1: sum(range(4))}


def test_a_skipped_step_of_the_jobs_own_does_not_count(tmp_path):
    train(JOB, "--out", tmp_path, "--job.own_step", True, "--skip_steps", 2, "--steps", 3)
    assert totals(tmp_path) == {3: sum(range(12)) - sum(range(4, 8))}


def test_a_run_that_began_without_totals_never_reports_one(tmp_path):
    train(JOB, "--out", tmp_path, "--steps", 2, env={"NO_TOTALS": 1})
    for steps in 4, 6:
        train(JOB, "--out", tmp_path, "--steps", steps)
    assert totals(tmp_path) == {2: None, 4: None, 6: None}
    assert any("train/tokens_per_second" in one for one in reports(tmp_path) if one["step"] == 6)
