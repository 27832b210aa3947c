"""The contenders of the translation benchmark. Each trains as usual, but a few steps at a time."""

import sys
import time
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.harness.processes import Judge
from trainer import Job, Run
from trainer.recipes.translation import job

TURN_STEPS = 4
_FIRST_STEPS = 4


def stoker(train: Path, hidden_dropout: float) -> Job:
    recipe, turns = job(train, "de", "en", hidden_dropout=hidden_dropout), _turns()
    next(turns)

    def step(run: Run) -> None:
        assert recipe.loss
        batches = run.batches()
        run.update(run.optimizer, recipe.loss, batches)
        turns.send(sum(len(batch.labels) for batch in batches))

    return replace(recipe, step=step, data_options=None, free_options=())


def opennmt(hidden_dropout: bool) -> None:
    """`onmt_train`, counting tokens as its own reports do. It has no setting for `hidden_dropout`."""
    from onmt.bin.train import main
    from onmt.modules.position_ffn import PositionwiseFeedForward
    from onmt.trainer import Trainer

    accumulate, turns = Trainer._gradient_accumulation, _turns()
    next(turns)

    def step(trainer: Any, batches: Any, normalization: int, total: Any, report: Any) -> None:
        before = total.n_words
        accumulate(trainer, batches, normalization, total, report)
        turns.send(total.n_words - before)

    def feed_forward(block: Any, *arguments: Any, **named: Any) -> None:
        build(block, *arguments, **named)
        block.dropout_1 = torch.nn.Identity()

    build = PositionwiseFeedForward.__init__
    if not hidden_dropout:
        PositionwiseFeedForward.__init__ = feed_forward
    Trainer._gradient_accumulation = step
    main()


def _turns() -> Generator[None, int, None]:
    """Is sent each step's target tokens. Rank 0 stands still between turns, and the others wait for it."""
    for _ in range(_FIRST_STEPS):
        yield
    judge = None if dist.is_initialized() and dist.get_rank() else Judge()
    while True:
        if judge:
            judge.request()
        yield  # one step to fill the caches again
        tokens, start = torch.tensor(0), time.perf_counter()
        for _ in range(TURN_STEPS):
            tokens += yield
        if dist.is_initialized():
            dist.all_reduce(tokens)
        if judge:
            judge.answer(rate=tokens.item() / (time.perf_counter() - start))


if __name__ == "__main__":
    opennmt(hidden_dropout=sys.argv.pop(1) == "True")
