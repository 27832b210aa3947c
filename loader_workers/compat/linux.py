"""A field of the Linux kernel's that Python has no name for."""

import os
import socket
import struct
from contextlib import suppress

_TCP_INFO = struct.Struct("128xQ")  # `tcpi_bytes_received` in `struct tcp_info`


def bytes_received(descriptor: int) -> int:
    """All that a TCP socket has received, read or not. 0 if the kernel does not tell."""
    with suppress(OSError, struct.error), socket.socket(fileno=os.dup(descriptor)) as tcp:
        return _TCP_INFO.unpack(tcp.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size))[0]
    return 0
