"""One long sequence of tokens, from text or from a file of ids, cut into windows for a language model."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from loader_workers.data.mapped import Mapped
from loader_workers.data.text import read_lines
from loader_workers.errors import StokerError

__all__ = ["Tokens", "Windows", "files_under", "read_ids", "read_text"]

_HASHED_BLOCKS = 1024
_BLOCK_BYTES = 64 << 10


@dataclass(frozen=True)
class Tokens:
    file: Mapped
    dtype: np.dtype
    vocabulary: int

    def __len__(self) -> int:
        return self.file.size // self.dtype.itemsize

    def read(self, start: int, end: int) -> np.ndarray:
        width = self.dtype.itemsize
        ids = np.frombuffer(self.file.read(start * width, end * width), self.dtype)
        if int(ids.max()) >= self.vocabulary:
            raise StokerError(
                f"{self.file.name}: token {start + int(ids.argmax())} has the id {ids.max()}, "
                f"but the vocabulary holds {self.vocabulary}"
            )
        return ids.astype(np.int64)

    def fingerprint(self) -> str:
        """A hash of the size and the bytes. Of a file over 64 MiB, evenly spaced blocks are hashed."""
        size = self.file.size
        digest = hashlib.sha256(f"{self.dtype} {size}".encode())
        starts = np.linspace(0, max(size - _BLOCK_BYTES, 0), min(size // _BLOCK_BYTES + 1, _HASHED_BLOCKS))
        for start in starts.astype(np.int64).tolist():
            digest.update(self.file.read(start, start + _BLOCK_BYTES))
        return digest.hexdigest()[:32]


def read_ids(path: Path, vocabulary: int) -> Tokens:
    """A flat file of little-endian uint16 ids, memory-mapped."""
    if path.suffix.lower() in (".gz", ".npy", ".npz", ".txt"):
        raise StokerError(
            f"{path} must hold bare uint16 ids, as array.astype('<u2').tofile(path) writes them"
        )
    file = Mapped.open(path)
    if file.size % 2:
        raise StokerError(f"{path} has {file.size} bytes, an odd number, so it does not hold uint16 ids")
    return Tokens(file, np.dtype("<u2"), vocabulary)


def read_text(paths: Sequence[Path], name: str) -> Tokens:
    """The UTF-8 bytes of the files, one after another, with each line ended by one LF."""
    lines = (f"{line}\n".encode() for path in paths for line in read_lines(path))
    return Tokens(Mapped.spool(lines, name), np.dtype("u1"), 256)


def files_under(path: Path) -> list[Path]:
    """A file itself, or all the files in a folder that are not hidden, in a fixed order."""
    if not path.is_dir():
        return [path]
    return sorted(
        file
        for file in path.rglob("*")
        if file.is_file() and not any(part.startswith(".") for part in file.relative_to(path).parts)
    )


class Windows:
    """The tokens in `span`, as windows of `context` + 1 that overlap by one: a token is a target once."""

    def __init__(self, tokens: Tokens, span: range, context: int) -> None:
        if len(span) <= context:
            raise StokerError(
                f"{tokens.file.name} is too short for a context of {context}: it has {len(tokens)} tokens, "
                f"and training and validation need {context + 1} each"
            )
        self._tokens = tokens
        self._context = context
        self._starts = span[:-context:context]

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> np.ndarray:
        start = self._starts[index]
        return self._tokens.read(start, start + self._context + 1)

    def fingerprint(self) -> str:
        return f"{self._tokens.fingerprint()}+{self._starts.start}"
