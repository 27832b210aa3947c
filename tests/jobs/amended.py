"""Jobs whose data a test changes between starts, through `spec.json`. They note what each step trains on."""

import json
import os
import random
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import ConcatDataset, Dataset, IterableDataset

from loader_workers import InOrder, Mix, Replacement, Stream
from tests.amended_data import pipeline, targets
from tests.jobs.fragile import reach
from trainer import Job, Loss

DEFAULTS = {"device": "cpu", "batch.size": 3, "optim.lr": 0.01, "report.every": 1, "loaders.local": 0}


def _job(train, values_of, **rest):
    runs = []

    def loss(model, batch):
        values = values_of(batch)
        if model.training:
            reach(f"step-{runs[0].step + 1}")
            with open("taken", "a") as file:
                file.write(json.dumps([runs[0].step, runs[0].epoch, values]) + "\n")
        x = torch.tensor(values, dtype=torch.float32)[:, None].sin()
        x = x + batch["noise"].sum().float() if isinstance(batch, dict) else x
        return Loss((model(x) - x.cos()).square().sum(), len(x), tallies={"tokens": len(x)})

    model = lambda: nn.Sequential(nn.Linear(1, 8), nn.Dropout(0.1), nn.Tanh(), nn.Linear(8, 1))  # noqa: E731
    return Job(model=model, train=train, loss=loss, setup=runs.append, defaults=DEFAULTS, **rest)


def _spec():
    return json.loads(Path(os.environ.get("SPEC", "spec.json")).read_text())


def shards(lockstep: bool = False):
    """On `tests.amended_data.pipeline`. The spec's `unseen` drops a row in a way that no hash shows."""
    spec = _spec()

    def keeps(row):
        reach("read-train")
        row["noise"] = random.random()
        return _spec().get("unseen") not in row["tokens"]

    def values_of(batch):
        return targets(spec, batch["tokens"], batch["documents"])

    valid = (lambda: pipeline(_spec()["valid"])) if "valid" in spec else None
    return _job(lambda: pipeline(_spec()).filter(keeps), values_of, valid=valid, lockstep=lockstep)


class Numbers(Dataset):
    def __init__(self, first, count):
        self.values = range(first, first + count)

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return self.values[index]


class Foreign(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(random.sample(range(self.count), self.count))


def numbers(lockstep: bool = False, lanes: bool = False, count: int = 0):
    """Part `p` of the spec's `parts` has the numbers from 1000 `p`. With `count`, it is a foreign stream."""
    spec = _spec()
    samplers = {"in order": InOrder(), "replacement": Replacement(), "shuffle": None}
    sampler = Mix(spec["weights"]) if "weights" in spec else samplers[spec.get("sampler", "shuffle")]
    parts = [Numbers(1000 * part + spec.get("shift", 0), size) for part, size in enumerate(spec["parts"])]

    def lengths(dataset):
        return [1 + dataset[at] % 5 for at in range(len(dataset))]

    def step_with_lanes(run):
        run.update(run.optimizer, lambda model, lane: job.loss(model, lane.take()), run.lanes)

    train = Stream(lambda: ConcatDataset(parts), sampler=sampler, lengths=lengths)
    job = _job(
        (lambda: Foreign(count)) if count else train,
        torch.Tensor.tolist,
        valid=(lambda: Numbers(0, spec["valid"])) if "valid" in spec else None,
        lockstep=lockstep,
        **({"lanes": True, "step": step_with_lanes} if lanes else {}),
    )
    return job
