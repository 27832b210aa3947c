"""Separates a forked process's open files from its parent's."""

import fcntl
import logging
import os
import stat
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

# Not O_TMPFILE or O_NOFOLLOW, which `fcntl` also reports, and which would not open the same file again.
_KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | os.O_SYNC | os.O_DIRECT


def reopen_files() -> None:
    """Give this process its own position in each inherited file, and no share in its parent's `flock`s.

    Otherwise loaders that `seek` and `read` one file would read each other's examples, and a file that the
    user has closed would stay locked. Output files stay shared, or the processes would overwrite each other.
    """
    try:
        descriptors = list(map(int, os.listdir("/proc/self/fd")))
    except OSError:
        return
    logs = cache(_log_files)  # it touches many pages, each of which a new fork must copy
    for descriptor in descriptors:
        with suppress(OSError):
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode) and not stat.S_ISDIR(status.st_mode):
                continue
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & _KEPT_FLAGS
            mode = flags & os.O_ACCMODE
            if mode == os.O_RDONLY or (mode == os.O_RDWR and (status.st_dev, status.st_ino) not in logs()):
                _reopen(descriptor, flags)
            elif b"lock:" in Path(f"/proc/self/fdinfo/{descriptor}").read_bytes():
                _reopen(descriptor, flags | os.O_APPEND)


def close_stdin() -> None:
    """As in a `DataLoader` worker. A child such as ffmpeg would otherwise read the user's terminal."""
    with suppress(OSError):
        if os.get_inheritable(0):  # else it is a file that was opened while there was no standard input
            with open(os.devnull, "rb") as nothing:
                os.dup2(nothing.fileno(), 0)
    sys.stdin = open(os.devnull, encoding="utf-8")  # noqa: SIM115


def _reopen(descriptor: int, flags: int) -> None:
    position = os.lseek(descriptor, 0, os.SEEK_CUR)
    own = os.open(f"/proc/self/fd/{descriptor}", flags)
    try:
        os.lseek(own, position, os.SEEK_SET)
        os.dup2(own, descriptor, inheritable=os.get_inheritable(descriptor))
    finally:
        os.close(own)


def _log_files() -> set[tuple[int, int]]:
    """The device and inode of the standard streams and of `logging`'s, which may be open for reading too."""
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = [handler for logger in loggers for handler in getattr(logger, "handlers", ())]
    found = set()
    for stream in 1, 2, sys.stdout, sys.stderr, *(vars(handler).get("stream") for handler in handlers):
        with suppress(OSError, ValueError, AttributeError, TypeError):
            status = os.fstat(stream if isinstance(stream, int) else stream.fileno())
            found.add((status.st_dev, status.st_ino))
    return found
