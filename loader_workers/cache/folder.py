"""A cache in a folder, which other runs share. docs/reference/formats.md describes its files."""

import fcntl
import hashlib
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from loader_workers.cache.entries import Entries
from loader_workers.cache.originals import NotCacheable, Originals
from loader_workers.cache.shared_file import SharedFile

log = logging.getLogger("stoker")

FORMAT = 1
_MAX_PROBES, _EXAMPLES_PER_PROBE = 16, 32
_TRIES_PER_PROBE = 3
_HASH_DIGITS = 16


class Folder:
    """The file's name is a hash of the key, and a hash of a few examples that each run builds afresh.

    So a run whose code gives other examples under the same key gets another file, even if both runs start
    at once on an empty folder.
    """

    def __init__(
        self, path: Path, key: str | None, originals: Originals, count: int, max_bytes: float | None
    ):
        self._path = path / f"stoker-{os.geteuid()}"  # users who share a folder do not share examples
        self._originals, self._count, self._max_bytes = originals, count, max_bytes
        self._prefix = _hash(ascii([FORMAT, key, _identity(originals.dataset), count]).encode())
        # The first loader that needs the file finds its name for all. Reading examples here, before the
        # loaders are forked, could start threads or open connections that a fork breaks.
        self._name = Entries(SharedFile.in_memory("stoker-cache-name"), 1, None)

    def open(self) -> Entries | None:
        """None if the folder cannot be used."""
        with suppress(OSError):
            if name := self._name.get(0, self._prepare)[0].tobytes().strip():
                return self._entries(name.decode())
        return None

    def _prepare(self, _: int) -> np.ndarray:
        """Makes the file. Returns its name, or a space if the folder cannot be used."""
        probes = dict(self._probes())
        name = f"{self._prefix}-{_hash(*(record.data for record in probes.values()))}.cache"
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            self._remove_stale_files(name)
            entries = self._entries(name)
        except OSError as error:
            log.warning(f"warning: Cached cannot use {self._path} ({error.strerror}), so it uses memory")
            name = " "
        else:
            for index in probes:
                entries.get(index, probes.__getitem__)
        return np.frombuffer(name.encode(), np.uint8)

    def _probes(self) -> Iterator[tuple[int, np.ndarray]]:
        count = min(_MAX_PROBES, 1 + self._count // _EXAMPLES_PER_PROBE)
        for part in range(count):
            for index in islice(range(part * self._count // count, self._count), _TRIES_PER_PROBE):
                try:
                    yield index, self._originals.record(index)
                    break
                except NotCacheable:
                    raise
                except Exception:  # a bad example fails when it is asked for, where it can be skipped
                    continue

    def _entries(self, name: str) -> Entries:
        # Only the owner may read the examples, and only a file of the owner's is trusted.
        file = SharedFile(os.open(self._path / name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600))
        if os.fstat(file.descriptor).st_uid != os.geteuid():
            raise PermissionError(0, f"{name} belongs to another user")
        with suppress(OSError):
            fcntl.flock(file.descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)  # marks the file as in use
        return Entries(file, self._count, self._max_bytes, salt=int(_hash(name.encode()), 16))

    def _remove_stale_files(self, name: str) -> None:
        for path in self._path.glob(f"{self._prefix}-*.cache"):
            if path.name != name:
                with suppress(OSError), path.open("r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    path.unlink()


def _identity(dataset: Any) -> Any:
    """What a data set says of its content without being read: its fingerprint, and which rows it selects."""
    if hasattr(dataset, "fingerprint"):
        return str(dataset.fingerprint())
    if isinstance(dataset, Subset):  # folds of a cross-validation share their length and most examples
        return [_hash(np.asarray(dataset.indices).tobytes()), _identity(dataset.dataset)]
    if isinstance(dataset, ConcatDataset):
        return [dataset.cumulative_sizes, *map(_identity, dataset.datasets)]
    return None


def _hash(*parts: bytes | memoryview) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(part)
    return hashed.hexdigest()[:_HASH_DIGITS]
