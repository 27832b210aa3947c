"""A loader host: serves any number of ranks and runs on one port, from its local loaders."""

import ctypes
import logging
import os
import secrets
import socket
from pathlib import Path
from time import monotonic
from typing import Any

import zmq

from loader_workers.client.socket_feed import SocketFeed
from loader_workers.errors import StokerError
from loader_workers.fleet.peers import Request
from loader_workers.host.backlog import Backlog
from loader_workers.host.pace import Work
from loader_workers.host.subscribers import Subscribers
from loader_workers.protocol import messages
from loader_workers.protocol.addresses import resolve, split_address
from loader_workers.protocol.keys import Keys, require_keys
from loader_workers.protocol.nest import Malformed
from loader_workers.resources import read_fields
from loader_workers.transfer.channel import LARGE_BATCH_BYTES
from loader_workers.transfer.senders import Senders

log = logging.getLogger("stoker")

MAX_OPEN_PERMITS = 65_536
MAX_OPEN_BYTES = 256 << 20
MAX_BUFFERED_BYTES = 1 << 30
_DRAIN_SECONDS, _LINGER_SECONDS = 15.0, 2.5
_TICK_SECONDS = 0.1
_SMALL_TREE_BYTES = 16 << 10

_Reply = list[tuple[messages.Answer, Any]]


def endpoint_for(address: str, guarded: bool) -> str:
    """The endpoint to bind. It must be on loopback unless `guarded`, by keys or by `--insecure`."""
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
    """This process's private memory, less the two copies that encryption makes of each batch in a slot."""
    status = read_fields(Path("/proc/self/status"))
    return max(0, status.get("RssAnon:", 0) - 2 * status.get("RssShmem:", 0)) << 10


class Host:
    """Relays permits to its own loaders through a `SocketFeed`, which also handles their faults."""

    def __init__(
        self, feed: SocketFeed, hello: messages.Hello, endpoint: str, keys: Keys | None, data_port: int = 0
    ) -> None:
        self.sent_bytes = self._dropped = 0
        self.draining = False
        """Set it, as from a signal handler, to make `serve` return."""
        self.backlog = Backlog(hello.workers)
        self._feed, self._keys = feed, keys
        self._hello = hello._replace(session=secrets.token_hex(8))
        self._started: dict[Request, Work] = {}
        self._open_bytes = 0
        self._finished = feed.finished = []
        self._subscribers = Subscribers(self._send_message)
        self._listener = _listen(endpoint)
        address = endpoint.rpartition(":")[0]
        self.endpoint = f"{address}:{self._listener.getsockname()[1]}"
        try:
            self._senders = Senders(_listen(f"{address}:{data_port}"), encrypts=bool(keys))
        except StokerError as error:
            raise StokerError(f"--data_port: {error}") from None
        feed.connections.poller.register(self._senders.listener.fileno(), zmq.POLLIN)
        self._authenticator = keys.authenticator(feed.connections.context) if keys else None
        if self._authenticator:
            feed.connections.poller.register(self._authenticator, zmq.POLLIN)
        self._socket = self._open()
        self._baseline_memory = _unaccounted_bytes()
        self._next_tick = self._trim_until = 0.0

    @property
    def dropped(self) -> int:
        return self._dropped + self._senders.refused

    def serve(self) -> None:
        """Serve until `draining` is set and the batches that were begun by then have been sent."""
        while not self.draining:
            self._serve_once()
        self._subscribers.announce_drain()
        for work in reversed(self.backlog.cancel_queued()):  # a rank requeues each permit at the front
            self._decline(work)
        deadline = monotonic() + _DRAIN_SECONDS
        while len(self.backlog) and monotonic() < deadline:
            self._serve_once()
        self._senders.flush(_LINGER_SECONDS)
        self._socket.close(linger=int(1000 * _LINGER_SECONDS))
        self._listener.close()

    def _serve_once(self) -> None:
        readable = self._feed.poll(_TICK_SECONDS / 2)
        if self._keys and self._authenticator and self._authenticator in readable:
            self._dropped += not self._keys.authenticate(self._authenticator)
        if self._senders.listener.fileno() in readable:
            self._senders.accept()
        if self._socket in readable:
            self._read()
        now = monotonic()
        for request in self._finished:
            assert request.answer is not None
            self.backlog.finish(self._started[request], request.answer.build_seconds, now)
        while work := self.backlog.next(now):  # before answers are sent, so that no worker idles
            request = self._feed.release(work.permit)
            request.priority, self._started[request] = max(work.priority, messages.NORMAL), work
        self._feed.send()
        if self._finished:
            self._forward(now)
        if now > self._next_tick:
            self._next_tick = now + _TICK_SECONDS
            self._feed.check()
            self._subscribers.publish(self.backlog.statuses(now, self._feed.throttled))
            self._check_memory()

    def _open(self) -> zmq.Socket:
        router = self._feed.connections.context.socket(zmq.ROUTER)
        router.setsockopt(zmq.IPV6, "[" in self.endpoint)
        # ZeroMQ silently cuts off a peer whose frame is larger. With a margin, we can count oversized frames.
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
        memory = _unaccounted_bytes()
        self._baseline_memory = min(self._baseline_memory, memory)
        if memory - self._baseline_memory > MAX_BUFFERED_BYTES:
            log.warning(
                f"warning: messages took over {MAX_BUFFERED_BYTES >> 20} MiB; closing all connections"
            )
            self._dropped += 1
            self._feed.connections.poller.unregister(self._socket)
            self._socket.close(linger=0)
            self._socket, self._baseline_memory, self._trim_until = self._open(), memory, monotonic() + 30

    def _read(self) -> None:
        for _ in range(256):  # bounded, so that answers are forwarded in between
            try:
                peer, header, *extra = self._socket.recv_multipart(zmq.DONTWAIT)
            except zmq.Again:
                return
            try:
                if extra:
                    raise Malformed("a rank sends one frame")
                self._handle(peer, header)
            except Malformed:
                self._dropped += 1

    def _handle(self, peer: bytes, header: bytes) -> None:
        if not header:  # ZeroMQ's probe: a rank has connected
            if not self.draining:
                self._send_message(peer, self._hello)
            return
        message = messages.decode(header)
        if isinstance(message, messages.Permits):
            self._add(peer, message, len(header))
        elif isinstance(message, messages.Learned):
            self._feed.learned_cache.add(message.data)
        elif isinstance(message, messages.Cancel):
            for attempt in message.attempts:
                if work := self.backlog.cancel(peer, attempt):
                    self._decline(work)
        elif isinstance(message, messages.Connect):
            self._send_message(peer, self._senders.tickets_for(peer, message.connections))
        else:
            raise Malformed("not a message for a loader")

    def _add(self, peer: bytes, message: messages.Permits, size: int) -> None:
        run, now = message.run, monotonic()
        fullness = max(len(self.backlog) / MAX_OPEN_PERMITS, (self._open_bytes + size) / MAX_OPEN_BYTES)
        if fullness > 1 or (fullness > 0.75 and self.backlog.is_greedy(run)):
            raise Malformed("too many open permits")
        if size > messages.MAX_HEADER_BYTES // 2:  # permits may grow on their way to a worker
            raise Malformed("oversized permits")
        if message.session != self._hello.session:
            return
        self.backlog.open_run(run, now)
        self._subscribers.heard_from(peer, run)
        for attempt, _, slot_bytes, permit in message.assignments:
            if permit.stream not in self._hello.streams:
                raise Malformed("a permit for no stream")
            permit_bytes = size // len(message.assignments)
            outbox = self._senders.outboxes.get(peer) if slot_bytes else None
            work = Work(permit, peer, attempt, run, message.priority, now, permit_bytes, slot_bytes, outbox)
            self._open_bytes += work.size
            if self.draining or not self.backlog.add(work):
                self._decline(work)

    def _decline(self, work: Work) -> None:
        self._open_bytes -= work.size
        self._send_message(work.peer, messages.Answers([messages.Answer(work.attempt, "declined")]))

    def _forward(self, now: float) -> None:
        """Send finished answers. A rank's small answers share a message, which saves work at both ends."""
        replies: dict[bytes, _Reply] = {}
        for request in self._finished:
            assert request.answer is not None
            work, answer, memory = self._started.pop(request), request.answer, request.memory
            self._open_bytes -= work.size
            if not work.wanted:
                answer, memory = messages.Answer(0, "declined", build_seconds=answer.build_seconds), None
            answer = answer._replace(
                attempt=work.attempt,
                outcome=answer.outcome if memory is None else "frame",
                queued_seconds=max(0.0, now - work.received - answer.build_seconds),
            )
            self.sent_bytes += answer.size + len(answer.tree)
            outbox, work.outbox = work.outbox, None
            if outbox and LARGE_BATCH_BYTES < answer.size <= work.slot_bytes and outbox.send(answer, memory):
                continue
            replies.setdefault(work.peer, []).append((answer, memory))
            if (
                len(answer.tree) > _SMALL_TREE_BYTES
                or answer.size > LARGE_BATCH_BYTES
                or answer.error
                or answer.retried
            ):
                self._send(work.peer, replies.pop(work.peer))
        for peer, reply in replies.items():
            self._send(peer, reply)
        self._finished.clear()

    def _send(self, peer: bytes, reply: _Reply) -> None:
        header = messages.encode(messages.Answers([answer for answer, _ in reply]))
        # The frames are sent straight from the slots, which are free again when ZeroMQ lets go of them.
        frames = [memory for _, memory in reply if memory is not None]
        self._socket.send_multipart([peer, header, *frames], copy=False)

    def _send_message(self, peer: bytes, message: messages.Message) -> None:
        self._socket.send_multipart([peer, messages.encode(message)])
