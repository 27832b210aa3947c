"""The data set of sentence pairs, their lengths, and the collate function. All run in the loaders."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset

from loader_workers import StokerError, current
from loader_workers.data.corpus import Corpus
from trainer.recipes.translation.vocabulary import PAD, START, encode

MAX_PIECES = 4096


class PairBatch(NamedTuple):
    source: Tensor
    """(sentences, time): the pieces, END, padding."""
    target: Tensor
    """(sentences, time): START, the pieces, padding."""
    places: Tensor
    """Indices of the flattened target that are not padding. On a GPU, nonzero() would force a sync."""
    labels: Tensor
    """The next piece at each of those indices."""
    source_tokens: int
    references: list[str]


class Corpora(ConcatDataset):
    datasets: list[Any]

    def __init__(self, prefixes: Sequence[Path], source: str, target: str) -> None:
        super().__init__([Corpus(prefix, source, target) for prefix in prefixes])  # type: ignore[misc]

    def fingerprint(self) -> str:
        return " ".join(corpus.fingerprint() for corpus in self.datasets)


def lengths(corpora: Corpora) -> np.ndarray:
    """Source and target lengths in pieces, as (pairs, 2). Token batching uses the longer of the two."""
    learned = current().learned
    sides = (len(encode(learned, side)) for index in range(len(corpora)) for side in corpora[index])
    return np.fromiter(sides, np.int32, 2 * len(corpora)).reshape(-1, 2)


def collate(pairs: Sequence[tuple[str, str]]) -> PairBatch:
    learned = current().learned
    sources = [encode(learned, source) for source, _ in pairs]
    targets = [encode(learned, target) for _, target in pairs]
    if (longest := max(map(len, sources + targets))) > MAX_PIECES:
        raise StokerError(f"a sentence has {longest} pieces, and the limit is {MAX_PIECES}")
    labels = pad(targets).flatten()
    places = (labels != PAD).nonzero().flatten()
    return PairBatch(
        source=pad(sources),
        target=pad([[START, *target[:-1]] for target in targets]),
        places=places,
        labels=labels[places],
        source_tokens=sum(map(len, sources)),
        references=[target for _, target in pairs],
    )


def pad(sentences: Sequence[list[int]]) -> Tensor:
    padded = np.full((len(sentences), max(map(len, sentences))), PAD, np.int64)
    for row, sentence in zip(padded, sentences, strict=True):
        row[: len(sentence)] = sentence
    return torch.from_numpy(padded)
