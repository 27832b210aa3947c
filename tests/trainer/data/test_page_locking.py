"""Every batch reaches the copier in a page-locked slot. No test here chooses a number of loaders."""

import json
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.harness import Started, loader_host
from trainer import Job, Loss

JOB, STREAMED = f"{__name__}:job", "tests.jobs.streamed:job"


def job(width: int = 4, learns: bool = False):
    class Rows:
        def __len__(self):
            return 64

        def __getitem__(self, i):
            return torch.full((width,), i / 64), i

    return Job(
        model=lambda: nn.Linear(1, 1),
        train=Rows,
        valid=Rows,
        loss=lambda model, batch: Loss(model(batch[0][:, :1]).square().sum(), len(batch[1])),
        learn=len if learns else None,
        defaults={"steps": 6, "batch.size": 8},
    )


def assert_page_locked(command, *words, ranks=1):
    with tempfile.TemporaryDirectory() as folder:
        Started(f"tests.jobs.page_locking:{command}", words, ranks, env={"COUNTS": folder}).finish(check=True)
        counts = [json.loads(path.read_text()) for path in Path(folder).iterdir()]
    assert len(counts) == ranks
    for count in counts:
        assert count["from_locked"] and not count["from_pageable"] and not count["still_locked"], counts


@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        (2, [JOB]),
        (1, [JOB, "--job.learns", True, "--job.width", 100_000]),  # the batches outgrow the first slots
        (2, [STREAMED, "--steps", 6]),
        (1, [STREAMED, "--steps", 6, "--job.mode", "lanes", "--batch.per_step", 2, "--job.partitions", 2]),
    ],
    ids=["two ranks", "learn", "stream", "lanes"],
)
def test_every_rank_copies_from_page_locked_slots(tmp_path, ranks, words):
    assert_page_locked("train", *words, "--out", tmp_path, ranks=ranks)


def test_one_rank_does_so_in_training_on_resuming_in_evaluation_and_in_a_replay(tmp_path):
    assert_page_locked("train", JOB, "--out", tmp_path, "--steps", 3, "--optim.schedule", "constant")
    assert_page_locked("train", JOB, "--out", tmp_path, "--steps", 6, "--optim.schedule", "constant")
    assert_page_locked("stoker", "evaluate", tmp_path, "--job", JOB)
    assert_page_locked("stoker", "replay", tmp_path, "--step", 5, "--job", JOB)


def test_large_batches_from_a_loader_host_land_in_page_locked_slots(tmp_path):
    words = [JOB, "--job.width", 100_000]
    assert_page_locked("train", *words, "--out", tmp_path, "--loaders.connect", loader_host(*words).address)
