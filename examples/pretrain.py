"""Pretrains a Llama on three sources, with Muon. Run this file to write a small corpus for it."""

import ast
import json
import math
import random
import sysconfig
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional as F
from transformers import LlamaConfig, LlamaForCausalLM

from loader_workers.data.shards import Shards, Tokenizer, mix
from trainer import Job, Loss

WEIGHTS = {"prose": 6, "code": 3, "math": 1}
DEFAULTS = {
    "steps": 200,
    "batch.size": 8,
    "optim.warmup": 20,
    "optim.clip": 1.0,
    "valid.every": 100,
    "report.every": 20,
}


def loss(model, batch):
    tokens, documents = batch["tokens"], batch["documents"]
    # Where the positions start again, transformers begins a new document, which sees no earlier one.
    logits = model(tokens[:, :-1], position_ids=batch["positions"][:, :-1], use_cache=False).logits
    targets = tokens[:, 1:].masked_fill(documents[:, 1:] == 0, -100)
    total = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")
    count = (targets != -100).sum()
    return Loss(total, count, tallies={"tokens": count})


def optimizers(model, lr):
    """Muon takes the blocks' matrices, and AdamW the embeddings, the output layer and the norms."""
    matrices = [one for one in model.model.layers.parameters() if one.ndim == 2]
    others = [one for one in model.parameters() if not any(one is matrix for matrix in matrices)]
    return {
        "muon": torch.optim.Muon(matrices, lr, adjust_lr_fn="match_rms_adamw"),
        "adamw": torch.optim.AdamW(others, lr, betas=(0.9, 0.95), weight_decay=0.0),
    }


def job(
    corpus: Path = Path("corpus"),
    weights: dict[str, float] = WEIGHTS,
    tokenizer: str | None = None,
    context: int = 64,
    width: int = 64,
    layers: int = 2,
    lr: float = 0.01,
) -> Job:
    """Pretrain a Llama.

    Args:
        corpus: Has a folder for each source, with `train` and `valid` folders of shards.
        weights: Each source's share of the tokens.
        tokenizer: A Hugging Face name or folder. Default: bytes.
        context: The tokens in a row.
        width: The hidden size, a multiple of 32.
        layers: Transformer blocks.
        lr: The peak learning rate of both optimizers.
    """

    def rows(source, split):
        documents = Shards(corpus / source / split, shuffle=split == "train")
        return documents.tokenize(tokenizer).pack(context + 1, overlap=True)

    def model():
        vocabulary = Tokenizer(tokenizer)
        config = LlamaConfig(
            vocab_size=vocabulary.size,
            bos_token_id=vocabulary.end,
            eos_token_id=vocabulary.end,
            max_position_embeddings=context,
            hidden_size=width,
            intermediate_size=3 * width,
            num_hidden_layers=layers,
            num_attention_heads=width // 32,
        )
        return LlamaForCausalLM(config)

    return Job(
        model=model,
        train=lambda: mix({source: rows(source, "train") for source in weights}, weights, epoch="endless"),
        valid={source: partial(rows, source, "valid") for source in weights},
        loss=loss,
        optimizer=partial(optimizers, lr=lr),
        derived={"perplexity": lambda means: math.exp(means["loss"])},
        export=lambda model, _, folder: model.save_pretrained(folder),
        free_options=["corpus"],
        defaults=DEFAULTS,
    )


def write_corpus(corpus=Path("corpus")):
    """Docstrings and functions from Python's own modules, and sums. One file of sums is kept aside."""
    prose, code, draw = [], [], random.Random(0)
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-f]*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef) and (docstring := ast.get_docstring(node)):
                prose.append(docstring)
                code.append("\n".join(map(ast.unparse, node.body[1:])))
    pairs = draw.sample([(a, b) for a in range(100) for b in range(100)], 2000)
    sums = [f"{a} + {b} = {a + b}" for a, b in pairs]
    files = {"more-math.jsonl": sums[500:]}
    for source, texts in {"prose": prose, "code": code, "math": sums[:500]}.items():
        files[f"{source}/valid/0.jsonl"] = texts[::20]
        files[f"{source}/train/0.jsonl"] = [text for at, text in enumerate(texts) if at % 20]
    for name, texts in files.items():
        (corpus / name).parent.mkdir(parents=True, exist_ok=True)
        (corpus / name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


if __name__ == "__main__":
    write_corpus()
