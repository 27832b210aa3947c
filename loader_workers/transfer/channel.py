"""One data connection: batches from a loader host to a rank. Under CURVE it is encrypted with AES-256-GCM.

The host makes a random key for each connection, and sends it to the rank over ZeroMQ. Each direction derives
its own ciphers from that key. The nonce counts the pieces, so a piece that is changed, repeated, dropped,
moved or sent back fails to decrypt.
"""

import itertools
import socket
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal

from loader_workers.protocol import messages

LARGE_BATCH_BYTES = 256 << 10
"""Smaller batches go over ZeroMQ, where several can share a message."""
OPEN_SECONDS = 5.0
_PIECE_BYTES = 1 << 20  # small enough to stay in the CPU's cache between the cipher and the socket
_TAG_BYTES, _NONCE_BYTES, _LENGTH_BYTES = 16, 12, 4
_PIECES_PER_CIPHER = 1 << 16
"""At most 64 GiB, a sixth of what TLS 1.3 lets one AES-GCM key encrypt (RFC 8446, section 5.5)."""
_TCP_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 5, "TCP_USER_TIMEOUT": 20_000}
_TCP_OPTIONS["TCP_NOTSENT_LOWAT"] = 128 << 10  # bytes that wait long in the kernel leave the CPU's cache
_LOCAL_BUFFER_BYTES = 256 << 10
"""Within one machine, small socket buffers stay in the cache. Only a link with latency needs large ones."""


class Channel:
    """One end of a connection, for one thread. Any failure is an `OSError`. Transfers release the GIL."""

    def __init__(self, connection: socket.socket, side: Literal["host", "rank"], key: bytes | None) -> None:
        """With None for `key`, nothing is encrypted."""
        self.socket = connection
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _TCP_OPTIONS.items():
            with suppress(AttributeError, OSError):  # a sandbox or an old build of Python may lack one
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        if connection.getsockname()[:1] == connection.getpeername()[:1]:
            for option in socket.SO_SNDBUF, socket.SO_RCVBUF:
                connection.setsockopt(socket.SOL_SOCKET, option, _LOCAL_BUFFER_BYTES)
        self._encrypts = key is not None
        if key is not None:
            self._sending = _ciphers_and_nonces(key, side)
            self._receiving = _ciphers_and_nonces(key, "rank" if side == "host" else "host")
            self._piece = memoryview(bytearray(_PIECE_BYTES + _TAG_BYTES))

    def expect(self, record: bytes) -> None:
        """Receive a record whose content is known. If encrypted, it proves that the sender has the key."""
        self.receive_into(received := bytearray(len(record)))
        if received != record:
            raise ConnectionError("another program is at the other end")

    def send_header(self, header: bytes) -> None:
        self.send(len(header).to_bytes(_LENGTH_BYTES))
        self.send(header)

    def receive_header(self) -> bytes:
        self.receive_into(length := bytearray(_LENGTH_BYTES))
        if int.from_bytes(length) > messages.MAX_HEADER_BYTES:
            raise ConnectionError("a header is too long")
        self.receive_into(header := bytearray(int.from_bytes(length)))
        return bytes(header)

    def send(self, buffer: Any) -> None:
        data = memoryview(buffer)
        if not self._encrypts:
            self.socket.sendall(data)
            return
        for start in range(0, len(data), _PIECE_BYTES):
            plain = data[start : start + _PIECE_BYTES]
            sealed = self._piece[: len(plain) + _TAG_BYTES]
            cipher, nonce = next(self._sending)
            cipher.encrypt_into(nonce, plain, None, sealed)
            self.socket.sendall(sealed)

    def receive_into(self, buffer: Any) -> None:
        """Fill `buffer` with what one `send` of the same size has sent."""
        data = memoryview(buffer)
        if not self._encrypts:
            fill(self.socket, data)
            return
        from cryptography.exceptions import InvalidTag

        for start in range(0, len(data), _PIECE_BYTES):
            plain = data[start : start + _PIECE_BYTES]
            fill(self.socket, sealed := self._piece[: len(plain) + _TAG_BYTES])
            cipher, nonce = next(self._receiving)
            try:
                cipher.decrypt_into(nonce, sealed, None, plain)
            except InvalidTag:
                raise ConnectionError("the data was changed on its way") from None


def _ciphers_and_nonces(key: bytes, sender: str) -> Iterator[tuple[Any, bytes]]:
    """A cipher and a nonce for each piece that `sender` sends."""
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM
    from cryptography.hazmat.primitives.hashes import SHA256
    from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand

    for generation in itertools.count():
        derivation = HKDFExpand(SHA256(), messages.KEY_BYTES, f"{sender} {generation}".encode())
        cipher = AESGCM(derivation.derive(key))
        for number in range(_PIECES_PER_CIPHER):
            yield cipher, number.to_bytes(_NONCE_BYTES)


def fill(connection: socket.socket, data: memoryview) -> None:
    while data:
        if not (count := connection.recv_into(data, 0, socket.MSG_WAITALL)):
            raise ConnectionError("the other end has closed the connection")
        data = data[count:]


def shut_down(connection: socket.socket) -> None:
    """End any call on the socket, in any thread. Unlike `close`, this works if a fork has a copy of it."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
