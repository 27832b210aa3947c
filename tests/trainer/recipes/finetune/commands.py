"""The runs that test_runs.py looks at. They are forked from one process, since importing takes seconds."""

import json
import multiprocessing
import os
import shutil
from pathlib import Path

import torch

from tests import harness
from tests.harness import stoker, train
from tests.trainer.recipes.finetune.tiny import WORDS, chat, chats, save_model, write_rows
from trainer.recipes.finetune import job

ROWS, VALID = chats(16), chats(4, seed=1)
STEPS, RATE = 4, 0.01
PAIRS = [{"prompt": german, "chosen": english, "rejected": german} for german, english in WORDS.items()]
PAIRS[0] |= {key: chat(PAIRS[0]["prompt"], PAIRS[0][key]) for key in ("chosen", "rejected")}  # whole chats
QUICK = ["--device", "cpu", "--loaders.local", 0]


def run_all(words):
    root = Path(words[0])
    multiprocessing.set_start_method("fork", force=True)  # this process has inherited the harness's
    harness.fork_from_here()
    os.environ["XDG_CACHE_HOME"] = str(root / "cache")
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
    results |= on_other_data(root, model) | of_other_models(root, data)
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


def on_other_data(root, model):
    lines = [json.dumps(row) for row in chats(300)]
    lines[2], lines[139], lines[280] = "{", '{"words": "a"}', json.dumps(ROWS[0] | {"tools": [{"name": "a"}]})
    (root / "flawed.jsonl").write_text("\n".join(lines))
    flawed = ["finetune", "--job.model", model, "--job.data", root / "flawed.jsonl", "--device", "cpu"]
    first, second = write_rows(root / "1.jsonl", chats(40)), write_rows(root / "2.jsonl", chats(9, seed=2))
    growing = ["finetune", "--job.model", model, *QUICK, "--job.held_out", 0.2, "--out", root / "amended"]
    growing += ["--optim.schedule", "constant"]
    more = ["--job.data", f"[{first}, {second}]", "--batch.tokens", 96, "--epochs", 1, "--amend", "more"]
    pairs = ["--job.model", model, "--job.data", write_rows(root / "pairs.jsonl", PAIRS), *QUICK]
    pairs += ["--steps", 8, "--optim.lr", 0.01, "--report.every", 1, "--out", root / "dpo"]
    return {
        "refused": train(*flawed, "--loaders.local", 2, "--batch.size", 4, "--out", root / "no", check=False),
        "skipped": train(*flawed, "--loaders.skip_examples", 3, "--out", root / "skipped", ranks=2),
        "growing": train(*growing, "--job.data", first, "--batch.tokens", 64, "--steps", 3),
        "amended": train(*growing, *more),
        "dpo": train("examples.dpo:job", *pairs),
    }


def of_other_models(root, data):
    experts = {"num_local_experts": 3, "output_router_logits": True, "router_aux_loss_coef": 0.1}
    mixture = save_model(root / "mixture", "mixtral", dtype=torch.bfloat16, **experts)
    common = ["finetune", *QUICK, "--steps", 1, "--batch.size", len(ROWS)]
    new = [{"prompt": "eins", "completion": "<new>one"}]
    grown = ["--job.model", save_model(root / "untied"), "--job.data", write_rows(root / "new.jsonl", new)]
    grown += ["--job.added_tokens", "[<new>]", "--job.lora_rank", 2, "--optim.lr", RATE]
    return {
        "mixed": train(*common, "--job.model", mixture, "--job.data", data, "--out", root / "mixed"),
        "mixed answers": stoker("predict", root / "mixed", "--job.new_tokens", 3, stdin="eins\n"),
        "bf16": stoker("export", root / "mixed", "--to", root / "bf16"),
        "fp32": stoker("export", root / "mixed", "--to", root / "fp32", "--job.export_dtype", "fp32"),
        "grown": train(*common, *grown, "--out", root / "grown"),
        "grown adapter": stoker("export", root / "grown", "--to", root / "grown-adapter"),
        "grown model": stoker("export", root / "grown", "--to", root / "grown-model", "--job.merge", True),
    }
