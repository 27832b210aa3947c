"""An ordinary step reads nothing from the device. These run the GPU's branches without one."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from trainer import Loss
from trainer.config.options import OptimOptions
from trainer.parallel.modes import MODES
from trainer.progress import Progress
from trainer.step.average import WeightAverage
from trainer.step.loss_scale import LossScale
from trainer.step.optimizers import step_unless
from trainer.step.schedule import Schedule
from trainer.step.update import Updater


class Fused(torch.optim.Optimizer):
    def step(self):
        self.flags.append(self.found_inf)


@pytest.mark.parametrize("parallel", ["ddp", "exact"])
def test_an_update_reads_no_value_until_the_next_one(parallel):
    """Tensors on the meta device have no values, so reading one raises."""
    meta, events = torch.device("meta"), []
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)).to(meta)

    def read_later(values):
        number = len(optimizer.flags)
        return lambda: events.append((number, len(optimizer.flags))) or [0.0] + [1.0] * (len(values) - 1)

    device = SimpleNamespace(torch=meta, seed=lambda seed: None, autocast=nullcontext, read_later=read_later)
    group = SimpleNamespace(rank=0, size=1, max_async=lambda number: lambda: number)
    optimizer = Fused(model.parameters(), {"fused": True, "lr": 0.1})
    optimizer.flags = []
    updater = Updater(
        optimizer,
        Schedule(optimizer, OptimOptions(warmup=2), Progress()),
        LossScale(True, 8, meta),
        clip=1.0,
        model=model,
        average=WeightAverage(model, 0.9, group),
        parallelism=MODES[parallel],
        device=device,
        group=group,
        timer=SimpleNamespace(enter=lambda phase: None),
    )

    def loss(model, x):
        return Loss(model(x).sum(), (x > 0).sum(), metrics={"size": x.sum()}, tallies={"rows": len(x)})

    for _ in range(3):
        updater.update(loss, [torch.empty(4, 3, device=meta)] * 2, seed=0)
    assert events == [(1, 2), (2, 3)]  # each outcome is read once the next update is queued


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_fused_optimizers_skip_on_a_flag_that_the_host_never_reads(kind):
    settings = {"lr": 0.1, "weight_decay": 0.1} | ({"momentum": 0.9} if kind is torch.optim.SGD else {})
    ours, plain = (torch.nn.Parameter(torch.ones(5)) for _ in range(2))
    fused, reference = kind([ours], fused=True, **settings), kind([plain], **settings)
    for bad in True, False, True, False:
        ours.grad, plain.grad = torch.full((5,), torch.nan if bad else 0.5), torch.full((5,), 0.5)
        step_unless(fused, torch.tensor(float(bad)))
        if not bad:
            reference.step()
        torch.testing.assert_close(ours, plain)
