"""Self-tuning networks, after Bae and Grosse's Δ-STN: the model-independent parts."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainer import Loss, Run

TRAINING_STEPS_PER_TUNING = 5
ENTROPY_WEIGHT = 0.001


class Range(NamedTuple):
    """A hyperparameter lies between 0 and `high`."""

    high: float
    start: float

    def value(self, u: Tensor) -> Tensor:
        return self.high * u.sigmoid()


class Hyperparameters(nn.Module):
    """For each hyperparameter, an unconstrained value u and the standard deviation σ of its perturbation."""

    def __init__(self, ranges: Mapping[str, Range], sigma: float = 1.0) -> None:
        super().__init__()
        self.ranges = dict(ranges)
        self.u = nn.Parameter(torch.tensor([start / high for high, start in ranges.values()]).logit())
        self.log_sigma = nn.Parameter(torch.full_like(self.u, sigma).log())

    def perturbation(self, count: int) -> Tensor:
        """The perturbation δ for `count` examples. It equals σε, but has a gradient with respect to u."""
        epsilon = torch.randn(count, len(self.u), device=self.u.device)
        return self.u - self.u.detach() + self.log_sigma.exp() * epsilon

    def values(self, delta: Tensor | float = 0.0) -> dict[str, Tensor]:
        """The hyperparameters by name, in their ranges, at u + δ."""
        columns = (self.u.detach() + delta).unbind(-1)
        return {name: span.value(u) for (name, span), u in zip(self.ranges.items(), columns, strict=True)}


class Responsive(nn.Module):
    """Wx + b + (Aδ) ⊙ (W′x) + (Bδ) ⊙ b′: a linear layer plus its response to a change of δ in u."""

    def __init__(self, inputs: int, outputs: int, hyperparameters: int) -> None:
        super().__init__()
        self.base = nn.Linear(inputs, outputs)
        self.response = nn.Linear(inputs, outputs)
        self.gates = nn.Parameter(torch.zeros(2 * outputs, hyperparameters))

    def forward(self, x: Tensor, delta: Tensor | None) -> Tensor:
        if delta is None:
            return self.base(x)
        # Detach W and b: they are trained only at δ = 0, so that they stay optimal for u itself.
        y = F.linear(x, self.base.weight.detach(), self.base.bias.detach())
        a, b = F.linear(delta, self.gates).chunk(2, dim=1)
        return y + a * F.linear(x, self.response.weight) + b * self.response.bias


def optimizers(model: Any, *, lr: float, hyper_lr: float) -> dict[str, torch.optim.Optimizer]:
    """For a model that keeps its `Hyperparameters` in `model.hyper`."""
    weights = [parameter for name, parameter in model.named_parameters() if not name.startswith("hyper.")]
    return {
        "weights": torch.optim.Adam(weights, lr, fused=True),
        "hyper": torch.optim.Adam(model.hyper.parameters(), hyper_lr),
    }


def step(
    run: Run,
    training_loss: Callable[[Any, Any], Loss],
    held_out_loss: Callable[[Any, Any, Tensor], Loss],
    warmup_epochs: int,
) -> None:
    """Update the weights on `train`. After the warm-up, every fifth step also updates u and σ on `tune`."""

    def tuning_loss(model: Any, batch: Any) -> Loss:
        loss = held_out_loss(model, batch, model.hyper.perturbation(len(batch[0])))
        entropy = model.hyper.log_sigma.sum()
        return Loss(loss.total - ENTROPY_WEIGHT * entropy * loss.count, loss.count)

    run.update(run.optimizers["weights"], training_loss, run.batches())
    if run.epoch >= warmup_epochs and (run.step + 1) % TRAINING_STEPS_PER_TUNING == 0:
        run.update(run.optimizers["hyper"], tuning_loss, run.batches("tune"))
    hyper = run.model.hyper
    sigmas = zip(hyper.ranges, hyper.log_sigma.detach().exp(), strict=True)
    run.log(**hyper.values(), **{f"{name}_sigma": sigma for name, sigma in sigmas})
