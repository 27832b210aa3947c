"""One long sequence of tokens, from text or from a file of ids, cut into windows for a language model."""

import hashlib
import itertools
import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from loader_workers.data._folders import visible_entries
from loader_workers.data._json_records import plain_text_files
from loader_workers.data._signatures import refuse_other_formats
from loader_workers.data.mapped import Mapped
from loader_workers.data.text import read_lines
from loader_workers.errors import StokerError

__all__ = ["Tokens", "Windows", "files_under", "read_ids", "read_text"]

_HASHED_BLOCKS = 1024
_BLOCK_BYTES = 64 << 10
_SAVE_IDS = "array.astype('<u2').tofile(path)"
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1a]")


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
        raise StokerError(f"{path} must hold bare uint16 ids, as {_SAVE_IDS} writes them")
    file = Mapped.open(path)
    head = file.read(0, _BLOCK_BYTES)
    refuse_other_formats(head, str(path), "bare uint16 ids", f"save the ids with {_SAVE_IDS}")
    if _is_text(head):
        raise StokerError(f"{path} is text, not uint16 ids; read it as text, or save ids with {_SAVE_IDS}")
    if file.size % 2:
        raise StokerError(f"{path} has {file.size} bytes, an odd number, so it does not hold uint16 ids")
    if _has_wider_ids(np.frombuffer(head, "<u2")):
        raise StokerError(
            f"{path} holds 32-bit or 64-bit ids: read as uint16, every second one is 0 or nearly so; "
            f"save them with {_SAVE_IDS}, which needs ids below 65,536"
        )
    return Tokens(file, np.dtype("<u2"), vocabulary)


def _is_text(head: bytes) -> bool:
    # Small ids have a control character as their high byte, and large ones soon break UTF-8.
    if len(set(head)) < 10 or _CONTROL_BYTE.search(head) or not (b" " in head or b"\n" in head):
        return False
    return "\ufffd" not in head.decode(errors="replace")[:-1]  # the last character may be cut


def _has_wider_ids(ids: np.ndarray) -> bool:
    if len(ids) < 64:
        return False
    low, high = ids[::2], ids[1::2]
    # The high half of an id is 0, or up to 3 in the largest vocabularies.
    return len(np.unique(low)) > 2 and bool(high.max() <= (3 if low.max() >= 1 << 15 else 0))


def read_text(paths: Sequence[Path], name: str, *, raw_json: bool = False) -> Tokens:
    """The UTF-8 bytes of the files, one after another, with each line ended by one LF.

    A file of JSON records, such as JSON Lines, is refused unless `raw_json` is set.
    """
    files = map(read_lines, paths) if raw_json else plain_text_files(list(paths))
    lines = itertools.chain.from_iterable(files)
    return Tokens(Mapped.spool((f"{line}\n".encode() for line in lines), name), np.dtype("u1"), 256)


def files_under(path: Path) -> list[Path]:
    """A file itself, or all the files below a folder that are not hidden, in a fixed order.

    Links are followed, except to a folder that is read anyway or that lies above `path`.
    """
    if not path.is_dir():
        return [path]
    files = []
    folders, seen = deque([path]), set(path.resolve().parents)
    while folders:
        folder = folders.popleft()
        if (real := folder.resolve()) in seen:
            continue
        seen.add(real)
        for entry in sorted(visible_entries(folder), key=lambda entry: entry.name):
            if entry.is_file():
                files.append(folder / entry.name)
            elif entry.is_dir():
                # Symlinks come last, so that a folder is read under its real name if possible.
                (folders.append if entry.is_symlink() else folders.appendleft)(folder / entry.name)
    return sorted(files)


class Windows:
    """The tokens in `span`, as windows of `context` + 1 that overlap by one, so no target repeats."""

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
