"""A job whose batches and state are dataclasses that hold sparse tensors."""

import os
from dataclasses import dataclass, make_dataclass

import torch
from torch import nn

from trainer import Job, Loss, Stream


@dataclass(frozen=True, slots=True)
class Graph:
    edges: torch.Tensor
    x: torch.Tensor
    y: torch.Tensor


def collate(ids):
    x = torch.tensor([[i / 10, 1.0] for i in ids])
    edges = torch.ones(len(ids), len(ids)).triu()
    return Graph(edges.to_sparse_csr(), x, edges @ x.sum(1) + float(os.environ.get("SHIFT", 0)))


def loss(model, batch):
    assert type(batch) is Graph and batch.edges.layout == torch.sparse_csr
    return Loss((model(batch.edges @ batch.x).squeeze(1) - batch.y).square().sum(), len(batch.y))


def setup(run):
    # Defined only now, after the checkpoint was opened. The variables stand for edits to this file.
    kind = make_dataclass(os.environ.get("CLASS", "Visits"), [os.environ.get("FIELD", "counts")])
    run.state["visits"] = kind(torch.zeros(8, 8).to_sparse_csr())
    run.visits_class = kind


def step(run):
    visits = run.state["visits"]
    assert type(visits) is run.visits_class
    counts = next(iter(vars(visits).values()))
    counts += torch.eye(8).roll(run.step, 0).to_sparse_csr()
    weight = counts.values().sum() / 8

    def weighted(model, batch):
        plain = loss(model, batch)
        return Loss(plain.total / weight, plain.count)

    run.update(run.optimizer, weighted, run.batches())


def job():
    return Job(
        model=lambda: nn.Linear(2, 1),
        train=Stream(lambda: range(22), collate),
        loss=loss,
        setup=setup,
        step=step,
        predict=lambda model, data, lines: lines,
        defaults={"batch.size": 4},
    )
