"""A job's hooks on its parameters see what they would in a plain loop."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.harness import train, weights
from trainer import Job, Loss

ROWS = torch.randn(8, 3, generator=torch.Generator().manual_seed(0))


def clamp_in_place(gradient):
    gradient.clamp_(-0.1, 0.1)


def make_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3))
    model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))

    def at_first_call(layer, _):
        layer.bias.register_hook(clamp_in_place)
        once.remove()

    once = model[0].register_forward_pre_hook(at_first_call)
    model[2].weight.register_hook(lambda gradient: gradient + 0.1 * model[2].weight.detach())
    model[2].bias.register_post_accumulate_grad_hook(lambda parameter: clamp_in_place(parameter.grad))
    return model


def job():
    return Job(
        model=make_model,
        train=lambda: ROWS,
        loss=lambda model, x: Loss(F.mse_loss(model(x), x, reduction="sum"), x.numel()),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.5),
    )


def test_hooks_that_clamp_or_add_give_a_plain_loops_weights(tmp_path):
    train(f"{__name__}:job", "--out", tmp_path, "--epochs", 3, "--loaders.local", 0)
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(3):
        optimizer.zero_grad()
        F.mse_loss(model(ROWS), ROWS).backward()
        optimizer.step()
    torch.testing.assert_close(weights(tmp_path), model.state_dict())
