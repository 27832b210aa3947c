"""One job with all that a graph could get wrong, and `trait`s that each add a habit of real code."""

import os
import random
from dataclasses import replace

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainer import Hook, Job, Loss, Stream

CALLS = 0
POISONED = 37


class Points:
    def __init__(self):
        self.x = torch.randn(90, 8, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        return self.x[i], self.x[i].sum().tanh() / (i != POISONED)


class Net(nn.Module):
    passes = 0

    def __init__(self, trait):
        super().__init__()
        self.trait, self.calls, self.hidden, self.table = trait, 0, None, torch.empty(0)
        self.body = nn.Sequential(nn.Linear(8, 32, bias=False), nn.BatchNorm1d(32), nn.Tanh())
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(32, 1))
        self.spare = nn.Linear(32, 32)
        self.register_buffer("unsaved", torch.zeros(()), persistent=False)
        self.register_buffer("mean", torch.zeros(32))

    def forward(self, x, use_spare):
        h, trait = self.body(x), self.trait
        if use_spare:
            h = self.spare(h)
        if trait == "unsaved_buffer":
            h = h + 0.01 * self.unsaved.data.add_(1)
        if trait == "stash":
            self.stash = h.square().mean()
            h = h + self.stash
        if trait == "cache":
            if len(self.table) < len(x):
                self.table = torch.full((len(x),), len(x) / 10, device=x.device)
            h = h * self.table[: len(x), None]
        if trait == "counter":
            self.calls += 1
        if trait == "class":
            Net.passes += 1
        if trait == "carried":
            self.hidden = (h.mean(0) if self.hidden is None else h.mean(0) + self.hidden).detach()
        if trait == "new_buffer":
            self.mean = 0.9 * self.mean + 0.1 * h.detach().mean(0)
        if trait == "checkpoint":
            return checkpoint(self.head, h, use_reentrant=False).squeeze(1)
        return self.head(h).squeeze(1)


class Rebinding(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data = parameter.data * 0.99


OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.01, momentum=0.9, fused=True),
    "adam": lambda parameters: torch.optim.Adam(parameters, 0.01, eps=1e-3, fused=True),
    "rmsprop": lambda parameters: torch.optim.RMSprop(parameters, 0.001, eps=1e-3),
    "rebinding": Rebinding,
}


def make_optimizers(names, model):
    """With `adam+sgd`, the two take turns with the parameters."""
    names, parameters = names.split("+"), list(model.parameters())
    return [OPTIMIZERS[name](parameters[at :: len(names)]) for at, name in enumerate(names)]


def job(trait: str = "", optimizer: str = "adam", one_cycle: bool = False, validates: bool = True):
    """Each call of its loss writes a byte to the file that CALLS names."""
    runs, seen = [], {"calls": 0}

    def collate(examples):
        x, y = map(torch.stack, zip(*examples, strict=True))
        rows = random.randint(2, 6 if trait == "cache" else 30) if trait in ("ragged", "cache") else len(x)
        if trait == "cache" and random.random() < 0.9:
            rows = 2
        x, y = x.repeat(8, 1)[:rows], y.repeat(8)[:rows]
        return {
            "x": x,
            "y": y,
            "spare": bool(x[0, 0] > 0),
            "scale": np.array([1.0, 0.5])[[int(x[0, 1] > 0.5)]],
        }

    def loss(model, batch):
        global CALLS
        if "CALLS" in os.environ and model.training:
            with open(os.environ["CALLS"], "a") as file:
                file.write(".")
        errors = model(batch["x"], batch["spare"]).float() - batch["y"]
        total = errors.square().sum() * float(batch["scale"][0]) * runs[0].state["weight"]
        if trait == "item":
            total = total / errors.abs().max().item()
        if trait in ("random", "numpy"):
            total = total * (1 + 0 * (random if trait == "random" else np.random).random())
        if trait == "step":
            total = total * min(1, runs[0].step / 1000)
        if trait == "log":
            runs[0].log(total=total.detach())
        if trait == "closure":
            seen["calls"] += 1
        if trait == "global":
            CALLS += 1
        if trait == "rate":
            total = total * runs[0].optimizer.param_groups[0]["lr"]
        if trait == "late_rate":
            total = total * (1 if runs[0].optimizer.param_groups[0]["lr"] < 0.005 else 2)
        if trait == "step_10":
            total = total * (1 + (runs[0].optimizer.param_groups[0]["lr"] > 0.0021))
        return Loss(total, len(errors), {"close": (errors.abs() < 0.5).sum()}, {"rows": len(errors)})

    def setup(run):
        runs.append(run)
        run.state["weight"] = 1.0

    def anneal(run):
        run.state["weight"] *= 0.5
        run.model.head[0].p = 0.4

    def scheduler(optimizer, horizon):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=horizon)

    return Job(
        model=lambda: Net(trait),
        train=Stream(Points, collate=collate),
        valid=Stream(lambda: [Points()[i] for i in range(8)], collate=collate) if validates else None,
        loss=loss,
        setup=setup,
        optimizer=lambda model: make_optimizers(optimizer, model),
        scheduler=scheduler if one_cycle else None,
        hooks={"anneal": Hook(anneal, every=20)} if trait == "hook" else {},
        defaults={"batch.size": 4, "report.every": 10},
    )


def compilable():
    def loss(model, batch):
        return Loss((model(batch[0], True).float() - batch[1]).square().sum(), len(batch[0]))

    return replace(job(), loss=loss, train=Stream(Points, drop_last=True), valid=None)


def own_step():
    return replace(job(), step=lambda run: None)
