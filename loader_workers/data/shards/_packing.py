"""Joins documents end to end, and cuts them into rows of one length."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from loader_workers.data.shards._base import Mark, Rows
from loader_workers.data.shards._stages import StageRows, apply
from loader_workers.data.shards._tokenizer import field_of, token_ids
from loader_workers.errors import BadRow
from loader_workers.plan.seeds import derive
from loader_workers.randomness.global_rng import seed_everything, undisturbed
from loader_workers.streams.source import Origin

_NO_TOKEN = -1
_EMPTY = np.empty(0, np.int64)


class PackedRows(StageRows):
    """Packed rows. The cursor says where the next row starts: a document's upstream cursor, and an offset.

    With a `seed`, the global random generators are seeded for each document. A document that is read again
    after a resume then gets the same augmentation as before, although it is now read for a later batch.
    """

    def __init__(
        self, upstream: Rows, length: int, overlap: bool, seed: int | None, cursor: Any, is_amended: bool
    ) -> None:
        super().__init__(upstream)
        self._is_amended = is_amended
        self._length, self._overlap, self._seed = length, int(overlap), seed
        self._start = list(cursor[:4]) if cursor else [upstream.cursor(), 0, 0, _NO_TOKEN]
        self._before, self._number, self._offset, self._last_token = self._start
        self._reported = cursor[4] if cursor else 0
        """How many `BadRow`s have been raised since this row's start. A resume does not raise them again."""
        self._met = 0
        self._next_number = self._number
        self._document: np.ndarray | None = None
        self._pieces: list[np.ndarray] = []
        self._room = length - self._overlap
        self._ended = False
        self._origins: list[Origin] | None = None
        """After `keep_origins`: the origins of the documents in `_pieces`, or else in the last row."""

    def __next__(self) -> dict[str, np.ndarray]:
        if self._document is not None:
            self._take_piece(self._document)
        if self._room and self._seed is None:
            self._fill()
        elif self._room:
            with undisturbed():  # later stages' random draws must not depend on reading a document
                self._fill()
        if not self._pieces:
            raise StopIteration
        row = self._row()
        if self._document is None:
            self._before, self._number = self._upstream.cursor(), self._next_number
        self._last_token = int(self._pieces[-1][-1])
        self._start = [self._before, self._number, self._offset, self._last_token]
        self._pieces, self._room, self._met, self._reported = [], self._length - self._overlap, 0, 0
        return row

    def _fill(self) -> None:
        while self._room and not self._ended:
            self._before, self._number = self._upstream.cursor(), self._next_number
            self._next_number += 1
            if self._seed is not None:
                seed_everything(derive(self._seed, self._number))
            try:
                document = apply(_tokens_of, next(self._upstream), self._upstream)
            except StopIteration:
                self._ended = True
            except BadRow:
                self._met += 1
                if self._met > self._reported:
                    self._reported = self._met
                    raise
            else:
                if self._is_amended and not self._offset:
                    self._offset = self._upstream.tokens_taken()
                self._take_piece(document)

    def _take_piece(self, document: np.ndarray) -> None:
        piece = document[self._offset : self._offset + self._room]
        if len(piece):
            if self._overlap and self._last_token == _NO_TOKEN:
                self._last_token = int(document[-1])  # the first row's padding
            if self._origins is not None:  # upstream stays at a document until all of it has been taken
                self._origins = [*self._origins[: len(self._pieces)], self._upstream.origin()]
            self._pieces.append(piece)
        self._room -= len(piece)
        self._offset += len(piece)
        self._document, self._offset = (document, self._offset) if self._offset < len(document) else (None, 0)

    def _row(self) -> dict[str, np.ndarray]:
        _, _, offset, token_before = self._start
        pieces, sizes = self._pieces, [len(piece) for piece in self._pieces]
        first = 1
        if self._overlap:
            pieces = [np.array([self._last_token]), *pieces]
            sizes = [sizes[0] + 1, *sizes[1:]] if offset else [1, *sizes]
            first = int(token_before != _NO_TOKEN)
        numbers = [*range(first, first + len(sizes)), 0]
        counts = np.array([*sizes, self._room])
        padding = np.full(self._room, pieces[-1][-1]) if self._room else _EMPTY
        return {
            "tokens": np.concatenate([*pieces, padding], dtype=np.int64),
            "documents": np.array(numbers).repeat(counts),
            "positions": np.arange(self._length) - (counts.cumsum() - counts).repeat(counts),
        }

    def cursor(self) -> Any:
        return [*self._start, self._reported]

    def mark(self, cut: int) -> Mark:
        return self._upstream.mark(self._offset)

    def tokens_taken(self) -> int:
        return 0

    def where(self) -> str:
        inside = f"token {self._offset} of " if self._offset else ""
        return f"the packed row that ends with {inside}{self._upstream.where()}"

    def keep_origins(self) -> None:
        super().keep_origins()
        self._origins = []

    def origin(self) -> Origin:
        """The row's documents, except that of the token which `overlap` repeats: no cursor records it."""
        assert self._origins is not None
        return self._origins


def _tokens_of(row: Any) -> np.ndarray:
    return token_ids(field_of(row, "tokens") if isinstance(row, Mapping) else row)
