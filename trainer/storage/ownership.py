"""Keeps a run from writing over a user's files or another run. It needs no torch, for `stoker status`."""

import errno
import fcntl
import os
import re
import secrets
import struct
from contextlib import suppress
from pathlib import Path
from typing import IO

from loader_workers import StokerError
from trainer.storage.old_releases import is_unmarked_run
from trainer.storage.records import LOG, RECORDS, STATUS

_LOCK = ".lock"
_OWNER = ".stoker-run"
"""Marks a run's folder. The file holds a random name of the latest start, which alone may write."""
_CHECKPOINT_NAME = re.compile(r"best|latest|step-\d+")

_open_locks: set[IO[bytes]] = set()


class Ownership:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock: IO[bytes] | None = None
        self.start: str | None = None
        """The random name of this start, once it has claimed the folder."""

    @property
    def locked(self) -> bool:
        return self._lock is not None

    def lock(self) -> None:
        """Keep other runs out until this process ends, however it ends."""
        if self._lock:
            return
        if (name := _in_the_way(self._folder)) and not _is_run(self._folder):
            raise StokerError(
                f"{self._folder} is not a run's folder, and a run there could overwrite its {name}; "
                "give another --out, or move that away"
            )
        self._folder.mkdir(parents=True, exist_ok=True)
        file = (self._folder / _LOCK).open("ab")
        try:
            # An OFD lock belongs to the open file. A plain POSIX lock would end as soon as the job closed
            # another descriptor of the file, as when the job copies the folder.
            _set_lock(file, fcntl.F_WRLCK)
        except OSError as error:  # where the file system has no locks, `check` keeps two runs apart
            if error.errno in (errno.EACCES, errno.EAGAIN):
                file.close()
                raise StokerError(
                    f"another run is using {self._folder}; stop it, or give another --out"
                ) from None
        self._lock = file
        _open_locks.add(file)

    def unlock(self) -> None:
        if file := self._lock:
            self._lock = None
            _open_locks.discard(file)
            with suppress(OSError, ValueError), file:
                _set_lock(file, fcntl.F_UNLCK)  # a child that C code has forked may share the open file

    def claim(self) -> None:
        """Make this start the only writer. Call it once the run is accepted, before any change."""
        start = secrets.token_hex(8)
        (self._folder / _OWNER).write_text(start)
        self.start = start

    def join(self, start: str) -> bool:
        """For a survivor that would write in rank 0's place. Returns whether this is rank 0's folder."""
        self.start = start
        with suppress(OSError):
            return (self._folder / _OWNER).read_text() == start
        return False

    def check(self) -> None:
        """Raise if a later start has claimed the folder. Locks may be unsupported, deleted or per machine."""
        if not self.start:
            return
        with suppress(OSError):
            if (self._folder / _OWNER).read_text() not in (self.start, ""):
                raise StokerError(f"another run has been started in {self._folder}, so this one ends")


def is_locked(folder: Path) -> bool:
    """Test the lock without taking it, since holding it could make a run that is just starting fail."""
    with suppress(FileNotFoundError, NotADirectoryError), (folder / _LOCK).open() as file:
        try:
            os.lockf(file.fileno(), os.F_TEST, 0)
        except (BlockingIOError, PermissionError):
            return True
    return False


def _in_the_way(folder: Path) -> str | None:
    """A file that a run would replace, add to or move. A start that was refused leaves its lock and log."""
    names = [name for name in (*RECORDS, STATUS, ".stops") if os.path.lexists(folder / name)]
    if (folder / _LOCK).exists():
        names = [name for name in names if name != LOG]
    paths = [path for path in folder.glob("checkpoints/*") if _CHECKPOINT_NAME.fullmatch(path.name)]
    paths += folder.glob(f"pictures/*-{'[0-9]' * 8}.png")
    return next(iter(names + [str(path.relative_to(folder)) for path in paths]), None)


def _is_run(folder: Path) -> bool:
    """A copy of a mirror, or of a run's checkpoints, has no `_OWNER`."""
    has_saved = any(folder.glob("checkpoints/*/state.msgpack"))
    return (folder / _OWNER).exists() or has_saved or is_unmarked_run(folder)


def _set_lock(file: IO[bytes], kind: int) -> None:
    fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, os.SEEK_SET, 0, 0, 0))


def _close_in_child() -> None:
    """Otherwise a process that the job has forked would keep the folder locked after its rank has died."""
    while _open_locks:
        _open_locks.pop().close()


os.register_at_fork(after_in_child=_close_in_child)
