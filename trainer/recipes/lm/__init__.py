"""A next-token language model: a GPT on the bytes of text, or on a file of token ids."""

import functools
import math
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from loader_workers.data.tokens import Tokens, Windows, files_under, read_ids, read_text
from trainer import Data, Job, Loss, StokerError, Stream
from trainer.recipes.lm.model import GPT, flops_per_token
from trainer.recipes.lm.prompts import continue_ids, continue_text

__all__ = ["job"]

DEFAULTS = {
    "steps": 400,
    "batch.size": 16,
    "optim.lr": 6e-3,
    "optim.betas": (0.9, 0.95),
    "optim.weight_decay": 0.01,
    "optim.clip": 1.0,
    "optim.schedule": "linear",
    "optim.warmup": 40,
    "optim.floor": 0.05,
    "valid.every": 200,
    "checkpoint.every": 200,
    "report.every": 50,
}


def job(
    text: Path | None = None,
    tokens: Path | None = None,
    valid: Path | None = None,
    held_out: float = 0.02,
    vocabulary: int = 50304,
    context: int = 64,
    layers: int = 2,
    width: int = 64,
    heads: int = 4,
    dropout: float = 0.0,
    length: int = 200,
    temperature: float = 0.8,
    raw_json: bool = False,
) -> Job:
    """Train a GPT to predict the next byte of text, or the next token.

    Args:
        text: A UTF-8 file, or a folder of them. Default: the source of Python's standard library.
        tokens: A flat file of uint16 token ids, in place of text.
        valid: Text or tokens to validate on. Default: the end of the training data.
        held_out: The share of the data, at its end, used for validation when `valid` is not given.
        vocabulary: How many ids a token file may use. Text always uses 256.
        context: The context length, in tokens.
        layers: Transformer blocks.
        width: The embedding dimension.
        heads: Attention heads, which must divide the width.
        dropout: The dropout probability on each block's outputs.
        length: Tokens that prediction adds to a prompt.
        temperature: The sampling temperature for prediction. 0 means greedy decoding.
        raw_json: Read files of JSON records as text, keys and quotes included. Default: refuse them.
    """
    if text and tokens:
        raise StokerError("give --job.text or --job.tokens, not both")
    sizes = {"vocabulary": vocabulary, "context": context, "layers": layers, "width": width, "heads": heads}
    for name, size in {**sizes, "length": length}.items():
        if size < 1:
            raise StokerError(f"--job.{name} must be at least 1, not {size}")
    for name, share in {"held_out": held_out, "dropout": dropout}.items():
        if not 0 <= share < 1:
            raise StokerError(f"--job.{name} must be at least 0 and under 1, not {share}")
    if width % heads:
        raise StokerError(f"--job.heads ({heads}) must divide --job.width ({width})")
    if not temperature >= 0:
        raise StokerError(f"--job.temperature must be at least 0, not {temperature}")
    classes = vocabulary if tokens else 256
    flops = flops_per_token(classes, context, layers, width)

    @functools.cache  # training and validation share one memory-mapped file
    def read(path: Path | None) -> Tokens:
        if path is None:
            return read_text(standard_library(), "the source of Python's standard library")
        if tokens:
            return read_ids(path, vocabulary)
        return read_text(files_under(path), str(path), raw_json=raw_json)

    def train_set() -> Windows:
        corpus = read(tokens or text)
        return Windows(corpus, range(len(corpus) if valid else valid_start(corpus)), context)

    def valid_set() -> Windows:
        corpus = read(valid or tokens or text)
        return Windows(corpus, range(0 if valid else valid_start(corpus), len(corpus)), context)

    def valid_start(corpus: Tokens) -> int:
        return max(len(corpus) - max(round(len(corpus) * held_out), context + 1), 0)

    def loss(model: GPT, windows: Tensor) -> Loss:
        targets = windows[:, 1:].flatten()
        total = F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), targets, reduction="sum")
        return Loss(total, len(targets), tallies={"tokens": len(targets), "flops": flops * len(targets)})

    def predict(model: GPT, data: Data, prompts: Iterator[str]) -> Iterator[str]:
        for number, prompt in enumerate(prompts, 1):
            try:
                yield (continue_ids if tokens else continue_text)(model, prompt, length, temperature)
            except StokerError as error:
                raise StokerError(f"line {number}: {error}") from None

    return Job(
        model=lambda: GPT(classes, context, layers, width, heads, dropout),
        train=Stream(train_set, lengths=lambda _: context),
        valid=Stream(valid_set, lengths=lambda _: context),
        loss=loss,
        # Windows all have one length, so cuDNN's attention, which Stoker turns off, plans only once.
        setup=lambda run: torch.backends.cuda.enable_cudnn_sdp(True),
        derived={"perplexity": lambda means: math.exp(min(means["loss"], 100))},
        predict=predict,
        defaults=DEFAULTS,
        data_options=("held_out", "vocabulary", "context"),
        free_options=("text", "tokens", "valid", "length", "temperature", "raw_json"),
    )


def standard_library() -> list[Path]:
    """Its top-level modules, about 4 MB, except those that differ between installations."""
    modules = Path(sysconfig.get_path("stdlib")).glob("*.py")
    return sorted(path for path in modules if not path.name.startswith(("_sysconfig", "sitecustomize")))
