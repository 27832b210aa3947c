"""A job with every kind of tensor that a checkpoint's layout must handle. `format-2` was stored from it.

It has tied weights, fewer rows than ranks, frozen weights in bf16, a buffer that training changes, and a
buffer that is not saved.
"""

import torch
from torch import nn

from trainer import Job, Loss, MetaModel


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(11, 5)
        self.table = nn.Embedding(11, 5, dtype=torch.bfloat16).requires_grad_(False)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(5, 3), nn.Tanh(), nn.Linear(3, 5)) for _ in "ab")
        self.blocks[0][0].requires_grad_(False)
        self.head = nn.Linear(5, 11)
        self.head.weight = self.tokens.weight
        self.register_buffer("seen", torch.zeros(2))
        self.register_buffer("scale", torch.linspace(1, 2, 5), persistent=False)

    def forward(self, ids):
        self.seen += self.training
        x = self.tokens(ids) * self.scale + self.table(ids)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


def drawn(model):
    for name, parameter in model.named_parameters():
        yield name, 0.5 * torch.randn(parameter.shape)


def loss(model, ids):
    return Loss(nn.functional.cross_entropy(model(ids), (3 * ids + 1) % 11, reduction="sum"), len(ids))


def job():
    defaults = {"batch.size": 3, "batch.per_step": 4, "optim.lr": 0.02, "checkpoint.every": 2}
    return Job(
        model=MetaModel(Net, drawn),
        train=lambda: torch.arange(60) % 11,
        valid=lambda: torch.arange(11),
        loss=loss,
        predict=lambda model, _, lines: model(torch.tensor([*map(int, lines)])).argmax(1).tolist(),
        defaults={**defaults, "device": "cpu", "loaders.local": 0, "metrics.port": 0},
    )
