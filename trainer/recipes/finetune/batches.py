"""Lays a micro-batch's examples out in rows: one in each, or packed end to end."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.recipes.finetune.cutting import Example

_ATTENTION_WIDTH = 4096
"""About the width of a row at which attention costs as much as the rest of a model."""


class TokenBatch(NamedTuple):
    ids: Tensor
    """(rows, width). Padding is on the right, where causal attention hides it without a mask."""
    positions: Tensor | None
    """Position ids, if packed. They restart at each example, and transformers makes the mask from them."""
    places: Tensor
    """Indices of the flattened ids whose next token has a loss. On a GPU, nonzero() would force a sync."""
    targets: Tensor
    tokens: int
    examples: int
    cut_short: int


class RoutedBatch(NamedTuple):
    """For a model with a load-balancing loss, in which padding must not count."""

    batch: TokenBatch
    cells: Tensor
    """Indices of the flattened ids that are not padding."""


def pad(examples: Sequence[Example]) -> TokenBatch | RoutedBatch:
    return _lay_out([[example] for example in examples], packed=False)


def pack(examples: Sequence[Example]) -> TokenBatch | RoutedBatch:
    """Pack into the number of rows that costs least. The batch is never larger than `pad` would make it."""
    longest_first = sorted(examples, key=lambda example: -len(example.ids))
    most = min(len(examples), -(-sum(len(one.ids) for one in examples) // len(longest_first[0].ids)))
    layouts = [_deal(longest_first, count) for count in (*range(1, most + 1), len(examples))]
    return _lay_out(min(layouts, key=_cost), packed=True)


def _deal(examples: Sequence[Example], count: int) -> list[list[Example]]:
    """Each example goes to the row that is shortest so far."""
    rows: list[list[Example]] = [[] for _ in range(count)]
    filled = [(0, row) for row in range(count)]
    for example in examples:
        length, row = filled[0]
        rows[row].append(example)
        heapq.heapreplace(filled, (length + len(example.ids), row))
    return rows


def _width(rows: Sequence[Sequence[Example]]) -> int:
    return max(sum(len(example.ids) for example in row) for row in rows)


def _cost(rows: Sequence[Sequence[Example]]) -> int:
    width = _width(rows)
    return len(rows) * width * (_ATTENTION_WIDTH + width)


def _lay_out(rows: Sequence[Sequence[Example]], packed: bool) -> TokenBatch | RoutedBatch:
    width = _width(rows)
    ids, positions = np.zeros((2, len(rows), width), np.int64)
    places, filled = [], []
    for number, row in enumerate(rows):
        start = 0
        for example in row:
            end = start + len(example.ids)
            ids[number, start:end], positions[number, start:end] = example.ids, np.arange(end - start)
            places.append(number * width + start + example.places)
            start = end
        filled.append(start)
    examples = [example for row in rows for example in row]
    batch = TokenBatch(
        ids=torch.from_numpy(ids),
        positions=torch.from_numpy(positions) if packed else None,
        places=torch.from_numpy(np.concatenate(places)),
        targets=torch.from_numpy(np.concatenate([example.targets for example in examples])),
        tokens=sum(len(example.ids) for example in examples),
        examples=len(examples),
        cut_short=sum(example.cut_short for example in examples),
    )
    if not examples[0].is_whole:
        return batch
    return RoutedBatch(batch, torch.from_numpy(np.flatnonzero(np.arange(width) < np.array(filled)[:, None])))
