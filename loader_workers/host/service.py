"""A loader host: serves any number of ranks and runs on one port, from its local loaders."""

import ctypes
import logging
import os
import secrets
import socket
import sys
from collections import deque
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import zmq

from loader_workers.client.permit_scheduler import Request
from loader_workers.client.socket_feed import SocketFeed
from loader_workers.errors import StokerError
from loader_workers.protocol import messages
from loader_workers.protocol.addresses import resolve, split_address
from loader_workers.protocol.keys import Keys, require_keys
from loader_workers.protocol.nest import Malformed

log = logging.getLogger("stoker")

MAX_OPEN_PERMITS = 65_536
MAX_OPEN_BYTES = 256 << 20
MAX_BUFFERED_BYTES = 1 << 30
_MAX_IN_FLIGHT = 1024  # each holds a slot, and slots cost descriptors
_DRAIN_SECONDS = 20.0
_TICK_SECONDS = 0.1
_SMALL_TREE_BYTES, _SMALL_FRAME_BYTES = 16 << 10, 256 << 10

_Reply = list[tuple[messages.Answer, Any]]


class _Sender(NamedTuple):
    """Where a permit came from, and so where its answer goes."""

    peer: bytes
    attempt: int
    received: float
    size: int


def endpoint_for(address: str, guarded: bool) -> str:
    """Where to bind. Unless `guarded` by keys or waived with `--insecure`, only loopback will do."""
    host, port = split_address(address)
    endpoints = resolve("0.0.0.0" if host == "*" else host, port)
    if not endpoints:
        raise StokerError(f"cannot bind {address}: the name {host} does not resolve")
    endpoint = min(endpoints, key=lambda one: "[" in one)
    if not guarded:
        require_keys(split_address(endpoint)[0], address)
    return endpoint


def _listen(endpoint: str) -> socket.socket:
    """A socket of our own, so that the port stays ours when ZeroMQ's socket is replaced."""
    family = socket.AF_INET6 if "[" in endpoint else socket.AF_INET
    try:
        listener = socket.create_server(
            split_address(endpoint), family=family, backlog=4096, dualstack_ipv6="[::]" in endpoint
        )
    except OSError as error:
        raise StokerError(f"cannot bind {endpoint}: {os.strerror(error.errno or 0)}") from None
    listener.setblocking(False)
    return listener


def _unaccounted_bytes() -> int:
    """Private memory, beyond what copies of the batches in our slots explain. Encryption makes two."""
    if sys.platform != "linux":
        return 0
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    private, slots = (int(status.get(key, "0").split()[0]) << 10 for key in ("RssAnon", "RssShmem"))
    return max(0, private - 2 * slots)


class Host:
    """Relays permits to its own loaders through a `SocketFeed`, which also handles their faults."""

    def __init__(self, feed: SocketFeed, hello: messages.Hello, endpoint: str, keys: Keys | None) -> None:
        self.sent_bytes = self.dropped = 0
        self.draining = False
        self._feed, self._keys = feed, keys
        self._hello = hello._replace(session=secrets.token_hex(8))
        self._senders: dict[Request, _Sender] = {}
        self._open_bytes = 0
        self._finished = feed.finished = []
        self._backlog: deque[tuple[messages.Permit, _Sender]] = deque()
        self._listener = _listen(endpoint)
        self.endpoint = f"{endpoint.rpartition(':')[0]}:{self._listener.getsockname()[1]}"
        self._authenticator = keys.authenticator(feed.connections.context) if keys else None
        if self._authenticator:
            feed.connections.poller.register(self._authenticator, zmq.POLLIN)
        self._socket = self._open()
        self._baseline_memory = _unaccounted_bytes()
        self._next_memory_check = self._trim_until = 0.0

    def serve(self) -> None:
        """Until `draining` is set and the permits taken before then are answered.

        Ranks then see the connection close, and issue what they sent in between to other hosts.
        """
        deadline = monotonic() + _DRAIN_SECONDS
        while not self.draining or ((self._senders or self._backlog) and monotonic() < deadline):
            if not self.draining:
                deadline = monotonic() + _DRAIN_SECONDS
            readable = self._feed.poll(_TICK_SECONDS)
            self._feed.check()
            if self._keys and self._authenticator and self._authenticator in readable:
                self.dropped += not self._keys.authenticate(self._authenticator)
            if self._socket in readable:
                self._read()
            if self._backlog:
                self._admit()
            if self._finished:
                self._forward()
            if monotonic() > self._next_memory_check:
                self._check_memory()
        self._socket.close(linger=5000)
        self._listener.close()

    def _open(self) -> zmq.Socket:
        router = self._feed.connections.context.socket(zmq.ROUTER)
        router.setsockopt(zmq.IPV6, "[" in self.endpoint)
        # ZeroMQ cuts off a peer whose frame is over this. The margin lets us count those just over ours.
        router.setsockopt(zmq.MAXMSGSIZE, 2 * messages.MAX_HEADER_BYTES)
        router.setsockopt(zmq.RCVHWM, 16)
        router.setsockopt(zmq.SNDHWM, 4 * messages.MAX_PERMITS)
        router.setsockopt(zmq.TCP_KEEPALIVE, 1)
        router.setsockopt(zmq.TCP_KEEPALIVE_IDLE, 30)
        router.setsockopt(zmq.USE_FD, os.dup(self._listener.fileno()))
        if self._keys:
            self._keys.secure_server(router)
        router.bind(self.endpoint)
        self._feed.connections.poller.register(router, zmq.POLLIN)
        return router

    def _check_memory(self) -> None:
        """Guard against a message of endless frames.

        ZeroMQ limits the size of a frame but not of a message, and delivers nothing until the last frame.
        Only this process's memory shows such a message, and only closing the socket ends it. Ranks reconnect.
        """
        if monotonic() < self._trim_until and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)  # glibc would keep what ZeroMQ is freeing, and the baseline would keep rising
        self._next_memory_check, memory = monotonic() + _TICK_SECONDS, _unaccounted_bytes()
        self._baseline_memory = min(self._baseline_memory, memory)
        if memory - self._baseline_memory > MAX_BUFFERED_BYTES:
            log.warning(
                f"warning: messages took over {MAX_BUFFERED_BYTES >> 20} MiB; closing all connections"
            )
            self.dropped += 1
            self._feed.connections.poller.unregister(self._socket)
            self._socket.close(linger=0)
            self._socket, self._baseline_memory, self._trim_until = self._open(), memory, monotonic() + 30

    def _admit(self) -> None:
        while self._backlog and len(self._senders) < _MAX_IN_FLIGHT:
            permit, sender = self._backlog.popleft()
            self._senders[self._feed.release(permit)] = sender
        self._feed.send()

    def _read(self) -> None:
        for _ in range(256):  # bounded, so that answers are forwarded in between
            try:
                peer, header, *extra = self._socket.recv_multipart(zmq.DONTWAIT)
            except zmq.Again:
                return
            try:
                if extra:
                    raise Malformed("a rank sends one frame")
                if not self.draining:
                    self._handle(peer, header)
            except Malformed:
                self.dropped += 1

    def _handle(self, peer: bytes, header: bytes) -> None:
        if not header:  # ZeroMQ's probe: a rank has connected
            self._socket.send_multipart([peer, messages.encode(self._hello)])
            return
        message = messages.decode(header)
        if isinstance(message, messages.Learned):
            self._feed.learned_cache.add(message.data)
        elif not isinstance(message, messages.Permits):
            raise Malformed("not a message for a loader")
        elif len(self._backlog) >= MAX_OPEN_PERMITS or self._open_bytes + len(header) > MAX_OPEN_BYTES:
            raise Malformed("too many open permits")
        elif len(header) > messages.MAX_HEADER_BYTES // 2:  # they may grow as they are passed on
            raise Malformed("oversized permits")
        elif message.session == self._hello.session:
            for assignment in message.assignments:
                if assignment.permit.stream not in self._hello.streams:
                    raise Malformed("a permit for no stream")
                sender = _Sender(
                    peer, assignment.attempt, monotonic(), len(header) // len(message.assignments)
                )
                self._backlog.append((assignment.permit, sender))
                self._open_bytes += sender.size

    def _forward(self) -> None:
        """Send finished answers. A rank's small ones share a message, which saves work at both ends."""
        now = monotonic()
        replies: dict[bytes, _Reply] = {}
        for request in self._finished:
            assert request.answer is not None
            sender, answer = self._senders.pop(request), request.answer
            self._open_bytes -= sender.size
            answer = answer._replace(
                attempt=sender.attempt,
                outcome=answer.outcome if request.memory is None else "frame",
                queued_seconds=max(0.0, now - sender.received - answer.build_seconds),
            )
            replies.setdefault(sender.peer, []).append((answer, request.memory))
            if len(answer.tree) > _SMALL_TREE_BYTES or answer.size > _SMALL_FRAME_BYTES or answer.error:
                self._send(sender.peer, replies.pop(sender.peer))
        for peer, reply in replies.items():
            self._send(peer, reply)
        self._finished.clear()

    def _send(self, peer: bytes, reply: _Reply) -> None:
        answers = [answer for answer, _ in reply]
        # Sent straight from the slots, which are free again when ZeroMQ lets go of them.
        frames = [memory for _, memory in reply if memory is not None]
        self._socket.send_multipart([peer, messages.encode(messages.Answers(answers)), *frames], copy=False)
        self.sent_bytes += sum(answer.size + len(answer.tree) for answer in answers)
