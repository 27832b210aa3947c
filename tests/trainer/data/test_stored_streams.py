"""What was stored of a stream goes on with the same rows. `partitioned-1` must never be regenerated."""

import json
import os
import random
import re
import shutil
from pathlib import Path

import pytest
from torch import nn
from torch.utils.data import IterableDataset, get_worker_info

from loader_workers import BatchQueue
from loader_workers.data.shards import Shards
from tests.harness import ROOT, train
from tests.jobs import editable
from tests.shard_files import ids, write_shard, write_shards
from trainer import Job, Loss, Stream

FIXTURE = Path(__file__).parent / "partitioned-1"
JOB = "tests.trainer.data.test_stored_streams:job"


class Draws(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return ({"id": 1000 * worker.id + int(1000 * random.random())} for _ in range(5 * worker.id))


def shards_in(folder):
    return Shards(write_shards(folder, "jsonl", [70, 0, 21]), window_bytes=8192)


def job():
    others = {} if "ONLY_SHARDS" in os.environ else {"draws": Draws}

    def step(run):
        batches = [*run.batches(), *(run.batches("draws") if others else [])]
        run.say(f"ids {batches}")
        run.update(run.optimizer, lambda model, batch: Loss(model.weight.sum(), len(batch)), batches)

    return Job(
        model=lambda: nn.Linear(1, 1),
        train=lambda: shards_in(Path("data")),
        streams=others,
        collate=ids,
        step=step,
        defaults={"batch.size": 3, "batch.per_step": 3, "device": "cpu", "metrics.port": 0},
    )


def trained_on(folder, *words):
    output = train(JOB, "--out", "run", *words, cwd=folder, env={"PYTHONPATH": ROOT}).output
    return re.findall(r"(?m)^ids .*", output)


def test_a_checkpoint_goes_on_with_the_same_rows(tmp_path):
    shutil.copytree(FIXTURE / "step-00000006", tmp_path / "run/checkpoints/step-00000006")
    assert trained_on(tmp_path, "--steps", 24) == (FIXTURE / "steps-7-to-24.txt").read_text().splitlines()


def test_a_checkpoint_takes_other_batches_at_once_and_other_files_after_a_few_steps(tmp_path, monkeypatch):
    monkeypatch.setenv("ONLY_SHARDS", "1")
    for name in "batches", "files":
        shutil.copytree(FIXTURE / "step-00000006", tmp_path / name / "run/checkpoints/step-00000006")
    stored = [int(one) for one in re.findall(r"\b\d{1,2}\b", (FIXTURE / "steps-7-to-24.txt").read_text())]

    def ids_of(name, *words):
        return [int(one) for one in re.findall(r"\d+", "".join(trained_on(tmp_path / name, *words)))]

    rest = ids_of("batches", "--amend", "a", "--epochs", 1, "--batch.size", 5)
    assert sorted(rest) == sorted(stored[:37])
    new = write_shard(tmp_path / "files/data/new.jsonl", range(91, 99))
    with pytest.raises(AssertionError, match="Train for 2 steps with the data as it was"):
        ids_of("files", "--amend", "a", "--epochs", 1)
    new.unlink()
    first = ids_of("files", "--amend", "a", "--steps", 8)
    write_shard(new, range(91, 99))
    assert sorted(first + ids_of("files", "--amend", "b", "--epochs", 1)) == sorted([*rest, *range(91, 99)])


def validated(_):
    stream = Stream(Draws, ids, partitions=int(os.environ["PARTITIONS"]) or None)
    return {"valid": stream, "validate": lambda run: {"loss": len(run.collect("valid", lambda *_: 0))}}


def test_a_validation_stream_keeps_the_partitions_of_its_known_batch(tmp_path):
    for steps, partitions in (1, 8), (2, 0):  # the default was 8
        output = editable.train(validated, tmp_path, "--steps", steps, env={"PARTITIONS": partitions}).output
        assert "valid a stream in 8 partitions" in output


def test_a_batch_queues_state_goes_on_with_the_same_rows(tmp_path):
    stored = json.loads((FIXTURE / "batch-queue.json").read_text())
    with BatchQueue(shards_in(tmp_path), 3, collate_fn=ids, loaders=0) as queue:
        queue.load_state_dict(stored["state"])
        assert [list(queue), list(queue)] == stored["epochs"]
