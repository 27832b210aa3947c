"""Shape completion by a generative cellular automaton, after Zhang, Choi, Kim and Kim's GCA."""

import json
from functools import partial
from pathlib import Path

import torch

from trainer import Data, Hook, Job, StokerError, Stream
from trainer.recipes.common import check_at_least, line_by_line
from trainer.recipes.grow import scores
from trainer.recipes.grow.automaton import Automaton, complete, replay
from trainer.recipes.grow.shapes import Shapes

__all__ = ["job"]


def job(
    shapes: Path | None = None,
    width: int = 8,
    radius: int = 3,
    pool_batches: int = 8,
    max_age: int = 20,
    sample_steps: int = 12,
) -> Job:
    """Complete a shape from a fragment, by growing it cell by cell.

    Args:
        shapes: An .npz file whose array `shapes` is (N, H, W), of 0 and 1. Default: generated outlines.
        width: Channels in the U-Net's first layer.
        radius: How far, in cells, a shape can grow in one transition.
        pool_batches: A replay pool is refilled when it holds fewer micro-batches than this.
        max_age: Transitions after which an unfinished shape leaves the pool.
        sample_steps: Transitions in a completion, for scores, pictures and prediction.
    """
    check_at_least(1, width=width, radius=radius, pool_batches=pool_batches)
    check_at_least(1, max_age=max_age, sample_steps=sample_steps)
    loss = partial(replay, pool_batches=pool_batches, max_age=max_age)
    return Job(
        model=lambda: Automaton(width, radius),
        train=Stream(lambda: Shapes(shapes, "train"), drop_last=True),
        valid=lambda: Shapes(shapes, "valid"),
        test=lambda: Shapes(shapes, "test"),
        learn=lambda train: train.shapes.mean(0, dtype="float32"),
        lanes=True,
        step=lambda run: run.update(run.optimizer, loss, run.lanes),
        validate=partial(scores.validate, steps=sample_steps),
        hooks={
            "test": Hook(partial(scores.test, steps=sample_steps), every=2000),
            "pictures": Hook(partial(scores.draw, steps=sample_steps), every=1000),
            "free_cache": Hook(lambda run: torch.cuda.empty_cache(), every=250),
        },
        predict=line_by_line(partial(_complete_fragment, steps=sample_steps)),
        data_options=(),
        free_options=("shapes", "sample_steps"),
        defaults={
            "steps": 4000,
            "batch.size": 16,
            "optim.lr": 4e-3,
            "optim.schedule": "cosine",
            "optim.warmup": 50,
            "valid.every": 500,
            "valid.metric": "chamfer",
            "valid.mode": "min",
            "report.every": 100,
            "checkpoint.every": 500,
            "checkpoint.keep": 1,
            "checkpoint.milestone": 2000,
        },
    )


def _complete_fragment(model: Automaton, data: Data, line: str, *, steps: int) -> str:
    """The line is a fragment's cells as JSON, [[row, column], ...], and so is its completion."""
    height, width = data.learned.shape
    fragment = torch.zeros(1, height, width, dtype=torch.bool)
    try:
        if not isinstance(cells := json.loads(line), list):
            raise ValueError("this is not a list")
        for row, column in cells:
            if not (type(row) is type(column) is int and 0 <= row < height and 0 <= column < width):
                raise ValueError(f"{[row, column]} is not a cell of the {height} x {width} grid")
            fragment[0, row, column] = True
    except (ValueError, TypeError) as error:
        raise StokerError(f"expected cells such as [[3, 4], [3, 5]]: {error}") from None
    shape = complete(model, fragment.to(model.head.weight.device), steps)
    return json.dumps(shape[0].nonzero().tolist())
