"""Documents from shards, tokenized and packed into windows by the loaders."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from loader_workers import StokerError, current
from loader_workers.data.shards import Shards, Source, Tokenizer
from trainer.recipes.sharded import Location, is_held_out, readable

HELD_OUT_WINDOWS = 1024
"""The most held-out windows to validate on, since finding all of them means reading the whole corpus."""
PADDING = -100
"""The target that `cross_entropy` ignores."""


class Documents:
    """The data of `--job.shards`. Only loaders call its methods, which open files."""

    def __init__(
        self,
        shards: Location,
        valid: Location | None,
        held_out: float,
        field: str,
        tokenizer: str | None,
        vocabulary: int,
        context: int,
    ) -> None:
        self._shards, self._valid, self._held_out, self._field = shards, valid, held_out, field
        self._tokenizer_name, self._vocabulary, self._context = tokenizer, vocabulary, context

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._tokenizer_name)

    def train(self) -> Source:
        rows = self._open(self._shards, shuffle=True)
        if self._held_out and not self._valid:
            rows = rows.filter(lambda row: not self._is_held_out(row))
        return self._windows(rows)

    def valid(self) -> Source:
        if self._valid:
            return self._windows(self._open(self._valid))
        return self._windows(self._open(self._shards).filter(self._is_held_out)).take(HELD_OUT_WINDOWS)

    def learn(self, _: Source) -> dict[str, Any]:
        """What the model and prediction need, so that neither opens the data or the tokenizer."""
        rows, tokenizer = self._open(self._shards), self._tokenizer
        first = next(readable(rows.tokenize(tokenizer, self._field)), None)
        if first is None:
            raise StokerError(f"--job.shards {self._shards} holds no document")
        if self._held_out and not self._valid and not any(map(self._is_held_out, readable(rows))):
            raise StokerError(
                f"--job.held_out {self._held_out} holds out none of so few documents; "
                "raise it, give --job.valid, or set it to 0 to train without validation"
            )
        bare_ids = not (tokenizer.json or isinstance(first[self._field], str | bytes))
        return {
            "vocabulary": self._vocabulary if bare_ids else tokenizer.size,
            "tokenizer": None if bare_ids else [tokenizer.json, tokenizer.end],
            "fingerprint": tokenizer.fingerprint(),
        }

    def _open(self, location: Location, shuffle: bool = False) -> Source:
        return Shards(str(location), columns=[self._field], shuffle=shuffle)

    def _windows(self, rows: Source) -> Source:
        documents = rows.tokenize(self._tokenizer, self._field).map(self._ids_for_the_model)
        return documents.pack(self._context + 1, overlap=True).map(_window)

    def _ids_for_the_model(self, row: Mapping[str, Any]) -> np.ndarray:
        ids, learned = row["tokens"], current().learned
        if learned["fingerprint"] != self._tokenizer.fingerprint():  # as after `--init` from another run
            raise StokerError("--job.tokenizer is not the one that these weights were trained with")
        if len(ids) and ids.max() >= learned["vocabulary"]:
            raise StokerError(
                f"it has the id {ids.max()}, but the vocabulary has {learned['vocabulary']} ids"
            )
        return ids

    def _is_held_out(self, row: Mapping[str, Any]) -> bool:
        value = row.get(self._field)
        if isinstance(value, str):
            value = value.encode(errors="surrogatepass")
        elif isinstance(value, list | np.ndarray):
            try:
                value = np.asarray(value, "<i8").tobytes()
            except (ValueError, TypeError, OverflowError):
                return False  # `tokenize` says what is wrong with it
        return isinstance(value, bytes) and is_held_out(value, self._held_out)


def _window(row: Mapping[str, np.ndarray]) -> np.ndarray:
    window = row["tokens"]
    window[1:][row["documents"][1:] == 0] = PADDING
    return window
