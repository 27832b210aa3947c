"""A GAN for a ring of eight Gaussians: python -m trainer.main examples.gan:job"""

import torch
from torch import nn
from torch.nn.functional import softplus

from trainer import Hook, Job, Loss, Run

NOISE, SPREAD = 8, 0.1  # the latent dimension, and each Gaussian's standard deviation
ANGLES = torch.arange(8) * torch.pi / 4
CENTRES = 2 * torch.stack([ANGLES.cos(), ANGLES.sin()], dim=1)


def ring():
    noise = torch.randn(8192, 2, generator=torch.Generator().manual_seed(0))
    return CENTRES.repeat(1024, 1) + SPREAD * noise


def mlp(inputs, width, outputs):
    return nn.Sequential(
        nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, outputs)
    )


class Gan(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.generator = mlp(NOISE, width, 2)
        self.discriminator = mlp(2, width, 1)

    def sample(self, count):
        return self.generator(torch.randn(count, NOISE, device=self.generator[0].weight.device))


def discriminator_loss(gan, real):
    fake = gan.sample(len(real)).detach()
    return Loss((softplus(-gan.discriminator(real)) + softplus(gan.discriminator(fake))).sum(), len(real))


def generator_loss(gan, real):
    return Loss(softplus(-gan.discriminator(gan.sample(len(real)))).sum(), len(real))


def step(run: Run):
    # Each update changes only its own optimizer's parameters, so nothing needs freezing.
    batches = run.batches()
    run.update(run.optimizers["discriminator"], discriminator_loss, batches)
    run.update(run.optimizers["generator"], generator_loss, batches)


def coverage(run: Run):
    """The share of samples within 3 standard deviations of a centre, and how many centres get 2% or more."""
    near = (torch.cdist(run.model.sample(4096).float().cpu(), CENTRES) < 3 * SPREAD).float().mean(0)
    return {"on_target": near.sum().item(), "modes": (near >= 0.02).sum().item()}


def job(width: int = 128, lr: float = 1e-3) -> Job:
    def optimizers(gan):
        return {
            name: torch.optim.Adam(net.parameters(), lr, (0.5, 0.99)) for name, net in gan.named_children()
        }

    return Job(
        model=lambda: Gan(width),
        train=ring,
        optimizer=optimizers,
        step=step,
        hooks={"coverage": Hook(coverage, every=1000)},
        defaults={"steps": 5000, "batch.size": 128, "optim.schedule": "linear"},
    )
