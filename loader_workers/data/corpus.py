"""Parallel text, indexed once and then memory-mapped. The index takes 16 bytes for each sentence pair."""

import codecs
import hashlib
from array import array
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from loader_workers.data._signatures import SIGNATURE_BYTES, format_of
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
        checked = is_gzip(path)  # `read_lines` has checked a gzip file while unpacking it
        while start < self._file.size:
            block = self._file.read(start, self._file.line_end(start + _BLOCK_BYTES, MAX_LINE_BYTES + 2))
            ends = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n")) + start + 1
            self._offsets.frombytes(ends.astype(np.int64).tobytes())
            start += len(block)
            if not block.endswith(b"\n"):
                self._offsets.append(start)
                block += b"\n"
            text = block.replace(b"\r\n", b"\n") if b"\r" in block else block
            if not checked and (len(block) > MAX_LINE_BYTES or not _passes_quick_check(text)):
                deque(read_lines(path), maxlen=0)  # slow full check, whose error names the bad line
                checked = True
            if b"\r" in text:
                text = b"\n".join(line.rstrip(b"\r") for line in text.split(b"\n"))
            digest.update(text)
        self.digest = digest.hexdigest()[:32]

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> str:
        line = self._file.read(self._offsets[index], self._offsets[index + 1])
        return line.rstrip(b"\r\n").decode()


def _decompressed(path: Path) -> Iterator[bytes]:
    yield codecs.BOM_UTF8  # `Lines` strips one byte-order mark, which must not be part of the text
    for line in read_lines(path):
        yield f"{line}\n".encode()


def _passes_quick_check(text: bytes) -> bool:
    """Whether these lines, with CRLF made LF, are free of all that `read_lines` might refuse."""
    try:
        text.decode()
    except UnicodeDecodeError:
        return False
    return b"\r" not in text and b"\0" not in text and not format_of(text[:SIGNATURE_BYTES])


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
