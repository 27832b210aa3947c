"""The candidates of the translation benchmark. Each trains as usual, but a few steps at a time."""

import sys
import time
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.harness.processes import HarnessClient
from trainer import Job, Run
from trainer.recipes.translation import job

SAMPLE_STEPS = 4
_WARMUP_STEPS = 4


def stoker(train: Path, hidden_dropout: float) -> Job:
    recipe, timer = job(train, "de", "en", hidden_dropout=hidden_dropout), _time_steps()
    next(timer)

    def step(run: Run) -> None:
        assert recipe.loss
        batches = run.batches()
        run.update(run.optimizer, recipe.loss, batches)
        timer.send(sum(len(batch.labels) for batch in batches))

    return replace(recipe, step=step, data_options=None, free_options=())


def opennmt(hidden_dropout: bool) -> None:
    """`onmt_train`, counting tokens as its own reports do. It has no setting for `hidden_dropout`."""
    from onmt.bin.train import main
    from onmt.modules.position_ffn import PositionwiseFeedForward
    from onmt.trainer import Trainer

    accumulate, timer = Trainer._gradient_accumulation, _time_steps()
    next(timer)

    def step(trainer: Any, batches: Any, normalization: int, total: Any, report: Any) -> None:
        before = total.n_words
        accumulate(trainer, batches, normalization, total, report)
        timer.send(total.n_words - before)

    def feed_forward(block: Any, *arguments: Any, **named: Any) -> None:
        build(block, *arguments, **named)
        block.dropout_1 = torch.nn.Identity()

    build = PositionwiseFeedForward.__init__
    if not hidden_dropout:
        PositionwiseFeedForward.__init__ = feed_forward
    Trainer._gradient_accumulation = step
    main()


def _time_steps() -> Generator[None, int, None]:
    """Send it each step's count of target tokens. Rank 0 blocks between samples; the others wait for it."""
    for _ in range(_WARMUP_STEPS):
        yield
    harness = None if dist.is_initialized() and dist.get_rank() else HarnessClient()
    while True:
        if harness:
            harness.next_request()
        yield  # one untimed step, to warm the caches
        tokens, start = torch.tensor(0), time.perf_counter()
        for _ in range(SAMPLE_STEPS):
            tokens += yield
        if dist.is_initialized():
            dist.all_reduce(tokens)
        if harness:
            harness.reply(rate=tokens.item() / (time.perf_counter() - start))


if __name__ == "__main__":
    opennmt(hidden_dropout=sys.argv.pop(1) == "True")
