"""Records by index, in one file that any number of processes read and fill at once.

The file begins with a table that gives each record's offset, size and checksum. Records are appended after
it, and each is entered in the table once it is whole. Every read verifies the checksum, so a killed writer,
a full disk or a damaged file costs only the building of some records again.
"""

import os
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import numpy as np
from xxhash import xxh3_64_intdigest

from loader_workers.cache.room import Room
from loader_workers.cache.shared_file import SharedFile
from loader_workers.compat.linux import lock_byte, unlock_byte
from loader_workers.protocol.nest import allocate

_ROW = struct.Struct("<QQQ")
_CLAIM_SECONDS = 5.0
"""How long a process waits for another that is building the same record, and may have been stopped."""
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 2e-4, 0.02


class Entries:
    def __init__(self, file: SharedFile, count: int, max_bytes: float | None, salt: int = 0) -> None:
        """`salt` enters the checksums, so that a file of other records under the same name is not used."""
        self.is_full = False
        """Whether this process's last record was not stored."""
        self._file, self._salt = file, salt
        self._start = count * _ROW.size + 1
        self._room = Room(file, max_bytes)
        self._known_size = 0

    @property
    def nbytes(self) -> int:
        return max(self._file.size() - self._start, 0)

    def get(self, index: int, build: Callable[[int], np.ndarray]) -> tuple[np.ndarray, bool]:
        """A record in memory of the caller's own, and whether it was found. If not, it has been built."""
        if (record := self._read(index)) is not None:
            return record, True
        with self._claim(index) as appender:
            if (record := self._read(index)) is not None:
                return record, True
            record = build(index)
            self.is_full = appender is None or not self._write(appender, index, record)
        return record, False

    def _read(self, index: int) -> np.ndarray | None:
        descriptor = self._file.descriptor
        try:
            offset, size, checksum = _ROW.unpack(os.pread(descriptor, _ROW.size, index * _ROW.size))
            if offset + size > self._known_size:
                self._known_size = self._file.size()
            if not size or offset + size > self._known_size:
                return None
            os.preadv(descriptor, [record := allocate(size, zeroed=False)], offset)  # type: ignore[list-item]
        except (OSError, struct.error):
            return None
        return record if self._checksum(index, record) == checksum else None

    def _write(self, appender: int, index: int, record: np.ndarray) -> bool:
        end = self._start + self._room.limit
        with suppress(OSError):
            if (size := self._file.size()) < self._start:
                # Unlike `ftruncate`, this never cuts off what another process has just written.
                os.pwrite(self._file.descriptor, b"\0", self._start - 1)
            if max(size, self._start) + len(record) <= end and self._room.take(len(record)):
                written = os.write(appender, record.data)
                offset = os.lseek(appender, 0, os.SEEK_CUR) - written
                if offset + written > end:  # another process has taken the last of the room
                    os.ftruncate(appender, min(offset, end))
                elif written == len(record):
                    row = _ROW.pack(offset, written, self._checksum(index, record))
                    return os.pwrite(self._file.descriptor, row, index * _ROW.size) == _ROW.size
        return False

    def _checksum(self, index: int, record: np.ndarray) -> int:
        return xxh3_64_intdigest(record.data, seed=self._salt ^ index)

    @contextmanager
    def _claim(self, index: int) -> Iterator[int | None]:
        """Makes others wait for this record. Gives a descriptor that appends, or None if there is none.

        The file is opened afresh, since an inherited descriptor shares its locks and its position.
        """
        try:
            appender = os.open(f"/proc/self/fd/{self._file.descriptor}", os.O_WRONLY | os.O_APPEND)
        except OSError:
            appender = None
        if appender is None:
            yield None
            return
        try:
            deadline, pause = time.monotonic() + _CLAIM_SECONDS, _FIRST_PAUSE_SECONDS
            with suppress(OSError):  # a file system without locks
                while not self.is_full and not lock_byte(appender, index) and time.monotonic() < deadline:
                    time.sleep(pause)
                    pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)
            yield appender
        finally:
            with suppress(OSError):  # a fork that the data set made may keep the descriptor open
                unlock_byte(appender, index)
            with suppress(OSError):  # NFS reports a full disk only now
                os.close(appender)
