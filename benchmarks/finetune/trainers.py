"""The candidates of the fine-tuning benchmark. Each trains as usual, but one step at a time."""

import json
import sys
import time
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.finetune.chats import LORA_RANK, MODEL
from benchmarks.harness.processes import HarnessClient
from trainer import Job, Run
from trainer.recipes.finetune import job


def stoker(data: Path, pack: bool) -> Job:
    recipe, timer = job(MODEL, data, lora_rank=LORA_RANK, pack=pack), _time_steps()

    def step(run: Run) -> None:
        assert recipe.loss
        if not run.step:
            next(timer)
        batches = run.batches()
        run.update(run.optimizer, recipe.loss, batches)
        timer.send(sum(batch.tokens for batch in batches))

    return replace(recipe, step=step, data_options=None, free_options=())


def trl(data: str, out: str, settings: dict[str, Any]) -> None:
    """`SFTTrainer` with the recipe's adapters, counting tokens as its own reports do."""
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    timer = _time_steps()

    class Timed(TrainerCallback):
        counted = 0

        def on_train_begin(self, *_: Any, **__: Any) -> None:
            next(timer)

        def on_step_end(self, *_: Any, **__: Any) -> None:
            timer.send(trainer._total_train_tokens - self.counted)
            self.counted = trainer._total_train_tokens

    trainer = SFTTrainer(
        MODEL,
        SFTConfig(out, use_cpu=True, **settings),
        train_dataset=Dataset.from_list([json.loads(line) for line in Path(data).read_text().splitlines()]),
        peft_config=LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear"),
        callbacks=[Timed()],
    )
    trainer.train()


def _time_steps() -> Generator[None, int, None]:
    """Send it each step's count of tokens, without padding. It blocks between samples."""
    harness = HarnessClient()
    while True:
        harness.next_request()
        start = time.perf_counter()
        tokens = yield
        harness.reply(rate=tokens / (time.perf_counter() - start), tokens=tokens)


if __name__ == "__main__":
    trl(sys.argv[1], sys.argv[2], json.loads(sys.argv[3]))
