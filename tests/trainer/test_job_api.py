"""The parts of the job API that a job's own step is built on."""

import os
import signal
import time
from collections import namedtuple
from pathlib import Path

import pytest
import torch
from torch import nn

from loader_workers import current
from tests.harness import reports, same_weights, stoker, train, weights
from trainer import Hook, Job, Loss, Run, Stream
from trainer.storage.checkpoint import Checkpoint

HERE = "tests.trainer.test_job_api"


def column(out, key):
    return [line[key] for line in reports(out) if key in line]


def publishing():
    def step(run):
        batches = run.batches()
        run.log(seen=batches[0])
        run.publish(level=run.step + 1)
        run.update(run.optimizer, lambda model, level: Loss(model.weight.sum() * level, 1), batches)

    return Job(
        model=lambda: nn.Linear(1, 1, bias=False),
        train=Stream(lambda: range(10), collate=lambda _: current().values["level"], batch=3),
        setup=lambda run: run.publish(level=-1),
        step=step,
        publish_delay=3,
        defaults={"report.every": 1},
    )


def test_a_published_value_takes_effect_a_fixed_number_of_steps_later(tmp_path):
    for steps, size, loaders in (2, 1, 1), (5, 50, 2), (9, 2, 0):
        train(
            f"{HERE}:publishing",
            "--out",
            tmp_path,
            "--steps",
            steps,
            "--queue.size",
            size,
            "--loaders.local",
            loaders,
        )
    assert column(tmp_path, "job/seen") == [-1, -1, -1, 1, 2, 3, 4, 5, 6]


def laned():
    def loss(model, lane):
        # Lanes drain their queues at different rates.
        if len(lane.state.setdefault("seen", [])) == 0 or torch.rand(()) < 0.3 * lane.position:
            lane.state["seen"] += lane.take().tolist()
        return Loss(model.weight.sum() * sum(lane.state["seen"]) * torch.rand(()), 1)

    return Job(
        model=lambda: nn.Linear(1, 1, bias=False),
        train=lambda: range(1000),
        step=lambda run: run.update(run.optimizer, loss, run.lanes),
        lanes=True,
        defaults={"batch.size": 2, "batch.per_step": 4, "parallel": "exact"},
    )


def test_lanes_keep_their_state_and_their_own_examples_when_a_run_is_resized(tmp_path):

    train(f"{HERE}:laned", "--out", tmp_path / "whole", "--steps", 12)
    for steps, ranks in (4, 3), (8, 5), (12, 2):
        train(f"{HERE}:laned", "--out", tmp_path / "parts", "--steps", steps, ranks=ranks)
    assert same_weights(tmp_path / "whole", tmp_path / "parts")
    lanes = Checkpoint.open(tmp_path / "parts/checkpoints/latest").state()["inputs"]["lanes"]
    seen = [lane["state"]["seen"] for lane in lanes.values()]
    assert len(seen[0]) == 2 < len(seen[3]) and len(set().union(*seen)) == sum(map(len, seen))


def two_optimizers():
    def loss(model, x):
        return Loss(model["second"](model["first"](x)).square().sum(), len(x))

    def step(run):
        before = run.model["second"].weight.clone()
        run.update(run.optimizers["first"], loss, run.batches())
        run.log(untouched=torch.equal(before, run.model["second"].weight), shared=torch.rand(()))
        assert all(one.grad is None for one in run.model.parameters())
        run.state["sum"] = run.state.get("sum", 0) + torch.rand(())
        run.update(run.optimizers["second"], lambda m, x: loss(m, x * run.state["sum"]), run.batches("other"))

    def ids(run):
        return {
            "ordered": torch.cat(run.collect("ids", lambda model, batch: batch)).tolist() == list(range(11))
        }

    return Job(
        model=lambda: nn.ModuleDict({"first": nn.Linear(2, 2), "second": nn.Linear(2, 1)}),
        train=lambda: torch.randn(9, 2),
        streams={"other": lambda: torch.randn(7, 2), "ids": lambda: range(11)},
        optimizer=lambda model: {name: torch.optim.Adam(part.parameters()) for name, part in model.items()},
        step=step,
        hooks={"ids": Hook(ids)},
        defaults={"batch.size": 2, "batch.per_step": 2, "parallel": "exact", "report.every": 1},
    )


def test_an_update_touches_only_its_optimizer_and_the_steps_own_randomness_is_shared(tmp_path):
    train(f"{HERE}:two_optimizers", "--out", tmp_path / "whole", "--steps", 6)
    for steps, ranks in (3, 3), (6, 2):
        train(f"{HERE}:two_optimizers", "--out", tmp_path / "parts", "--steps", steps, ranks=ranks)
    assert same_weights(tmp_path / "whole", tmp_path / "parts")
    assert column(tmp_path / "parts", "job/untouched") == [1] * 6
    assert (
        len(set(column(tmp_path / "parts", "job/shared")))
        == len(column(tmp_path / "parts", "train/second/loss"))
        == 6
    )
    assert column(tmp_path / "parts", "ids/ordered") == [1, 1]


def awkward():
    """Channels-last weights, a frozen layer, a rate set by hand, and a named tuple of its own."""
    Tally = namedtuple("Tally", "validations")

    def setup(run):
        run.model[1].eval()
        run.state["tally"] = Tally(0)

    def validate(run):
        run.state["tally"] = Tally(run.state["tally"].validations + 1)
        if os.environ.get("SIGNAL_AT") == str(run.step):
            os.kill(os.getpid(), signal.SIGTERM)
        results = run.evaluate("valid")
        for optimizer in run.optimizers.values():
            optimizer.param_groups[0]["lr"] *= 0.5
        return {**results, "validations": run.state["tally"].validations}

    data = lambda: torch.randn(8, 3, 4, 4)  # noqa: E731
    return Job(
        model=lambda: nn.Sequential(nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5)).to(
            memory_format=torch.channels_last
        ),
        train=data,
        valid=data,
        loss=lambda model, x: Loss(model(x).sin().sum(), len(x)),
        setup=setup,
        validate=validate,
        defaults={"batch.size": 2, "valid.every": 2, "steps": 8},
    )


def test_what_a_job_does_to_its_model_optimizer_and_state_survives_a_stop(tmp_path):
    job, parts = f"{HERE}:awkward", tmp_path / "parts"
    train(job, "--out", tmp_path / "whole")
    assert train(job, "--out", parts, env={"SIGNAL_AT": 4}, check=False).code == 128 + signal.SIGTERM
    train(job, "--out", parts)
    assert same_weights(tmp_path / "whole", parts) and weights(parts)["1.num_batches_tracked"] == 0
    assert column(parts, "valid/validations") == [1, 2, 3, 4]
    assert "valid/loss" in stoker("evaluate", parts, "--job", job).stdout
    train(job, "--out", parts, "--steps", 9, "--optim.lr", 0.25)
    assert column(parts, "train/lr")[-1] == 0.25


def counting(folder: Path):
    seen = []

    def collate(ids):
        (folder / str(ids[0])).touch()
        return ids[0]

    def loss(model, example):
        seen.append(example)
        time.sleep(0.005)  # lets the loaders run ahead as far as they may
        assert len(list(folder.iterdir())) <= len(seen) + 2
        return Loss(model.weight.sum(), 1)

    return Job(model=lambda: nn.Linear(1, 1), train=Stream(lambda: range(99), collate, batch=1), loss=loss)


@pytest.mark.parametrize("per_step", [2, 8])
def test_the_bound_holds_within_a_step_of_many_micro_batches(tmp_path, per_step):
    (folder := tmp_path / "built").mkdir()
    options = ["--steps", 4, "--batch.per_step", per_step, "--queue.size", 2, "--loaders.local", 2]
    train(f"{HERE}:counting", "--out", tmp_path / "run", "--job.folder", folder, *options)
    assert 4 * per_step <= len(list(folder.iterdir())) <= 4 * per_step + 2


def learning(words: str = "b a c a", held_out: str = "a"):
    def encode(batch):
        return torch.tensor([current().learned.index(word) for word in batch])

    def model(data):
        table = nn.Embedding(len(data.learned), 1)
        head = nn.Linear(1, len(data.learned), bias=False)
        head.weight = table.weight
        return nn.Sequential(table, head)

    return Job(
        model=model,
        train=words.split,
        valid=held_out.split,
        collate=encode,
        learn=lambda train: sorted(set(train)),
        loss=lambda model, ids: Loss(model(ids).square().sum(), len(ids), metrics={"id": ids.sum()}),
        derived={"twice": lambda means: 2 * means["id"]},
        predict=lambda model, data, lines: (data.learned[int(line)] for line in lines),
    )


def test_what_a_run_learned_and_its_tied_weights_travel_with_its_checkpoints(tmp_path):
    job = f"{HERE}:learning"
    train(job, "--out", tmp_path / "a", "--loaders.local", 2, ranks=2)
    train(job, "--out", tmp_path / "b", "--init", tmp_path / "a", "--job.words", "c c", "--job.held_out", "c")
    assert column(tmp_path / "b", "valid/twice") == [4]
    assert torch.equal(weights(tmp_path / "b")["0.weight"], weights(tmp_path / "b")["1.weight"])
    assert stoker("predict", tmp_path / "b", "--job", job, stdin="1\n").stdout == "b\n"
    other = stoker(
        "evaluate", tmp_path / "a", "--job", job, "--job.held_out", "b c", "--job.words", "", ranks=2
    )
    assert '"valid/id": 1.5' in other.stdout


def inspecting():
    def setup(run):
        run.say("public: " + " ".join(name for name in dir(run) if name[0] != "_"))

    return Job(model=lambda: nn.Linear(1, 1), train=lambda: range(4), step=lambda run: None, setup=setup)


def test_a_run_offers_what_its_protocol_declares_and_nothing_else(tmp_path):
    declared = sorted(name for name in {*dir(Run), *Run.__annotations__} if name[0] != "_")
    assert (
        f"public: {' '.join(declared)}\n"
        in train(f"{HERE}:inspecting", "--out", tmp_path, "--steps", 1).output
    )


class Counting(nn.Linear):
    calls = 0

    def get_extra_state(self):
        return torch.tensor(self.calls)

    def set_extra_state(self, state):
        self.calls = int(state)


def with_extra_state():
    def loss(model, batch):
        model.calls += 1
        return Loss(model.weight.sum(), 1)

    return Job(model=lambda: Counting(1, 1), train=lambda: range(64), loss=loss)


def test_a_tensor_from_get_extra_state_is_restored(tmp_path):
    for steps in 2, 5:
        train(f"{HERE}:with_extra_state", "--out", tmp_path, "--steps", steps)
    assert weights(tmp_path)["_extra_state"] == 5
