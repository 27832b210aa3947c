"""Structures and calls of the Linux kernel that some builds of Python have no name for."""

import fcntl
import os
import socket
import struct
from contextlib import suppress

_TCP_INFO = struct.Struct("128xQ")  # `tcpi_bytes_received` in `struct tcp_info`
_FLOCK = struct.Struct("hhqqi4x")  # `struct flock`
_F_OFD_SETLK, _F_GET_SEALS = 37, 1034


def bytes_received(descriptor: int) -> int:
    """All that a TCP socket has received, read or not. 0 if the kernel does not tell."""
    with suppress(OSError, struct.error), socket.socket(fileno=os.dup(descriptor)) as tcp:
        return _TCP_INFO.unpack(tcp.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size))[0]
    return 0


def lock_byte(descriptor: int, offset: int) -> bool:
    """False if another open file has the lock. It ends when this one is closed, or its process is killed."""
    try:
        fcntl.fcntl(descriptor, _F_OFD_SETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, offset, 1, 0))
    except BlockingIOError:
        return False
    return True


def unlock_byte(descriptor: int, offset: int) -> None:
    fcntl.fcntl(descriptor, _F_OFD_SETLK, _FLOCK.pack(fcntl.F_UNLCK, os.SEEK_SET, offset, 1, 0))


def is_in_memory(descriptor: int) -> bool:
    """Whether a file is a memfd or lies in a tmpfs, such as /dev/shm. No other file has seals."""
    with suppress(OSError):
        return fcntl.fcntl(descriptor, _F_GET_SEALS) >= 0
    return False
