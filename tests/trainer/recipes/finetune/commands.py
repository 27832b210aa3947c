"""The runs that test_runs.py looks at. They are forked from one process, since importing takes seconds."""

import json
import multiprocessing
import shutil
from pathlib import Path

from tests import harness
from tests.harness import stoker, train
from tests.trainer.recipes.finetune.tiny import chats, save_model, write_rows
from trainer.recipes.finetune import job

ROWS, VALID = chats(16), chats(4, seed=1)
STEPS, RATE = 4, 0.01


def run_all(words):
    root = Path(words[0])
    multiprocessing.set_start_method("fork", force=True)  # this process has inherited the harness's
    harness.fork_from_here()
    model = shutil.copytree(save_model(root / "base", tie_word_embeddings=True), root / "model")
    data = write_rows(root / "train.jsonl", ROWS)
    job(str(model), data)  # imports the rest

    common = ["--job.model", model, "--job.data", data, "--steps", STEPS, "--optim.lr", RATE]
    common += ["--optim.schedule", "constant", "--optim.eps", 1e-4, "--device", "cpu", "--loaders.local", 0]
    whole = ["finetune", *common, "--batch.size", len(ROWS) // 2, "--batch.per_step", 2]  # all rows in a step
    lora = [*whole, "--job.lora_rank", 2, "--job.pack", True, "--job.activation_checkpointing", True]
    noisy = ["finetune", *common, "--job.lora_rank", 2, "--job.lora_dropout", 0.1, "--job.base_dtype", "bf16"]
    noisy += ["--batch.tokens", 64, "--batch.per_step", 2, "--parallel", "exact", "--checkpoint.every", 2]
    noisy += ["--job.valid", write_rows(root / "valid.jsonl", VALID), "--job.max_length", 24]

    def export(run, to, *options):
        return stoker("export", root / run, "--to", root / to, *options)

    results = {
        "full": train(*whole, "--parallel", "fsdp", "--out", root / "full", ranks=2),
        "lora": train(*lora, "--out", root / "lora"),
        "sharded": train(*lora, "--parallel", "fsdp", "--out", root / "sharded", ranks=2),
        "noisy": train(*noisy, "--out", root / "noisy", ranks=2),
    }
    shutil.rmtree(model)
    middle = ["--resume", root / "noisy/checkpoints/step-00000002", "--loaders.local", 1]
    results |= {
        "resumed": train(*noisy, *middle, "--out", root / "resumed"),
        "full export": export("full", "full-export"),
        "adapter": export("sharded", "adapter"),
        "merged": export("lora", "merged", "--job.merge", True),
        "other model": stoker("predict", root / "full", "--job.model", root / "base", check=False),
    }
    outputs = {name: result.output for name, result in results.items()}
    outputs["answers"] = stoker(
        "predict", root / "full", "--job.new_tokens", 6, stdin="eins\n\nzwei\n"
    ).stdout
    (root / "outputs.json").write_text(json.dumps(outputs))
