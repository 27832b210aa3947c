"""Fine-tune a Hugging Face language model on lines of {"text": "..."}.

python -m trainer.main examples.finetune:job --job.texts texts.jsonl --batch.tokens 2048
"""

import functools
import json
import math
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

from loader_workers.data.arrays import fingerprint
from loader_workers.data.text import read_lines
from trainer import Job, Loss, StokerError, Stream

HELD_OUT_EVERY = 20


class Texts:
    def __init__(self, path, tokenizer, max_length, held_out):
        self.tokens = []
        for number, line in enumerate(read_lines(path), 1):
            if line.strip() and (number % HELD_OUT_EVERY == 1) == held_out:
                text = tokenizer.bos_token + parse(line, f"{path}, line {number}")
                self.tokens.append(tokenizer(text, truncation=True, max_length=max_length)["input_ids"])

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        return {"input_ids": self.tokens[index]}

    def lengths(self):
        return [len(tokens) for tokens in self.tokens]

    def fingerprint(self):
        return fingerprint(*map(np.array, self.tokens))


def parse(line, where):
    try:
        text = json.loads(line)["text"]
    except (ValueError, KeyError, TypeError):
        text = None
    if not text or not isinstance(text, str):
        raise StokerError(f'{where}: expected an object such as {{"text": "Some words."}}')
    return text


def loss(model, batch):
    count = (batch["labels"][:, 1:] != -100).sum()
    # transformers divides by num_items_in_batch, and the trainer wants the sum.
    return Loss(model(**batch, num_items_in_batch=1).loss, count, tallies={"tokens": count})


def job(
    texts: Path = Path("texts.jsonl"),
    model: str = "distilbert/distilgpt2",
    max_length: int = 256,
    lr: float = 1e-4,
    weight_decay: float = 0.01,
) -> Job:
    """Fine-tune a causal language model.

    Args:
        texts: A JSONL file. Every twentieth line is held out.
        model: A name on the Hugging Face Hub, or a folder.
        max_length: Longer texts are cut to this many tokens.
        lr: AdamW's peak learning rate.
        weight_decay: For matrices only; biases and norms get none.
    """

    @functools.cache
    def tokenizer():
        loaded = AutoTokenizer.from_pretrained(model)
        loaded.pad_token = loaded.pad_token or loaded.eos_token
        return loaded

    def stream(held_out):
        return Stream(lambda: Texts(texts, tokenizer(), max_length, held_out), lengths=Texts.lengths)

    def optimizer(network):
        groups = [
            {"params": [p for p in network.parameters() if p.ndim >= 2], "weight_decay": weight_decay},
            {"params": [p for p in network.parameters() if p.ndim < 2], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, lr, fused=True)

    return Job(
        model=lambda: AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
        train=stream(held_out=False),
        valid=stream(held_out=True),
        collate=lambda examples: DataCollatorForLanguageModeling(tokenizer(), mlm=False)(examples),
        loss=loss,
        optimizer=optimizer,
        derived={"perplexity": lambda means: math.exp(means["loss"])},
        data_options=["model", "max_length"],
        free_options=["texts"],
        defaults={
            "epochs": 1,
            "batch.tokens": 2048,
            "optim.schedule": "linear",
            "optim.clip": 1.0,
            "valid.at_start": True,
        },
    )
