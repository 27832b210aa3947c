"""Fine-tunes a Hugging Face causal language model on chats or text, in full or with LoRA."""

import math
from functools import cache as memoized
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch

from loader_workers import require
from trainer import Data, Job, MetaModel, Run, StokerError, Stream
from trainer.recipes.common import check_at_least, check_fractions
from trainer.recipes.finetune.encoder import ChatEncoder, Encoded
from trainer.recipes.sharded import Location, refuse_credentials

__all__ = ["ChatEncoder", "Encoded", "job"]

DEFAULTS = {
    "epochs": 1,
    "batch.tokens": 2048,
    "optim.weight_decay": 0.0,
    "optim.weight_decay_on": "matrices",
    "optim.clip": 1.0,
    "optim.schedule": "linear",
    "valid.every": 200,
    "checkpoint.every": 200,
    "checkpoint.frozen_once": True,
    "report.every": 10,
}
_FULL_RATE, _LORA_RATE = 2e-5, 2e-4


def job(
    model: str,
    data: Location | list[Location],
    valid: Location | list[Location] | None = None,
    lora_rank: int | None = None,
    lora_alpha: float | None = None,
    lora_dropout: float = 0.0,
    lora_targets: list[str] | None = None,
    base_dtype: Literal["fp32", "bf16"] = "fp32",
    chat_template: str | None = None,
    max_length: int | None = None,
    pack: bool = False,
    activation_checkpointing: bool = False,
    new_tokens: int = 256,
    merge: bool = False,
    held_out: float = 0.0,
    added_tokens: list[str] | None = None,
    train_tokens: bool | None = None,
    balancing: bool | None = None,
    export_dtype: Literal["fp32", "bf16", "fp16"] | None = None,
    cache: Path | None = None,
) -> Job:
    """Fine-tune a causal language model, with the loss on the assistant's tokens only.

    Args:
        model: A name on the Hugging Face hub, or a folder that `from_pretrained` loads.
        data: Chats or texts as JSON, CSV, Parquet or Arrow: a file, folder, glob or URL, or a list of them.
        valid: Data like it to validate on.
        lora_rank: Train LoRA adapters of this rank. Default: train every weight.
        lora_alpha: LoRA's update is scaled by alpha / rank. Default: twice the rank.
        lora_dropout: The dropout probability on the adapters' inputs.
        lora_targets: The modules to adapt, such as [q_proj, v_proj]. Default: the decoder's linear layers.
        base_dtype: With LoRA, the type that the frozen weights are kept in. bf16 halves their memory.
        chat_template: A Jinja file in place of the model's template, or none to join prompt and completion.
        max_length: Longer examples are cut short. Default: 1024 tokens, or the model's positions if fewer.
        pack: Put a micro-batch's examples end to end, in place of padding them. None attends to another.
        activation_checkpointing: Compute each block again in the backward pass, to save memory.
        new_tokens: The most tokens in an answer of `stoker predict`.
        merge: Make `stoker export --to` write the base model with the adapters merged into it.
        held_out: The share of the data that is used for validation when `valid` is not given.
        added_tokens: Special tokens to add to the vocabulary and to train, such as ["<tool>", "</tool>"].
        train_tokens: With LoRA, train the embeddings of the template's tokens. Default: for a base model.
        balancing: Add a mixture of experts' load-balancing loss. Default: as the model's config says.
        export_dtype: The type of the exported weights. Default: the base model's, and fp32 for an adapter.
        cache: The folder where the rows' lengths are kept for later runs. Default: ~/.cache/stoker.
    """
    check_at_least(1, lora_rank=lora_rank, new_tokens=new_tokens)
    check_at_least(2, max_length=max_length)
    check_fractions(lora_dropout=lora_dropout, held_out=held_out)
    files = {"data": _listed(data), "valid": _listed(valid)}
    if not files["data"]:
        raise StokerError("--job.data must name at least one file")
    for name, locations in files.items():
        for location in locations:
            refuse_credentials(**{name: location})
    if not all(map(str.strip, added_tokens or ())):
        raise StokerError("--job.added_tokens has an empty token")
    if lora_alpha is not None and not 0 < lora_alpha < math.inf:
        raise StokerError(f"--job.lora_alpha must be above 0, not {lora_alpha}")
    if lora_targets == []:
        raise StokerError("--job.lora_targets must name at least one module")
    for name, given in {
        "lora_alpha": lora_alpha,
        "lora_dropout": lora_dropout,
        "lora_targets": lora_targets,
        "base_dtype": base_dtype != "fp32",
        "merge": merge,
        "train_tokens": train_tokens is not None,
    }.items():
        if given and not lora_rank:
            raise StokerError(f"--job.{name} needs --job.lora_rank")

    for module in "transformers", "peft":
        require(module, "finetune")
    # Imported late, so that `--help` and the errors above need no transformers, which takes seconds to load.
    from trainer.recipes.finetune import attention, batches, cutting, examples, learning, loss, outputs, rows
    from trainer.recipes.finetune.model import Lora, initial_weights, make_model

    lora = Lora(lora_rank, lora_alpha or 2 * lora_rank, lora_dropout, lora_targets) if lora_rank else None
    dtype = torch.bfloat16 if base_dtype == "bf16" else torch.float32

    fixed = {
        "model": model,
        "chat_template": chat_template,
        "lora_rank": lora_rank,
        "lora_alpha": lora and lora.alpha,
        "added_tokens": added_tokens,
        "train_tokens": train_tokens,
        "balancing": balancing,
    }

    def make(known: Data) -> Any:
        for name, value in fixed.items():
            if (saved := known.learned["options"].get(name)) != value:
                raise StokerError(
                    f"--job.{name} is {value}, but the checkpoint was made with {saved}; leave it out, or "
                    "export the checkpoint and start a new run from that folder"
                )
        return make_model(known.learned, lora, dtype, activation_checkpointing)

    def setup(run: Run) -> None:
        attention.check_attention(run.model, run.device, pack)
        if totals := run.data.totals.get("train"):
            examples.refuse_unfit(totals, run.data.learned, is_init=not run.step)
            limit = cutting.length_limit(cutting.positions_of(run.model.config), max_length)
            for line in examples.describe(totals, limit):
                run.say(line)
        if count := len(run.data.learned.get("token_rows", ())):
            run.say(f"beside the adapters, the embeddings of {count} special tokens are trained")

    read_data = memoized(partial(rows.read, files["data"]))  # the held-out rows are in the same files
    read_valid = memoized(partial(rows.read, files["valid"], validates=True))

    def open_rows(validates: bool) -> Any:
        if not valid:
            return rows.Rows(read_data(), held_out, validates)
        if not validates:
            rows.refuse_overlap(read_data(), read_valid())
        return rows.Rows(read_valid() if validates else read_data())

    def stream(validates: bool, packed: bool) -> Stream:
        factory = partial(examples.Examples, partial(open_rows, validates), max_length, cache)
        return Stream(factory, batches.pack if packed else batches.pad, measure=examples.Examples.measure)

    return Job(
        model=MetaModel(make, lambda made, known: initial_weights(made, known.learned)),
        train=stream(False, pack),
        # Never packed, since `stoker evaluate` does not run the check in `setup`.
        valid=stream(True, False) if valid or held_out else None,
        learn=partial(learning.learn, options=fixed),
        loss=loss.loss,
        setup=setup,
        derived={"perplexity": lambda means: math.exp(min(means["loss"] - means.get("balancing", 0), 100))},
        predict=lambda made, known, lines: outputs.answer(made, known.learned, lines, new_tokens),
        export=lambda made, known, folder: outputs.export(made, known.learned, folder, merge, export_dtype),
        defaults=DEFAULTS | {"optim.lr": _LORA_RATE if lora else _FULL_RATE},
        data_options=(*fixed, "max_length", "pack", "held_out"),
        free_options=(
            "data",
            "valid",
            "activation_checkpointing",
            "new_tokens",
            "merge",
            "export_dtype",
            "cache",
        ),
    )


def _listed(given: Location | list[Location] | None) -> list[Location]:
    return given if isinstance(given, list) else [given] if given else []
