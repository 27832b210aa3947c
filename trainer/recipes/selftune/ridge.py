"""Ridge regression, whose best penalty is known exactly: a check on the method."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.utils.data import TensorDataset

from trainer import Job, Loss, Run, StokerError
from trainer.recipes.selftune import method

EXAMPLES, FEATURES, HIGHEST_PENALTY = 64, 16, 20.0


def problem(split: int) -> TensorDataset:
    """Whitened inputs and noisy targets, both centred, so that the best bias is zero."""
    true_weights = torch.randn(FEATURES, generator=torch.Generator().manual_seed(0)) / FEATURES**0.5
    generator = torch.Generator().manual_seed(1 + split)
    x = torch.randn(EXAMPLES, FEATURES, generator=generator)
    x = torch.linalg.qr(x - x.mean(0)).Q * EXAMPLES**0.5
    y = x @ true_weights + 2 * torch.randn(EXAMPLES, generator=generator)
    return TensorDataset(x, y - y.mean())


def best_penalty(train: TensorDataset) -> float:
    """The λ that brings the ridge weights, a / (1 + λ), closest to b, the validation set's optimum."""
    a, b = (x.T @ y / len(y) for x, y in (train.tensors, problem(1).tensors))
    return float(a @ a / (a @ b) - 1)


class Ridge(nn.Module):
    def __init__(self, start: float) -> None:
        super().__init__()
        self.hyper = method.Hyperparameters({"penalty": method.Range(HIGHEST_PENALTY, start)})
        self.layer = method.Responsive(FEATURES, 1, hyperparameters=1)


def held_out_loss(model: Ridge, batch: Sequence[Tensor], delta: Tensor | None = None) -> Loss:
    x, y = batch
    return Loss((model.layer(x, delta)[:, 0] - y).square().sum(), len(y))


def training_loss(model: Ridge, batch: Sequence[Tensor]) -> Loss:
    # Each example is seen at δ and at -δ, which cancels most of the noise in the response's gradient.
    delta = model.hyper.perturbation(len(batch[0])).detach()
    delta = torch.cat([delta, -delta])
    batch = [torch.cat([column, column]) for column in batch]
    centre = model.layer.base.weight
    # Each example has its own δ, and so its own weights to penalise.
    perturbed = centre.detach() + delta * model.layer.gates[0] * model.layer.response.weight
    total = held_out_loss(model, batch).total + held_out_loss(model, batch, delta).total
    total += len(delta) * model.hyper.values()["penalty"] * centre.square().sum()
    total += (model.hyper.values(delta)["penalty"] * perturbed.square().sum(1)).sum()
    return Loss(total, len(delta))


def validate(run: Run) -> dict[str, float]:
    penalty = float(run.model.hyper.values()["penalty"])
    return {**run.evaluate("valid"), "penalty": penalty, "best_penalty": run.data.learned}


def job(start: float = 0.1) -> Job:
    """Find the best penalty of a ridge regression.

    Args:
        start: The penalty to start from.
    """
    if not 0 < start < HIGHEST_PENALTY:
        raise StokerError(f"--job.start must lie between 0 and {HIGHEST_PENALTY}, not {start}")
    return Job(
        model=lambda: Ridge(start),
        train=lambda: problem(0),
        valid=lambda: problem(1),
        streams={"tune": lambda: problem(1)},
        learn=best_penalty,
        optimizer=partial(method.optimizers, lr=0.02, hyper_lr=0.05),
        scheduler=lambda optimizer, steps: CosineAnnealingLR(optimizer, steps),
        step=lambda run: method.step(run, training_loss, held_out_loss, warmup_epochs=50),
        loss=held_out_loss,
        validate=validate,
        data_options=(),
        defaults={
            "steps": 1500,
            "batch.size": EXAMPLES,
            "valid.every": 250,
            "report.every": 250,
        },
    )
