"""Parallel text, indexed once and then memory-mapped. The index takes 16 bytes for each sentence pair."""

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
    """Random access to the lines that `read_lines` yields. The index is kept in memory, not on disk."""

    def __init__(self, path: Path) -> None:
        self._file = Mapped.spool(_decompressed(path), str(path)) if is_gzip(path) else Mapped.open(path)
        start = len(codecs.BOM_UTF8) if self._file.read(0, 3) == codecs.BOM_UTF8 else 0
        # An array, not a list: reference counting would trigger copy-on-write in every forked loader.
        self._offsets = array("q", [start])
        digest = hashlib.sha256()
        while start < self._file.size:
            block = self._file.read(start, self._file.line_end(start + _BLOCK_BYTES, MAX_LINE_BYTES + 2))
            if not _passes_quick_check(block):
                deque(read_lines(path), maxlen=0)  # slow full check, whose error names the bad line
            ends = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n")) + start + 1
            self._offsets.frombytes(ends.astype(np.int64).tobytes())
            start += len(block)
            if not block.endswith(b"\n"):
                self._offsets.append(start)
                block += b"\n"
            digest.update(block.replace(b"\r\n", b"\n") if b"\r" in block else block)
        self.digest = digest.hexdigest()[:32]

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> str:
        line = self._file.read(self._offsets[index], self._offsets[index + 1])
        return line.removesuffix(b"\n").removesuffix(b"\r").decode()


def _decompressed(path: Path) -> Iterator[bytes]:
    # `Lines` strips one byte-order mark and one CRLF a line. Add both, so that it strips none of the text.
    yield codecs.BOM_UTF8
    for line in read_lines(path):
        yield f"{line}\r\n".encode()


def _passes_quick_check(block: bytes) -> bool:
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
        """A hash of the text alone, so a corpus may be moved, compressed or given other line endings."""
        return f"{self.sources.digest}:{self.targets.digest}"


def _find(prefix: Path, language: str) -> Path:
    plain = Path(f"{prefix}.{language}")
    for path in (plain, Path(f"{plain}.gz")):
        if path.exists():
            return path
    raise StokerError(f"{plain}: no such file, with or without .gz")
