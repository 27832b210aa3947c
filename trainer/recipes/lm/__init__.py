"""A next-token language model: a GPT on the bytes of text, on token ids, or on shards of documents."""

import functools
import math
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from loader_workers.data.shards import Tokenizer
from loader_workers.data.tokens import Tokens, Windows, files_under, read_ids, read_text
from trainer import Data, Job, Loss, MetaModel, Run, StokerError, Stream
from trainer.recipes.common import check_at_least, check_fractions
from trainer.recipes.lm.documents import PADDING, Documents
from trainer.recipes.lm.model import GPT, flops_per_token
from trainer.recipes.lm.prompts import continue_document, continue_ids, continue_text
from trainer.recipes.sharded import Location, refuse_credentials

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
FREE_OPTIONS = (
    "text",
    "tokens",
    "valid",
    "shards",
    "tokenizer",
    "raw_json",
    "length",
    "temperature",
    "recompute",
)


def job(
    text: Path | None = None,
    tokens: Path | None = None,
    valid: Location | None = None,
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
    shards: Location | None = None,
    field: str = "text",
    tokenizer: str | None = None,
    recompute: bool | None = None,
) -> Job:
    """Train a GPT to predict the next byte of text, or the next token.

    Args:
        text: A UTF-8 file, or a folder of them. Default: the source of Python's standard library.
        tokens: A flat file of uint16 token ids, in place of text.
        valid: Text, tokens or shards to validate on. Default: a part of the training data.
        held_out: The share of the data that is used for validation when `valid` is not given.
        vocabulary: How many ids tokenized data may use. Text uses 256, or the tokenizer's number.
        context: The context length, in tokens.
        layers: Transformer blocks.
        width: The embedding dimension.
        heads: Attention heads, which must divide the width.
        dropout: The dropout probability on each block's outputs.
        length: Tokens that prediction adds to a prompt.
        temperature: The sampling temperature for prediction. 0 means greedy decoding.
        raw_json: Read files of JSON records as text, keys and quotes included. Default: refuse them.
        shards: A glob or URL of JSONL, Parquet or tar files with a document in each row, in place of text.
        field: The field of a shard's row that holds the document, as text or as token ids.
        tokenizer: For shards, a Hugging Face name, or a tokenizer.json or its folder. Default: bytes.
        recompute: Activation checkpointing, which changes no result. Default: when the model is sharded.
    """
    given = [name for name, value in {"text": text, "tokens": tokens, "shards": shards}.items() if value]
    if len(given) > 1:
        raise StokerError(f"give --job.{given[0]} or --job.{given[1]}, not both")
    refuse_credentials(shards=shards, valid=valid)
    if shards and raw_json:
        raise StokerError("--job.raw_json is for --job.text; with --job.shards, give --job.field")
    if not shards and (tokenizer or field != "text" or isinstance(valid, str)):
        what = (
            "--job.tokenizer" if tokenizer else "--job.field" if field != "text" else "a URL in --job.valid"
        )
        raise StokerError(f"{what} needs --job.shards")
    check_at_least(1, vocabulary=vocabulary, context=context, layers=layers, width=width, heads=heads)
    check_at_least(1, length=length)
    check_at_least(0, temperature=temperature)
    check_fractions(held_out=held_out, dropout=dropout)
    if width % heads:
        raise StokerError(f"--job.heads ({heads}) must divide --job.width ({width})")
    classes = vocabulary if tokens else 256
    is_padded = bool(shards)  # other data has full windows, so its loss skips the kernels that mask padding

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
        corpus = read(Path(valid) if valid else tokens or text)
        return Windows(corpus, range(0 if valid else valid_start(corpus), len(corpus)), context)

    def valid_start(corpus: Tokens) -> int:
        return max(len(corpus) - max(round(len(corpus) * held_out), context + 1), 0)

    def setup(run: Run) -> None:
        # Stoker turns cuDNN's attention off, since it plans again for each shape. Here there is one shape.
        torch.backends.cuda.enable_cudnn_sdp(True)
        for block in run.model.blocks:
            # FSDP does not shard activations, which can then take more memory than all the rest.
            block.recompute = hasattr(block, "unshard") if recompute is None else recompute

    def loss(model: GPT, windows: Tensor) -> Loss:
        inputs, targets = windows[:, :-1], windows[:, 1:].flatten()
        logits = model(inputs.clamp(min=0) if is_padded else inputs).flatten(0, 1)
        total = F.cross_entropy(logits, targets, ignore_index=PADDING, reduction="sum")
        count = (targets != PADDING).sum() if is_padded else len(targets)
        flops = flops_per_token(logits.shape[1], context, layers, width) * len(targets)
        return Loss(total, count, tallies={"tokens": count, "flops": flops})

    def predict(model: GPT, data: Data, prompts: Iterator[str]) -> Iterator[str]:
        extend: Callable[..., str] = continue_ids if tokens or shards else continue_text
        if shards and data.learned["tokenizer"]:
            extend = functools.partial(continue_document, Tokenizer(*data.learned["tokenizer"]))
        for number, prompt in enumerate(prompts, 1):
            try:
                yield extend(model, prompt, length, temperature)
            except StokerError as error:
                raise StokerError(f"line {number}: {error}") from None

    on_files = Job(
        model=MetaModel(lambda: GPT(classes, context, layers, width, heads, dropout), GPT.initial_weights),
        train=Stream(train_set, lengths=lambda _: context),
        valid=Stream(valid_set, lengths=lambda _: context),
        loss=loss,
        setup=setup,
        derived={"perplexity": lambda means: math.exp(min(means["loss"], 100))},
        predict=predict,
        defaults=DEFAULTS,
        data_options=("held_out", "vocabulary", "context"),
        free_options=FREE_OPTIONS,
    )
    if not shards:
        return on_files

    documents = Documents(shards, valid, held_out, field, tokenizer, vocabulary, context)
    return replace(
        on_files,
        model=MetaModel(
            lambda data: GPT(data.learned["vocabulary"], context, layers, width, heads, dropout),
            GPT.initial_weights,
        ),
        train=Stream(documents.train, lengths=lambda _: context),
        valid=Stream(documents.valid, lengths=lambda _: context) if valid or held_out else None,
        learn=documents.learn,
        data_options=("held_out", "vocabulary", "context", "field"),
    )


def standard_library() -> list[Path]:
    """The standard library's top-level modules, about 4 MB, except those that differ by installation."""
    modules = Path(sysconfig.get_path("stdlib")).glob("*.py")
    return sorted(path for path in modules if not path.name.startswith(("_sysconfig", "sitecustomize")))
