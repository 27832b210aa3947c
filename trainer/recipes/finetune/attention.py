"""Checks, by running the model, that a token sees only what it should."""

from typing import Any

import torch
from torch import Tensor

from trainer import StokerError
from trainer.recipes.finetune.loss import logits_at

_LENGTH = 4
_MOST_LEAK, _MOST_SHIFT = 0.05, 0.25
"""Tolerances for rounding in bf16, relative to how much a change of earlier tokens changes the logits."""


@torch.no_grad()
def check_attention(model: Any, device: torch.device, packed: bool) -> None:
    """Refuse a model that is not causal or mixes packed examples. FSDP needs every rank to call this."""
    config = model.config.get_text_config()
    if packed and getattr(config, "attention_chunk_size", None):  # the rows below are too short to show it
        raise StokerError("this model's attention depends on the place in a row; leave out --job.pack")
    draw = torch.Generator().manual_seed(0)
    first, other, second = torch.randint(config.vocab_size, (3, _LENGTH), generator=draw)
    rows = (first, second), (other, second), (second, first), (first, other)
    ids = torch.stack([torch.cat(row) for row in rows]).to(device)

    def halves(positions: Tensor | None) -> Tensor:
        """The logits, with the shape (row, half, position, vocabulary)."""
        logits = logits_at(model, ids, positions, torch.arange(ids.numel(), device=device))
        return logits.float().view(len(ids), 2, _LENGTH, -1)

    model.eval()
    joined = halves(None)
    apart = halves(torch.arange(_LENGTH, device=device).repeat(len(ids), 2)) if packed else None
    model.train()

    context, kind = torch.dist(joined[0, 1], joined[1, 1]), model.config.model_type
    if torch.dist(joined[0, 0], joined[3, 0]) > _MOST_LEAK * context:
        raise StokerError(f"this {kind} model attends to later tokens, so it is not a causal language model")
    if apart is not None and (
        torch.dist(apart[0, 1], apart[1, 1]) > _MOST_LEAK * context
        or torch.dist(apart[0, 1], joined[2, 0]) > _MOST_SHIFT * context
    ):
        raise StokerError(f"this {kind} model does not keep packed examples apart; leave out --job.pack")
