"""What a job makes of mixes, of endless streams and of edited stages, in training and in evaluation."""

import itertools
import json
import os

from torch.utils.data import IterableDataset

from loader_workers.data.shards import Shards, mix
from tests.harness import reports, stoker
from tests.jobs import editable
from tests.shard_files import write_shards
from trainer import Loss
from trainer.periodic import evaluator


def numbers(model, batch):
    return Loss(model.weight.sum() * 0, 1)


def totals(run):
    rows = sorted(row for batch in run.collect("valid", lambda _, batch: batch.tolist()) for row in batch)
    return {"loss": 0.0, "each_once": float(rows == list(range(130)))}


def mixes(_):
    def part(number):
        return Shards(sorted(os.scandir(os.environ["DATA"]), key=lambda file: file.name)[number].path)

    def valid():
        inner = mix([part(0), part(1)], [1, 9])
        return mix([inner, part(2)], [1, 5], epoch="endless").map(lambda row: row["id"])

    def train():
        return part(1).map(lambda row: row["id"] + int(os.environ.get("OFFSET", 0)))

    return {"train": train, "valid": valid, "loss": numbers, "validate": totals}


def test_evaluation_reads_a_mix_once_and_an_edited_stage_is_refused_at_an_epochs_end(tmp_path):
    write_shards(tmp_path / "data", "jsonl", [100, 20, 10])
    out, env = tmp_path / "run", {"DATA": tmp_path / "data", "EDIT": f"{__name__}:mixes"}
    editable.train(mixes, out, "--epochs", 1, env=env)
    assert reports(out)[-1]["valid/each_once"] == 1
    scores = stoker("evaluate", out / "checkpoints/latest", "--job", editable.JOB, env=env).stdout
    assert json.loads(scores)["valid/each_once"] == 1
    refusal = editable.refusal(mixes, out, "--epochs", 2, env=env | {"OFFSET": 1})
    assert "the train data or its code has changed" in refusal


class Endless(IterableDataset):
    def __iter__(self):
        return itertools.count()


def endless(_):
    evaluator._STALLS_IN_A_PASS = 1 / 600  # a short stall timeout would end a start on a busy machine
    return {"train": lambda: range(64), "valid": Endless, "loss": numbers}


def test_an_endless_validation_stops_the_run_with_a_checkpoint(tmp_path):
    refusal = editable.refusal(endless, tmp_path, "--steps", 2, ranks=2)
    assert "evaluating valid has not reached the stream's end in 1 s" in refusal
    assert editable.saved_steps(tmp_path) == [2]
