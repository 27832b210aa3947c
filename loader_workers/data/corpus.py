"""Parallel text, indexed once and then read through a mapping: 16 bytes of memory for each pair."""

import codecs
import hashlib
from array import array
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from loader_workers.data.mapped import Mapped
from loader_workers.data.text import MAX_LINE_BYTES, is_gzip, read_lines
from loader_workers.errors import StokerError

__all__ = ["Corpus", "Lines"]

_BLOCK_BYTES = 64 << 10


class Lines:
    """What `read_lines` gives, by index. Nothing is written beside the file."""

    def __init__(self, path: Path) -> None:
        self._file = Mapped.spool(_unpacked(path), str(path)) if is_gzip(path) else Mapped.open(path)
        start = len(codecs.BOM_UTF8) if self._file.read(0, 3) == codecs.BOM_UTF8 else 0
        # One flat array: a list's reference counts would make each forked loader copy it.
        self._edges = array("q", [start])
        digest = hashlib.sha256()
        while start < self._file.size:
            block = self._file.read(start, self._file.line_end(start + _BLOCK_BYTES, MAX_LINE_BYTES + 2))
            if not _plainly_sound(block):
                deque(read_lines(path), maxlen=0)  # slow, but it names the line if there is a fault
            ends = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n")) + start + 1
            self._edges.frombytes(ends.astype(np.int64).tobytes())
            start += len(block)
            if not block.endswith(b"\n"):
                self._edges.append(start)
                block += b"\n"
            digest.update(block.replace(b"\r\n", b"\n") if b"\r" in block else block)
        self.digest = digest.hexdigest()[:32]

    def __len__(self) -> int:
        return len(self._edges) - 1

    def __getitem__(self, index: int) -> str:
        line = self._file.read(self._edges[index], self._edges[index + 1])
        return line.removesuffix(b"\n").removesuffix(b"\r").decode()


def _unpacked(path: Path) -> Iterator[bytes]:
    # With a mark and CRLF of our own, what indexing strips is never a part of the text.
    yield codecs.BOM_UTF8
    for line in read_lines(path):
        yield f"{line}\r\n".encode()


def _plainly_sound(block: bytes) -> bool:
    try:
        return "\n" in block.decode() and len(block) <= MAX_LINE_BYTES
    except UnicodeDecodeError:
        return False


class Corpus:
    """The pairs of lines in `PREFIX.source` and `PREFIX.target`. Either file may also end in `.gz`."""

    def __init__(self, prefix: Path, source: str, target: str) -> None:
        paths = _find(prefix, source), _find(prefix, target)
        self.sources, self.targets = map(Lines, paths)
        if len(self.sources) != len(self.targets):
            raise StokerError(
                f"{paths[0]} has {len(self.sources)} lines but {paths[1]} has {len(self.targets)}; "
                "they must align"
            )
        if not self.sources:
            raise StokerError(f"{paths[0]} and {paths[1]} are empty")

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, index: int) -> tuple[str, str]:
        return self.sources[index], self.targets[index]

    def fingerprint(self) -> str:
        """Of the text alone, so a corpus may move, be compressed or change its line endings."""
        return f"{self.sources.digest}:{self.targets.digest}"


def _find(prefix: Path, language: str) -> Path:
    plain = Path(f"{prefix}.{language}")
    for path in (plain, Path(f"{plain}.gz")):
        if path.exists():
            return path
    raise StokerError(f"{plain}: no such file, with or without .gz")
