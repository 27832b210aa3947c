"""Jobs with dropout and BatchNorm, one of whose examples is wrong."""

import copy
import json
import math

import torch
from torch import nn

from loader_workers.data.shards import Shards
from trainer import Hook, Job, Loss, Stream

SIZE = 240


def row(number, bad, kind):
    x = torch.randn(4, generator=torch.Generator().manual_seed(number))
    y = x.sum().item()
    if number == bad:
        x, y = (x.fill_(math.inf), y) if kind == "inf" else (x, 1e4)
    return {"id": number, "x": x.tolist(), "y": y}


def collate(rows):
    return {key: torch.tensor([one[key] for one in rows]) for key in ("id", "x", "y")}


def write_shards(folder, bad, kind="spike"):
    for file in range(4):
        lines = (json.dumps(row(number, bad, kind)) + "\n" for number in range(file, SIZE, 4))
        (folder / f"part-{file}.jsonl").write_text("".join(lines))


def model():
    # Spectral norm's buffers change with each forward pass, and shape the next.
    first = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 16))
    return nn.Sequential(first, nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 1))


def job(bad: int = -1, kind: str = "spike", shards: str = "", sgd: bool = True, decays: bool = False):
    def loss(model, batch):
        if kind == "raises" and bad in batch["id"]:
            raise IndexError("no such class")
        print("a job may print")
        return Loss((model(batch["x"]).squeeze(1) - batch["y"]).square().sum(), len(batch["y"]))

    def halve_the_rate(run):
        run.optimizer.param_groups[0]["lr"] /= 2
        (run.out / "halved").touch()

    return Job(
        model=model,
        train=Stream(
            lambda: Shards(shards) if shards else [row(n, bad, kind) for n in range(SIZE)], drop_last=True
        ),
        collate=collate,
        loss=loss,
        optimizer=(lambda model: torch.optim.SGD(model.parameters(), 0.02, 0.5)) if sgd else None,
        hooks={"decay": Hook(halve_the_rate, every=3)} if decays else {},
        defaults={"batch.size": 4, "batch.per_step": 3, "report.every": 1, "loaders.local": 0},
    )


def with_teacher(bad: int = -1, lanes: bool = False):
    """Its own step changes weights, buffers, optimizer state and `run.state` behind the trainer's back."""

    def make():
        student = model()
        return nn.ModuleDict({"student": student, "teacher": copy.deepcopy(student).requires_grad_(False)})

    def step(run):
        def loss(model, batch):
            if lanes:
                lane, batch = batch, batch.take()
                lane.state["sum"] = lane.state.get("sum", 0) + batch["y"].sum()
            return Loss(
                (model["student"](batch["x"]).squeeze(1) - batch["y"]).square().sum(), len(batch["y"])
            )

        batches = run.lanes if lanes else [dict(batch) for batch in run.batches()]
        run.update(run.optimizer, loss, batches)
        run.optimizer.param_groups[0]["lr"] *= 0.9
        run.model["student"][3].train(run.step != 7)
        run.state["steps"] = run.state.get("steps", 0) + 1
        with torch.no_grad():
            for mine, theirs in zip(*(one.parameters() for one in run.model.values()), strict=True):
                theirs.copy_(0.9 * theirs + 0.1 * mine)
            run.model["teacher"][1].running_mean.add_(1)
        for state in run.optimizer.state.values():
            state["exp_avg"].mul_(0.5)

    return Job(
        model=make,
        train=lambda: [row(number, bad, "spike") for number in range(SIZE)],
        collate=collate,
        step=step,
        lanes=lanes,
        defaults={"batch.size": 4, "batch.per_step": 3, "report.every": 1, "loaders.local": 0},
    )
