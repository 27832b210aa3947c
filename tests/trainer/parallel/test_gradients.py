"""Promises 3 and 4: any number of ranks gives what plain PyTorch gives in one process."""

import shutil

import pytest
import torch
from torch.utils.data import default_collate

from loader_workers import Shuffle
from loader_workers.plan.indexed import IndexedCursor, SizePlan
from loader_workers.plan.seeds import derive
from tests.harness import reports, same_weights, train, weights
from tests.jobs import regression

JOB = "tests.jobs.regression:job"
STEPS = 7


def plain_pytorch(per_step, sgd, clip=None):
    """Each step is one batch of all its examples, with the mean loss."""
    torch.manual_seed(derive(0, "model"))
    model, rows, job = regression.Net(8), regression.Rows(23, 0), regression.job(sgd=sgd)
    optimizer = job.optimizer(model) if sgd else torch.optim.AdamW(model.parameters())
    plan = SizePlan([23], Shuffle(), derive(0, "train"), 4, False)
    cursor = IndexedCursor()
    for step in range(STEPS):
        draws, cursor = plan.take(cursor, per_step(step))
        loss = regression.loss(model, default_collate([rows[i] for draw in draws for i in draw.ids]))
        optimizer.zero_grad()
        (loss.total / loss.count).backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    valid = regression.loss(model, default_collate([regression.Rows(11, 1)[i] for i in range(11)]))
    return model.state_dict(), (valid.total / valid.count).item()


def assert_matches(out, reference):
    torch.testing.assert_close(weights(out), dict(reference[0]), rtol=0, atol=1e-5)
    assert reports(out)[-1]["valid/loss"] == pytest.approx(reference[1], abs=1e-5)


# An epoch has 6 micro-batches, so its last step has 1, and validation has 3: ranks go without.
@pytest.mark.parametrize(
    ("ranks", "parallel", "sgd"),
    [
        (1, "ddp", True),
        (3, "ddp", True),
        (4, "ddp", True),
        (4, "ddp", False),
        (3, "exact", True),
        (4, "fsdp", True),
    ],
)
def test_weights_and_validation_match_plain_pytorch(tmp_path, ranks, parallel, sgd):
    options = ["--steps", STEPS, "--batch.per_step", 5, "--parallel", parallel, "--job.sgd", sgd]
    train(JOB, "--out", tmp_path, *options, ranks=ranks)
    assert_matches(tmp_path, plain_pytorch(lambda step: 5, sgd))


@pytest.mark.parametrize("parallel", ["ddp", "exact", "fsdp"])
def test_clipping_and_an_accumulation_schedule_match_plain_pytorch(tmp_path, parallel):
    options = ["--steps", STEPS, "--batch.per_step", "1,3:4", "--optim.clip", 0.2, "--parallel", parallel]
    options += ["--queue.size", 1]  # smaller than rank 0's share of a step
    train(JOB, "--out", tmp_path, "--job.sgd", True, *options, ranks=3)
    assert_matches(tmp_path, plain_pytorch(lambda step: 1 if step < 3 else 4, True, clip=0.2))


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_a_compiled_loss_matches_plain_pytorch(tmp_path):
    train(JOB, "--out", tmp_path, "--steps", STEPS, "--batch.per_step", 5, "--job.sgd", True, "--compile")
    assert_matches(tmp_path, plain_pytorch(lambda step: 5, sgd=True))


def test_a_run_moves_between_ddp_and_fsdp(tmp_path):
    for steps, parallel, ranks in (2, "ddp", 2), (4, "fsdp", 3), (5, "fsdp", 2), (STEPS, "ddp", 1):
        options = ["--steps", steps, "--batch.per_step", 5, "--parallel", parallel, "--loaders.local", 0]
        train(JOB, "--out", tmp_path, *options, ranks=ranks)
    assert_matches(tmp_path, plain_pytorch(lambda step: 5, sgd=False))


def test_fsdp_resumes_bit_for_bit(tmp_path):
    for out, steps in ("whole", 6), ("parts", 3), ("parts", 6):
        options = ["--steps", steps, "--parallel", "fsdp", "--loaders.local", 0]
        train(JOB, "--out", tmp_path / out, *options, ranks=3)
    assert same_weights(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_gradients_are_unscaled_before_they_are_clipped(tmp_path, precision):
    options = ["--steps", STEPS, "--batch.per_step", 5, "--optim.clip", 0.2, "--precision", precision]
    train(JOB, "--out", tmp_path, "--job.sgd", True, *options)
    reference = dict(plain_pytorch(lambda step: 5, True, clip=0.2)[0])
    torch.testing.assert_close(weights(tmp_path), reference, rtol=0, atol=5e-3)
    assert (weights(tmp_path)["head.weight"] - reference["head.weight"]).abs().max() > 1e-6


def test_the_loaders_do_not_change_the_weights(tmp_path):
    for loaders, size in (0, 8), (1, 1), (3, 5):
        options = ["--loaders.local", loaders, "--queue.size", size, "--batch.per_step", 4, "--steps", 9]
        train("tests.jobs.noisy:job", "--out", tmp_path / str(loaders), *options, ranks=2)
    assert same_weights(tmp_path / "0", tmp_path / "1") and same_weights(tmp_path / "0", tmp_path / "3")


def test_ranks_share_an_epoch_and_validation_with_each_example_read_once(tmp_path):
    options = ["--epochs", 1, "--batch.per_step", 5, "--loaders.local", 0]
    train("tests.jobs.noisy:job", "--out", tmp_path, *options, ranks=3, env={"READS": tmp_path / "reads"})
    reads = [tuple(map(int, line.split())) for line in (tmp_path / "reads").read_text().splitlines()]
    for size in 10, 96:
        assert sorted([i for of, _, i in reads if of == size][8:]) == list(
            range(size)
        )  # after one batch built twice
