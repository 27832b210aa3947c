"""A copy of a checkpoint's files in memory, to write in the background."""

import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from loader_workers.protocol import nest
from trainer.storage.checkpoint import BLOCK, TREE
from trainer.storage.files import allocate, write_files
from trainer.storage.tensor_file import TensorFile

Files = Mapping[str, Any]
"""By file name: a nest for `BLOCK`, and the content of a `TensorFile` for any other."""


class Snapshot:
    """The memory is reused from one save to the next, to avoid page faults."""

    def __init__(self) -> None:
        self._memory: dict[str, np.ndarray] = {}
        self._contents: dict[str, np.ndarray] = {}

    @property
    def size_bytes(self) -> int:
        return sum(map(len, self._contents.values()))

    @staticmethod
    def sizes(files: Files) -> dict[str, int]:
        """The bytes that `take` would need. Raises if something cannot be saved."""
        return {name: _lay_out(name, content).size for name, content in files.items()}

    def reserve(self, sizes: Mapping[str, int]) -> None:
        """Fault in the pages now, so that the first `take` is as quick as later calls."""
        for name, size in sizes.items():
            self._buffer(name, size)[:: mmap.PAGESIZE] = 0

    def take(self, files: Files) -> None:
        self._contents = {}
        for name, content in files.items():
            laid_out = _lay_out(name, content)
            self._contents[name] = self._buffer(name, laid_out.size)
            laid_out.write(self._contents[name])
            if isinstance(laid_out, nest.Packed):
                self._contents[TREE] = np.frombuffer(laid_out.tree, np.uint8)

    def write(self, folder: Path) -> dict[str, str]:
        """Returns the files' checksums, once they are on disk."""
        folder.mkdir(exist_ok=True)  # another rank may be writing its shards there
        return write_files(folder, self._contents)

    def _buffer(self, name: str, size: int) -> np.ndarray:
        if name not in self._memory or len(self._memory[name]) < size:
            self._memory[name] = allocate(size + size // 16)
        return self._memory[name][:size]


def _lay_out(name: str, content: Any) -> nest.Packed | TensorFile:
    return nest.Packed(content) if name == BLOCK else TensorFile(content)
