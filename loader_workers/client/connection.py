"""A rank's connection to one local loader or one loader host."""

import time

import zmq
from zmq.utils.monitor import recv_monitor_message

from loader_workers.compat.linux import bytes_received
from loader_workers.protocol import messages
from loader_workers.protocol.keys import Keys
from loader_workers.transfer.receivers import Receivers

_MAX_ASSIGNMENTS, _MAX_MESSAGE_BYTES = 64, 1 << 20
_HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)
_FLOOD_CHECK_SECONDS = 0.5


class Connection:
    """The loader sends a `Hello` each time that the socket connects."""

    def __init__(self, context: zmq.Context, endpoint: str, local: bool, keys: Keys | None) -> None:
        self.endpoint, self.local = endpoint, local
        self.is_encrypted = bool(keys) and not local
        self.hello: messages.Hello | None = None
        self.refusal = ""
        self.trial = ""
        """Why a loader host that has said hello has not joined yet."""
        self.greeted = False
        self.opened = time.monotonic()
        self.surplus = False
        """Whether the connection is to be closed once its permits are answered."""
        self.handshake_failed = False
        self.receivers: Receivers | None = None
        self.asked_for_tickets = self.has_read = False
        self._descriptor: int | None = None
        self._bytes_at_last_read, self._next_flood_check = 0, 0.0
        self.status: messages.Status | None = None
        self.learned_sent: dict[str, float] = {}
        self.socket = context.socket(zmq.DEALER)
        self.socket.setsockopt(zmq.LINGER, 0)
        self.socket.setsockopt(zmq.IMMEDIATE, 1)  # with no peer, fail instead of queueing
        self.socket.setsockopt(zmq.SNDHWM, 0)  # permits bound the queue, so a failed send means no peer
        self.socket.setsockopt(zmq.RCVHWM, 4 * messages.MAX_PERMITS)
        self.socket.setsockopt(zmq.PROBE_ROUTER, 1)
        self.socket.setsockopt(zmq.MAXMSGSIZE, messages.MAX_BATCH_BYTES + 1024)
        self._monitor = None
        if local:
            # No heartbeat: only a loader's death may free the slots that it could still write to.
            self.socket.setsockopt(zmq.HANDSHAKE_IVL, 0)
        else:
            self.socket.setsockopt(zmq.IPV6, "[" in endpoint)
            self.socket.setsockopt(zmq.CONNECT_TIMEOUT, 3000)
            self.socket.setsockopt(zmq.HEARTBEAT_IVL, 2000)
            self.socket.setsockopt(zmq.HEARTBEAT_TIMEOUT, 20_000)
            if keys:
                keys.secure_client(self.socket)
            self._monitor = self.socket.get_monitor_socket(
                _HANDSHAKE_FAILED | zmq.EVENT_CONNECTED | zmq.EVENT_DISCONNECTED,
                f"inproc://{time.monotonic_ns()}",
            )
        self.socket.connect(endpoint)

    @property
    def connected(self) -> bool:
        return bool(self.socket.getsockopt(zmq.EVENTS) & zmq.POLLOUT)

    def send(self, message: messages.Message) -> bool:
        return self._send(messages.encode(message))

    def wake(self) -> None:
        """Interrupt the loader's wait for a message."""
        self._send(b"")

    def send_permits(self, message: messages.Permits) -> bool:
        """Send them in messages that are small enough for a loader to accept."""
        assignments = message.assignments
        if len(assignments) <= _MAX_ASSIGNMENTS:
            header = messages.encode(message)
            if len(assignments) == 1 or len(header) <= _MAX_MESSAGE_BYTES:
                return self._send(header)
        halves = assignments[: len(assignments) // 2], assignments[len(assignments) // 2 :]
        return all(self.send_permits(message._replace(assignments=half)) for half in halves)

    def _send(self, header: bytes) -> bool:
        try:
            self.socket.send(header, zmq.DONTWAIT)
        except zmq.Again:
            return False
        return True

    def read_events(self) -> None:
        while self._monitor and self._monitor.getsockopt(zmq.EVENTS) & zmq.POLLIN:
            event = recv_monitor_message(self._monitor)
            self.handshake_failed |= bool(event["event"] & _HANDSHAKE_FAILED)
            self._descriptor = int(event["value"]) if event["event"] == zmq.EVENT_CONNECTED else None
            self._bytes_at_last_read = 0

    def is_flooded(self, now: float) -> bool:
        """Whether a host has sent more bytes than a message may have, with no end. Call it after reading.

        ZeroMQ limits the size of a frame but not of a message, and delivers nothing until the last frame.
        """
        if now < self._next_flood_check:
            return False
        self.read_events()
        self._next_flood_check = now + _FLOOD_CHECK_SECONDS
        received = 0 if self._descriptor is None else bytes_received(self._descriptor)
        if self.has_read:
            self.has_read, self._bytes_at_last_read = False, received
        return received - self._bytes_at_last_read > 1.1 * (
            messages.MAX_BATCH_BYTES + messages.MAX_HEADER_BYTES
        )

    def close_receivers(self) -> None:
        if self.receivers:
            self.receivers.close()
        self.receivers, self.asked_for_tickets = None, False

    def close(self) -> None:
        self.close_receivers()
        if self._monitor:
            self.socket.disable_monitor()
            self._monitor.close(0)
        self.socket.close()
