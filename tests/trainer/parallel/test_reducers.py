"""Gradients that autograd hands over in unusual forms, through every way of summing them."""

import pytest
import torch
from torch import nn

from loader_workers import InOrder
from tests.harness import train, weights
from trainer import Job, Loss, Stream
from trainer.parallel import buckets
from trainer.ranks import group

STEPS, PER_STEP, POISONED, CLIP = 6, 4, 9, 5.0


class Withholding(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, bias: x + bias)
    backward = staticmethod(lambda ctx, gradient: (gradient, None))


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.rare = (nn.Parameter(torch.linspace(0, n, 6)) for n in (1, 2, 3))
        self.withheld = nn.Parameter(torch.ones(3))
        self.table = nn.Embedding.from_pretrained(torch.ones(5, 3), freeze=False, sparse=True)

    def forward(self, i):
        # Autograd gives `left` and `right` the same memory, and `table` a sparse gradient.
        x = (self.left.view(2, 3) + self.right.view(2, 3)) * self.table(i % 5)
        if i % 7 == 1:  # in some steps on one rank, and in others on none
            x = x * self.rare.view(2, 3)
        return Withholding.apply(x, self.withheld).sin().sum()


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=0.1)


def job(bucket_bytes: int = buckets.BUCKET_BYTES, few_ranks: int = group.MAX_DIRECT_RANKS):
    buckets.BUCKET_BYTES, group.MAX_DIRECT_RANKS = bucket_bytes, few_ranks
    return Job(
        model=Awkward,
        train=Stream(lambda: range(STEPS * PER_STEP), sampler=InOrder()),
        loss=lambda model, i: Loss(model(i) * (torch.nan if i == POISONED else 1), 1),
        optimizer=sgd,
        defaults={"steps": STEPS, "batch.size": 1, "batch.per_step": PER_STEP, "optim.clip": CLIP},
    )


def by_hand():
    model = Awkward()
    optimizer, parameters = sgd(model), list(model.parameters())
    for ids in torch.arange(STEPS * PER_STEP).view(STEPS, PER_STEP, 1):
        if POISONED not in ids:
            gradients = torch.autograd.grad(sum(map(model, ids)), parameters, allow_unused=True)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = None if gradient is None else gradient.to_dense() / PER_STEP
            nn.utils.clip_grad_norm_(parameters, CLIP)
            optimizer.step()
    return dict(model.state_dict())


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        pytest.param(1, [], id="alone"),
        pytest.param(3, [], id="exchanged"),
        pytest.param(3, ["--job.few_ranks", 2], id="one bucket"),
        pytest.param(3, ["--job.bucket_bytes", 1], id="overlapped"),
        pytest.param(1, ["--parallel", "exact"], id="exact alone"),
        pytest.param(3, ["--parallel", "exact"], id="exact"),
    ],
)
def test_shared_sparse_missing_and_poisoned_gradients_give_the_right_weights(tmp_path, ranks, options):
    train(f"{__name__}:job", "--out", tmp_path, *options, ranks=ranks)
    torch.testing.assert_close(weights(tmp_path), by_hand(), rtol=0, atol=1e-5)
