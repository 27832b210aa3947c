"""Several validation sets by name. A row's loss is its value, so every mean is known."""

import json
import math
from functools import partial

import pytest
import torch
from torch.utils.data import IterableDataset

from tests.faults.injector import status_of
from tests.harness import loader_host, reports, stoker, train
from tests.trainer.reporting.test_sinks import board
from trainer import Hook, Job, Loss, StokerError, Stream

JOB = f"{__name__}:job"
SETS = {"web": range(1, 11), "code": range(20, 24)}


def means(rows, prefix):
    loss, odd = sum(rows) / len(rows), sum(row % 2 for row in rows) / len(rows)
    return {f"{prefix}loss": loss, f"{prefix}odd": odd, f"{prefix}root": math.sqrt(loss)}


EXPECTED = means([*SETS["web"], *SETS["code"]], "valid/")
EXPECTED |= means(SETS["web"], "valid/web/") | means(SETS["code"], "valid/code/")
EXPECTED |= means(range(2, 4), "test/") | means(range(2, 4), "test/only/")


class Unsized(IterableDataset):
    def __iter__(self):
        return iter(SETS["code"])


def loss(model, batch):
    rows = batch["rows"]
    return Loss(rows.sum() + 0 * model(rows[:, None]).sum(), len(rows), {"odd": (rows % 2).sum()})


def one_set(run):
    with pytest.raises(StokerError, match="name one of valid/web, valid/code"):
        run.collect("valid", loss)
    rows = torch.cat(run.collect("valid/code", lambda model, batch: batch["rows"]))
    return {"web": run.evaluate("valid/web")["loss"], "code": rows.sum()}


def job(unsized: bool = False, lockstep: bool = False):
    return Job(
        model=lambda: torch.nn.Linear(1, 1),
        train=Stream(partial(range, 32), lengths=lambda rows: [2] * len(rows)),
        valid={"web": lambda: SETS["web"], "code": Stream(Unsized if unsized else lambda: SETS["code"])},
        test={"only": partial(range, 2, 4)},
        collate=lambda rows: {"rows": torch.tensor(rows).float()},
        loss=loss,
        derived={"root": lambda means: math.sqrt(means["loss"])},
        hooks={"one": Hook(one_set)},
        lockstep=lockstep,
        defaults={"steps": 2, "batch.size": 3, "device": "cpu", "valid.metric": "code/loss"},
    )


def assert_reported(out):
    reported = {key: value for line in reports(out) for key, value in line.items()}
    assert {key: reported[key] for key in reported if key.startswith(("valid/", "test/"))} == EXPECTED
    assert (reported["one/web"], reported["one/code"]) == (5.5, 86)
    status = status_of(out)
    assert status["best"]["score"] == 21.5 and EXPECTED.items() <= status["reported"].items()


@pytest.mark.parametrize(
    "words",
    [("--job.unsized", True), ("--job.lockstep", True), ("--batch.tokens", 6)],
    ids=lambda one: one[0],
)
def test_each_set_is_reported_and_all_sets_are_pooled(tmp_path, words):
    train(JOB, "--out", tmp_path, *words, ranks=2)
    assert_reported(tmp_path)
    assert json.loads(stoker("evaluate", tmp_path, "--job", JOB).stdout) == {"step": 2, **EXPECTED}


def test_a_loader_host_serves_the_sets_and_tensorboard_gets_them(tmp_path):
    pytest.importorskip("tensorboard")
    host = loader_host(JOB, "--metrics.port", 0)
    words = "--loaders.local", 0, "--loaders.connect", host.address, "--report.tensorboard", True
    train(JOB, "--out", tmp_path, *words)
    assert_reported(tmp_path)
    assert [one.value for one in board(tmp_path).Scalars("valid/web/loss")] == [5.5]


def test_a_lockstep_job_is_refused_before_it_trains_if_one_set_does_not_divide(tmp_path):
    result = train(
        JOB, "--out", tmp_path, "--job.lockstep", True, "--job.unsized", True, ranks=2, check=False
    )
    assert (
        "a lockstep job cannot evaluate all of valid/code" in result.output and "step 2" not in result.output
    )


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"valid": {}}, "valid is an empty dict"),
        ({"test": {"a/b": list}}, "test has a data set named 'a/b'"),
        ({"valid": {"": list}}, "named ''"),
        ({"valid": {1: list}}, "named 1"),
        ({"valid": {"web": None}}, "valid/web needs a function"),
        ({"valid": {"web": [1, 2]}}, "valid/web needs a function"),
        ({"valid": {"web": list}, "streams": {"valid/web": list}}, "streams has 'valid/web'"),
    ],
)
def test_bad_sets_are_refused(fields, message):
    with pytest.raises(StokerError, match=message):
        Job(model=torch.nn.Identity, train=list, loss=loss, **fields).all_streams()
