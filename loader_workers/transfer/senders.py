"""A loader host's end of the data connections. Each has a thread, so they use as many cores as they need."""

import queue
import secrets
import socket
import threading
import weakref
from contextlib import ExitStack, suppress
from time import monotonic
from typing import Any

from loader_workers.protocol import messages
from loader_workers.protocol.messages import KEY_BYTES, TICKET_BYTES
from loader_workers.transfer.channel import OPEN_SECONDS, Channel, fill, shut_down

_MAX_CONNECTIONS = 512
"""Further ranks get their batches over ZeroMQ."""
_MAX_OPENING = 256
"""The most connections in their handshake. A rank needs only one round trip, so the oldest is dropped."""
_IDLE_SECONDS = 1.0


class Outbox:
    """The batches for one rank's data connections. Whichever connection is free sends the next batch."""

    def __init__(self) -> None:
        self.batches = queue.SimpleQueue[tuple[bytes, Any] | None]()
        self.threads: set[threading.Thread] = set()

    def send(self, answer: messages.Answer, memory: Any) -> bool:
        """Queue a batch. Returns False if the connections have ended, or the rank is far behind."""
        if not self.threads or self.batches.qsize() >= messages.MAX_PERMITS:
            return False
        self.batches.put((messages.encode(messages.Answers([answer._replace(outcome="slot")])), memory))
        return True


class Senders:
    def __init__(self, listener: socket.socket, encrypts: bool) -> None:
        """Call `accept` whenever `listener` is readable."""
        self.listener, self._encrypts = listener, encrypts
        self.refused = 0
        """Connections that gave no valid ticket, did not hold its key, or found no place."""
        self.outboxes = weakref.WeakValueDictionary[bytes, Outbox]()
        """Each rank's newest. A batch must use the outbox that its permit found: no other knows its slot."""
        self._tickets: dict[bytes, tuple[Outbox, bytes]] = {}  # each unused ticket's outbox and key
        self._opening: dict[socket.socket, None] = {}  # oldest first
        self._lock, self._room = threading.Lock(), threading.Semaphore(_MAX_CONNECTIONS)

    def tickets_for(self, peer: bytes, count: int) -> messages.Tickets:
        self.outboxes[peer] = outbox = Outbox()
        tickets = [secrets.token_bytes(TICKET_BYTES) for _ in range(min(count, messages.MAX_TICKETS))]
        keys = [secrets.token_bytes(KEY_BYTES) for _ in tickets]
        with self._lock:
            self._tickets |= {ticket: (outbox, key) for ticket, key in zip(tickets, keys, strict=True)}
            while len(self._tickets) > messages.MAX_TICKETS * _MAX_CONNECTIONS:
                del self._tickets[next(iter(self._tickets))]
        return messages.Tickets(self.listener.getsockname()[1], tickets, keys)

    def accept(self) -> None:
        try:
            connection, _ = self.listener.accept()
        except OSError:
            return
        with self._lock:
            self._opening[connection] = None
            if len(self._opening) > _MAX_OPENING:
                del self._opening[oldest := next(iter(self._opening))]
                shut_down(oldest)
        try:
            threading.Thread(target=self._serve, args=[connection], name="stoker-sender", daemon=True).start()
        except RuntimeError:  # the system allows no more threads
            self._end_opening(connection)
            connection.close()

    def flush(self, seconds: float) -> None:
        """Send the queued batches and end the connections, waiting at most `seconds`."""
        self.listener.close()
        deadline = monotonic() + seconds
        threads = [(one, thread) for one in list(self.outboxes.values()) for thread in tuple(one.threads)]
        for outbox, _ in threads:
            outbox.batches.put(None)
        for _, thread in threads:
            thread.join(max(0.0, deadline - monotonic()))

    def _serve(self, connection: socket.socket) -> None:
        with ExitStack() as stack:
            stack.enter_context(connection)
            stack.callback(shut_down, connection)  # the rank then asks again for all that it lacks
            try:
                channel, outbox = self._open(connection, stack)
            except (OSError, KeyError):
                self.refused += 1
                return
            outbox.threads.add(thread := threading.current_thread())
            stack.callback(outbox.threads.discard, thread)
            with suppress(OSError):
                while _send_next(channel, outbox):
                    pass

    def _open(self, connection: socket.socket, stack: ExitStack) -> tuple[Channel, Outbox]:
        """The handshake. The ticket first travels in the clear, so each end then sends it encrypted too."""
        try:
            connection.settimeout(OPEN_SECONDS)
            fill(connection, memoryview(received := bytearray(TICKET_BYTES)))
            with self._lock:  # a ticket opens one connection, or its key's nonces would repeat
                outbox, key = self._tickets.pop(ticket := bytes(received))
            if not self._room.acquire(blocking=False):
                raise ConnectionError("the host has no place left")
            stack.callback(self._room.release)
            channel = Channel(connection, "host", key if self._encrypts else None)
            channel.send(ticket)
            channel.expect(ticket)
            connection.settimeout(None)
            return channel, outbox
        finally:
            self._end_opening(connection)

    def _end_opening(self, connection: socket.socket) -> None:
        with self._lock:
            self._opening.pop(connection, None)


def _send_next(channel: Channel, outbox: Outbox) -> bool:
    """Send one batch, whose slot is free again on return. Returns False when the connection should end."""
    try:
        batch = outbox.batches.get(timeout=_IDLE_SECONDS)
    except queue.Empty:
        with suppress(BlockingIOError):
            channel.socket.recv(1, socket.MSG_DONTWAIT)  # a rank sends nothing, so this is its hang-up
            return False
        return True
    if batch:
        channel.send_header(batch[0])
        channel.send(batch[1])
    return bool(batch)
