"""Runs of the fine-tuning example, which all share one import of transformers."""

import json
import random

import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoConfig, AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

from examples import finetune
from tests.examples.test_finetune import BAD_LINES
from tests.harness import reports, same_weights, stoker, train
from trainer import StokerError


def write_inputs(folder):
    """A tiny untrained GPT-2 on bytes, and texts of many lengths."""
    vocabulary = {token: n for n, token in enumerate(["<|endoftext|>", *sorted(ByteLevel.alphabet())])}
    GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder / "gpt2")
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=257, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(folder / "gpt2")
    choose = random.Random(0)
    texts = [" ".join(choose.choices(["coal", "fire", "steam"], k=choose.randint(1, 20))) for _ in range(200)]
    (folder / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def tune_and_export(folder):
    job = ("examples.finetune:job", "--job.model", folder / "gpt2", "--job.texts", folder / "texts.jsonl")
    job += ("--job.lr", 0.02, "--batch.tokens", 300, "--optim.schedule", "constant")
    for out, steps in [("resumed", 10), ("resumed", 30), ("calm", 30)]:
        train(*job, "--steps", steps, "--out", folder / out)
    before, after = (one for one in reports(folder / "calm") if "valid/perplexity" in one)

    stoker("export", folder / "calm", folder / "tuned" / "model.safetensors")
    AutoConfig.from_pretrained(folder / "gpt2").save_pretrained(folder / "tuned")
    model = AutoModelForCausalLM.from_pretrained(folder / "tuned")
    held_out = finetune.job(folder / "texts.jsonl", str(folder / "gpt2")).valid.factory()
    texts = [torch.tensor([tokens]) for tokens in held_out.tokens]
    total = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in texts)
    return {
        "resumes exactly": same_weights(folder / "resumed", folder / "calm"),
        "before": before,
        "after": after,
        "is tied": model.lm_head.weight is model.transformer.wte.weight,
        "exported loss": total / sum(ids.numel() - 1 for ids in texts),
    }


def refusal(folder, line):
    (folder / "bad.jsonl").write_text(f'{{"text": "fine"}}\n\n{line}\n')
    try:
        finetune.job(folder / "bad.jsonl", str(folder / "gpt2")).train.factory()
    except StokerError as error:
        return str(error)
    return ""


def main(folder):
    write_inputs(folder)
    return tune_and_export(folder) | {"refusals": {line: refusal(folder, line) for line in BAD_LINES}}
