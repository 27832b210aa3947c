"""Writing large files quickly and durably, and their checksums."""

import fcntl
import hashlib
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np

from loader_workers.store.disk import read_chunks, sync

_ALIGNMENT = 4096  # of the memory, the offset and the length of direct I/O
_CHUNK_BYTES = 64 << 20
_HASH_THREADS = 8


def allocate(size: int) -> np.ndarray:
    """Zeroed bytes that `write_files` can hand to the disk as they are."""
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size]


def write_files(folder: Path, contents: Mapping[str, np.ndarray]) -> dict[str, str]:
    """Write and fsync files. Returns their checksums, which are computed meanwhile."""
    with ThreadPoolExecutor(_HASH_THREADS) as pool:
        hashes = {name: pool.submit(hashlib.sha256, content.data) for name, content in contents.items()}
        for name, content in contents.items():
            with (folder / name).open("wb") as file:
                file.write(content[_write_directly(file, content) :].data)
            sync(folder / name)
        return {name: one.result().hexdigest() for name, one in sorted(hashes.items())}


def _write_directly(file: IO[bytes], content: np.ndarray) -> int:
    """Write as much as the file system takes without the page cache, and return how much that is.

    Copying into fresh pages of the cache takes longer than a fast disk, and a core that training needs.
    """
    written, end = 0, len(content) - len(content) % _ALIGNMENT
    flags = fcntl.fcntl(file, fcntl.F_GETFL)
    with suppress(OSError):  # an error that is not about direct I/O comes again in the ordinary write
        fcntl.fcntl(file, fcntl.F_SETFL, flags | os.O_DIRECT)
        while written < end:
            written += os.write(file.fileno(), content[written : min(written + _CHUNK_BYTES, end)].data)
    fcntl.fcntl(file, fcntl.F_SETFL, flags)
    return written


def checksums(paths: Iterable[Path]) -> list[str]:
    with ThreadPoolExecutor(_HASH_THREADS) as pool:
        return list(pool.map(checksum, paths))


def checksum(path: Path, on_progress: Callable[[], None] = lambda: None) -> str:
    digest = hashlib.sha256()
    for chunk in read_chunks(path, on_progress):
        digest.update(chunk)
    return digest.hexdigest()
