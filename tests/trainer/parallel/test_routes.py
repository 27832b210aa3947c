"""Ranks that do different things in a step: other routes under fsdp."""

import os

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.harness import weights
from tests.jobs.editable import pairs, refusal, squares, train
from trainer import Loss


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=0.1)


class Experts(nn.ModuleList):
    def __init__(self):
        super().__init__(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x, choice):
        return self[choice](x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = Experts()

    def forward(self, x, choice):
        if "reentrant" in os.environ["ROUTE"]:
            return checkpoint(self.experts, x, choice, use_reentrant=True)
        return self.experts(x, choice)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.blocks, self.heads = nn.Linear(4, 4), nn.ModuleList([Block(), Block()]), Experts()

    def forward(self, x):
        route, choice, x = os.environ["ROUTE"], int(x[0, 0] > 0), self.first(x)
        for block in self.blocks[choice * (route == "skipped block") :]:
            x = block(x, choice * ("experts" in route)).tanh()
        if route == "unused output":
            return [head(x) for head in self.heads][choice]
        return self.heads(x, choice * (route == "heads"))


def routed(lr):
    return {"model": Routed, "optimizer": sgd, "valid": lambda: pairs(40)}


@pytest.mark.parametrize(
    ("route", "stays_sharded"),
    [
        ("heads", False),
        ("skipped block", False),
        ("unused output", False),
        ("experts", True),
        ("reentrant", True),
    ],
)
def test_fsdp_gives_the_weights_of_one_process(tmp_path, route, stays_sharded):
    words, env = ["--steps", 8, "--batch.per_step", 3, "--valid.every", 3], {"ROUTE": route}
    train(routed, tmp_path / "one", *words, env=env)
    output = train(routed, tmp_path / "fsdp", *words, "--parallel", "fsdp", ranks=2, env=env).output
    torch.testing.assert_close(weights(tmp_path / "fsdp"), weights(tmp_path / "one"), rtol=0, atol=1e-6)
    assert output.count("each holds the whole model") == (not stays_sharded)


def adafactor(lr):
    return {"optimizer": lambda model: torch.optim.Adafactor(model.parameters())}


def two_types(lr):
    return {"model": lambda: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4).double())}


def penalised(lr):
    def loss(model, batch):
        penalty = model.heads[0].bias.square().sum()
        return Loss(squares(model, batch).total + penalty, 8)

    return {"model": Routed, "loss": loss}


def channels_last(lr):
    return {"model": lambda: nn.Conv2d(4, 4, 3).to(memory_format=torch.channels_last)}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (routed, "pass use_reentrant=False"),
        (adafactor, "does not support Adafactor"),
        (two_types, "cannot shard 0.weight and 1.weight together"),
        (penalised, "a loss that reads sharded parameters"),
        (channels_last, "cannot shard weight, which is not contiguous"),
    ],
)
def test_what_fsdp_cannot_do_is_refused_by_name(tmp_path, edit, message):
    assert message in refusal(
        edit, tmp_path, "--parallel", "fsdp", ranks=2, env={"ROUTE": "reentrant experts"}
    )
