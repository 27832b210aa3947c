"""What a run settles at its first start, and then keeps in its checkpoints."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from typing import Any

import torch
from torch import Tensor

from trainer import StokerError
from trainer.recipes.finetune.cutting import length_limit, positions_of
from trainer.recipes.finetune.encoder import RowEncoder
from trainer.recipes.finetune.examples import Examples
from trainer.recipes.finetune.pretrained import fetch, locate, pack_files, vocabulary_rows
from trainer.recipes.finetune.template import UnusableTemplate

_VERSION = 2
"""Of the way from rows to tokens. Release 0e2fe13 stored none."""
_SAMPLED_ROWS = 256
_UNTRAINED_NORM, _SAME_ROW = 0.05, 0.01
"""Relative to a usual row's norm: how small an untrained row is, or how close to another untrained row."""


def learn(examples: Examples, options: Mapping[str, Any]) -> dict[str, Any]:
    """`options` are those that the weights depend on."""
    source = locate(options["model"])
    config, generation, tokenizer = fetch(source, options["chat_template"])
    length_limit(positions_of(config), examples.max_length)
    forms, text_config = examples.rows.forms, config.get_text_config()
    chats = forms["messages"] + forms["prompt"] * bool(tokenizer.chat_template)
    if options["chat_template"] and tokenizer.chat_template and not chats and forms["text"]:
        raise StokerError("--job.chat_template would have no effect: every row is plain `text`")

    named = list(options["added_tokens"] or ())
    tokenizer.add_tokens(
        [one for one in named if one not in tokenizer.get_added_vocab()], special_tokens=True
    )
    encoder, written, stops = RowEncoder(tokenizer, date.today()), [], []
    if chats or forms["text"]:  # a text may have been rendered with the template
        with suppress(UnusableTemplate):  # the first chat will say so
            stops = encoder.stop_tokens
            written = encoder.template_tokens
    if not chats and not _is_rendered(examples, tokenizer.convert_ids_to_tokens(stops)):
        written, stops = [], []

    stored_size, new = text_config.vocab_size, tokenizer.convert_tokens_to_ids(named)
    if max([*new, *written], default=0) >= stored_size:
        text_config.vocab_size = len(tokenizer)  # peft resizes to this when it loads the adapter
        new += range(stored_size, len(tokenizer))
    known = [one for one in tokenizer.get_added_vocab().values() if one < stored_size]
    sample = range(0, stored_size, max(stored_size // _SAMPLED_ROWS, 1))
    wanted = [*known, *sample] if options["lora_rank"] and written else []
    dtype, matrices = vocabulary_rows(source, stored_size, wanted)
    if options["lora_rank"] and options["train_tokens"] is not False:
        untrained = {known[at] for matrix in matrices for at in _untrained(matrix, len(known))}
        own = (
            generation.eos_token_id
            if isinstance(generation.eos_token_id, list)
            else [generation.eos_token_id]
        )
        if options["train_tokens"] or (stops and (stops[0] not in own or stops[0] in untrained)):
            new += written if options["train_tokens"] else set(written) - {*own, tokenizer.bos_token_id}
        new += untrained.intersection(written)
    if options["train_tokens"] and not new:
        raise StokerError("--job.train_tokens would have no effect: no row uses a chat template")

    return {
        "version": _VERSION,
        "options": dict(options),
        "source": source,
        "files": pack_files(config, generation, tokenizer),
        "today": date.today().isoformat(),
        "counts": {"chats": chats},
        "stops_with_template": bool(stops),
        "dtype": str(dtype).removeprefix("torch."),
        "token_rows": sorted(set(new)) if options["lora_rank"] else [],
        "balancing": _balancing(config, options["balancing"]),
    }


def _is_rendered(examples: Examples, stops: list[str]) -> bool:
    """Whether the texts are chats in the template's form, going by the first few."""
    for index in range(min(len(examples), _SAMPLED_ROWS)):
        with suppress(StokerError):
            if any(stop in examples.rows.row(index).get("text", "") for stop in stops):
                return True
    return False


def _untrained(rows: Tensor, added: int) -> list[int]:
    """Which of the first `added` rows pretraining has not seen. The other rows are a sample of all.

    Such a row has decayed to nothing, or has had the same updates as every other unused row.
    """
    if not len(rows := rows.float()):
        return []
    usual, rows = rows[added:].norm(dim=1).median(), rows[:added]
    is_small = rows.norm(dim=1) < _UNTRAINED_NORM * usual
    has_twin = (torch.cdist(rows, rows).fill_diagonal_(torch.inf) < _SAME_ROW * usual).any(1)
    return (is_small | has_twin).nonzero().flatten().tolist()


def _balancing(config: Any, wanted: bool | None) -> bool:
    in_config = getattr(config.get_text_config(), "output_router_logits", None)
    if wanted and in_config is None:
        raise StokerError(f"--job.balancing is for a mixture of experts, which a {config.model_type} is not")
    return bool(in_config if wanted is None else wanted)
