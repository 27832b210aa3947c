"""A bounded folder of byte ranges that were downloaded, shared by processes.

A full cache keeps what it has. An epoch reads each range once, so dropping old ranges for new ones would
drop each before its next use.
"""

import contextlib
import fcntl
import hashlib
import os
import re
import time
import zlib
from pathlib import Path

from loader_workers.store.disk import replacing

IDLE_SECONDS = 3600
"""How long the entries of another data set must be unused before they are evicted."""
_RECOUNT_SECONDS = 60
_ENTRY = re.compile(r"[0-9a-f]{16}-[0-9a-f]{32}\.range")
_CHECKSUM_BYTES = 4


class Cache:
    def __init__(self, folder: Path, limit_bytes: int, owner: str) -> None:
        """`owner` identifies the data set in use, whose entries are never evicted."""
        self._folder, self._limit_bytes, self._owner = folder, limit_bytes, _hash(owner, 8)
        self._next_recount = 0.0

    def get(self, key: str) -> bytes | None:
        path = self._path(key)
        with contextlib.suppress(OSError):
            with path.open("rb") as file:
                checksum, data = file.read(_CHECKSUM_BYTES), file.read()
            if data and checksum == _checksum(data):
                with contextlib.suppress(OSError):
                    os.utime(path)
                return data
            path.unlink()  # a power cut can leave a renamed file without its bytes
        return None

    def put(self, key: str, data: bytes) -> None:
        """Does nothing if the cache or the disk is full."""
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            ledger = os.open(self._folder / "stoker-used-bytes", os.O_RDWR | os.O_CREAT, 0o666)
            try:
                _lock(ledger)
                if not self._path(key).exists() and self._reserve(ledger, len(data) + _CHECKSUM_BYTES):
                    self._write(self._path(key), data)
            finally:
                fcntl.flock(ledger, fcntl.LOCK_UN)  # closing would not do, if a forked child has a copy
                os.close(ledger)

    def _path(self, key: str) -> Path:
        return self._folder / f"{self._owner}-{_hash(key, 16)}.range"

    def _write(self, path: Path, data: bytes) -> None:
        unfinished = self._folder / "stoker-unfinished"  # one name, so killed writers leave one file at most
        with replacing(path, unfinished), unfinished.open("wb") as file:
            file.writelines([_checksum(data), data])

    def _reserve(self, ledger: int, size: int) -> bool:
        """Counts before writing, so a kill can only leave the count too high, until the next recount."""
        text = os.pread(ledger, 20, 0)
        used = int(text) if text.isdigit() else self._recount()
        if used + size > self._limit_bytes and time.monotonic() >= self._next_recount:
            used, self._next_recount = self._recount(), time.monotonic() + _RECOUNT_SECONDS
        fits = used + size <= self._limit_bytes
        os.pwrite(ledger, b"%020d" % (used + size * fits), 0)
        return fits

    def _recount(self) -> int:
        used = 0
        for path in self._folder.iterdir():
            if _ENTRY.fullmatch(path.name):
                stat = path.stat()
                if path.name.startswith(self._owner) or time.time() - stat.st_mtime < IDLE_SECONDS:
                    used += stat.st_size
                else:
                    path.unlink()
        return used


def _lock(descriptor: int) -> None:
    """Gives up after about a second, since the holder may be a stopped process."""
    for _ in range(500):
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.002)
    raise TimeoutError


def _hash(text: str, size: int) -> str:
    return hashlib.blake2b(os.fsencode(text), digest_size=size).hexdigest()


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_BYTES, "little")
