"""Batched beam search. A sentence's translation does not depend on the others in its batch."""

import math
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from trainer import StokerError
from trainer.recipes.translation.model import Transformer
from trainer.recipes.translation.pairs import MAX_PIECES, pad
from trainer.recipes.translation.vocabulary import END, PAD, START, UNKNOWN, decode, encode

_BATCH_TOKENS = 2048


def translate(
    model: Transformer, learned: Mapping[str, Any], lines: Iterator[str], beam: int, read_ahead: int
) -> Iterator[str]:
    """Yield one translation for each line. A blank line gives an empty string."""
    sources = _encoded(learned, lines)
    while pool := list(islice(sources, read_ahead)):
        translations = [""] * len(pool)
        waiting = sorted((i for i, source in enumerate(pool) if source != [END]), key=lambda i: -len(pool[i]))
        while waiting:
            count = max(_BATCH_TOKENS // len(pool[waiting[0]]), 1)
            chosen, waiting = waiting[:count], waiting[count:]
            source = pad([pool[i] for i in chosen]).to(model.embedding.weight.device)
            for i, pieces in zip(chosen, beam_search(model, source, beam), strict=True):
                translations[i] = decode(learned, pieces)
        yield from translations


def _encoded(learned: Mapping[str, Any], lines: Iterator[str]) -> Iterator[list[int]]:
    for number, line in enumerate(lines, 1):
        source = encode(learned, line)
        if len(source) > MAX_PIECES:
            raise StokerError(
                f"line {number} has {len(source)} pieces, and the limit is {MAX_PIECES}; "
                "give one sentence a line"
            )
        yield source


@torch.no_grad()
def beam_search(model: Transformer, source: Tensor, beam: int) -> list[list[int]]:
    """For each source, the pieces with the best mean log-probability that the search finds."""
    device = source.device
    memory, mask = model.encode(source)
    sources = [layer.source_attention.keys_values(memory) for layer in model.decoder.layers]
    caches: list[Any] = [None] * len(sources)
    max_lengths = 2 * (source != PAD).sum(1) + 10
    translations: list[list[int]] = [[] for _ in source]

    # A row for each sentence that is still being decoded, and `beam` hypotheses in each.
    sentences = torch.arange(len(source), device=device)
    best = torch.full((len(source),), -math.inf, device=device)
    scores = torch.full((len(source), beam), -math.inf, device=device)
    scores[:, 0] = 0
    pieces = torch.full((len(source) * beam, 1), START, device=device)

    while len(sentences):
        length = pieces.shape[1]
        x = model.embed(pieces[:, -1:], start=length - 1)
        for depth, layer in enumerate(model.decoder.layers):
            x, caches[depth] = layer.advance(x, mask, sources[depth], caches[depth])
        log_probs = F.linear(model.decoder.norm(x), model.embedding.weight).log_softmax(
            2, dtype=torch.float32
        )
        candidates = scores[..., None] + log_probs.view(len(sentences), beam, -1)

        end_scores, best_beam = (candidates[..., END] / length).max(1)
        if length > 1:  # a translation is never empty
            for row in (end_scores > best).nonzero().flatten().tolist():
                translations[sentences[row]] = pieces[row * beam + best_beam[row], 1:].tolist()
            best = torch.maximum(best, end_scores)

        candidates[..., [PAD, UNKNOWN, START, END]] = -math.inf
        scores, top_indices = candidates.flatten(1).topk(beam)
        active = ((scores[:, 0] / length > best) & (length < max_lengths)).nonzero().flatten()
        parents = (active[:, None] * beam + top_indices[active] // candidates.shape[2]).flatten()
        pieces = torch.cat([pieces[parents], top_indices[active].view(-1, 1) % candidates.shape[2]], 1)
        caches = [(keys[parents], values[parents]) for keys, values in caches]
        if len(active) < len(sentences):
            sentences, best, scores, max_lengths, mask = (
                t[active] for t in (sentences, best, scores, max_lengths, mask)
            )
            sources = [(keys[active], values[active]) for keys, values in sources]
    return translations
