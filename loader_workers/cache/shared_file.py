"""An open file that forked and spawned processes inherit.

It is read with `pread` and never mapped, so a full disk or a truncated file is an error and not a SIGBUS.
"""

import os
import tempfile
import weakref
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd
from typing import Any

from loader_workers.protocol.arena import memfd_create


class SharedFile:
    def __init__(self, descriptor: int) -> None:
        """Takes ownership of the descriptor."""
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False

    @classmethod
    def in_memory(cls, name: str) -> "SharedFile":
        """An empty file that ends with the last process that has it, and takes no room in /dev/shm."""
        try:
            return cls(memfd_create(name))
        except OSError:  # a sandbox forbids it
            with tempfile.TemporaryFile() as file:
                return cls(os.dup(file.fileno()))

    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def __reduce__(self) -> tuple[Any, ...]:
        assert is_spawning(), "a descriptor can be pickled only for a process that is being started"
        return _inherited, (DupFd(self.descriptor),)


def is_spawning() -> bool:
    """Whether `multiprocessing` is now pickling the arguments of a new process."""
    return get_spawning_popen() is not None


def _inherited(duplicate: Any) -> SharedFile:
    os.set_inheritable(descriptor := duplicate.detach(), False)
    return SharedFile(descriptor)
