"""Chamfer distances for the automaton and its baselines, and a picture of its samples."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from trainer import Loss, Run
from trainer.recipes.grow.automaton import Automaton, complete, dilate


def chamfer(a: Tensor, b: Tensor) -> Tensor:
    """For each pair of grids, the mean distance from a cell to the other's nearest, averaged both ways."""
    diagonal = math.hypot(*a.shape[1:])
    a_to_b, b_to_a = ((_distances(y) * x).sum((1, 2)) / x.sum((1, 2)) for x, y in ((a, b), (b, a)))
    return torch.where(a.any((1, 2)) & b.any((1, 2)), (a_to_b + b_to_a) / 2, diagonal)


def _distances(cells: Tensor) -> Tensor:
    """Each cell's distance to the nearest occupied one. Squared distances separate by axis."""
    squared = torch.where(cells, 0.0, math.inf)
    for _ in range(2):
        positions = torch.arange(squared.shape[2], device=cells.device)
        squared = (squared[:, :, None] + (positions[:, None] - positions).square()).amin(3).mT
    return squared.sqrt()


def validate(run: Run, *, steps: int) -> dict[str, float]:
    def score(model: Automaton, batch: list[Tensor]) -> Loss:
        fragment, target = batch
        return Loss(chamfer(complete(model, fragment, steps), target).sum(), len(target))

    return {"chamfer": run.evaluate("valid", score)["loss"]}


def test(run: Run, *, steps: int) -> dict[str, float]:
    """Chamfer distances on the test set. Each baseline is tuned on that set, so its score is optimistic."""
    mean = torch.as_tensor(run.data.learned, device=run.device)
    means = run.evaluate("test", partial(_compare, mean=mean, steps=steps))

    def best(baseline: str) -> float:
        return min(value for name, value in means.items() if name.startswith(baseline))

    baselines = {f"chamfer_{name}": best(name) for name in ("input", "dilation", "mean_shape")}
    return {"chamfer": means["loss"], **baselines, "diversity": means["diversity"]}


def _compare(model: Automaton, batch: list[Tensor], *, mean: Tensor, steps: int) -> Loss:
    fragment, target = batch
    baselines = {"input": fragment}
    baselines |= {f"dilation_{radius}": dilate(fragment, radius) for radius in range(1, max(mean.shape) // 2)}
    baselines |= {f"mean_shape_{n}": (mean > mean.max() * n / 20).expand_as(target) for n in range(20)}
    metrics = {name: chamfer(prediction, target).sum() for name, prediction in baselines.items()}
    first, second = complete(model, fragment, steps), complete(model, fragment, steps)
    metrics["diversity"] = chamfer(first, second).sum()
    return Loss(chamfer(first, target).sum(), len(target), metrics)


def draw(run: Run, *, steps: int) -> None:
    """A column for each shape: its fragment, three samples, and the target."""

    def columns(model: Automaton, batch: list[Tensor]) -> Tensor:
        fragment, target = (grids[:12] for grids in batch)
        rows = [fragment, *(complete(model, fragment, steps) for _ in range(3)), target]
        tiles = F.pad(torch.where(torch.stack(rows), 0, 255), (1, 1, 1, 1), value=200)
        return tiles.permute(0, 2, 1, 3).flatten(2).flatten(0, 1).to(torch.uint8)

    run.picture("samples", run.collect("valid", columns, limit=1)[0])
