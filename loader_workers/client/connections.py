"""A rank's connections to loaders: one socket for each address, following names as they change."""

import threading
import time
from collections.abc import Sequence

import zmq
from zmq.utils.monitor import recv_monitor_message

from loader_workers.protocol import messages
from loader_workers.protocol.addresses import resolve, split_address
from loader_workers.protocol.keys import Keys, require_keys

_RESOLVE_SECONDS = 2.0
_HELLO_SECONDS, _TRIAL_SECONDS = 2.0, 30.0
_MAX_ASSIGNMENTS, _MAX_MESSAGE_BYTES = 64, 1 << 20
_HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)


class Connection:
    """A connection to one local loader or one loader host. Each time it connects, a hello comes."""

    def __init__(self, context: zmq.Context, endpoint: str, local: bool, keys: Keys | None) -> None:
        self.endpoint, self.local = endpoint, local
        self.shares_memory = endpoint.startswith("ipc://")
        self.hello: messages.Hello | None = None
        self.refusal = ""
        self.trial = ""
        """Why a loader host that has said hello has not joined yet."""
        self.greeted = False
        self.learned_sent: dict[str, float] = {}
        self.socket = context.socket(zmq.DEALER)
        self.socket.setsockopt(zmq.LINGER, 0)
        self.socket.setsockopt(zmq.IMMEDIATE, 1)  # with no peer, fail instead of queueing
        self.socket.setsockopt(zmq.SNDHWM, 0)  # permits bound it, and so a failed send means no peer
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
                _HANDSHAKE_FAILED, f"inproc://{time.monotonic_ns()}"
            )
        self.socket.connect(endpoint)

    @property
    def connected(self) -> bool:
        return bool(self.socket.getsockopt(zmq.EVENTS) & zmq.POLLOUT)

    def send(self, message: messages.Message) -> bool:
        return self._send(messages.encode(message))

    def probe(self) -> None:
        """Wake the loader."""
        self._send(b"")

    def send_assignments(self, session: str, arena: list, assignments: list[messages.Assignment]) -> bool:
        """In messages small enough for a loader to accept."""
        if len(assignments) <= _MAX_ASSIGNMENTS:
            header = messages.encode(messages.Permits(session, arena, assignments))
            if len(assignments) == 1 or len(header) <= _MAX_MESSAGE_BYTES:
                return self._send(header)
        halves = assignments[: len(assignments) // 2], assignments[len(assignments) // 2 :]
        return all(self.send_assignments(session, arena, half) for half in halves)

    def _send(self, header: bytes) -> bool:
        try:
            self.socket.send(header, zmq.DONTWAIT)
        except zmq.Again:
            return False
        return True

    def handshake_failed(self) -> bool:
        failed = False
        while self._monitor and self._monitor.poll(0):
            failed = bool(recv_monitor_message(self._monitor))
        return failed

    def close(self) -> None:
        if self._monitor:
            self.socket.disable_monitor()
            self._monitor.close(0)
        self.socket.close()


class Connections:
    def __init__(
        self, local: Sequence[str], remote: Sequence[str], keys: Keys | None, insecure: bool
    ) -> None:
        self._names = {address: split_address(address) for address in remote}
        self._keys, self._insecure = keys, insecure
        self._resolved = self._resolve()
        self._next_redial = 0.0
        self._handshake_failures: set[str] = set()
        self.context = zmq.Context()
        self.context.set(zmq.MAX_SOCKETS, 8192)
        self.poller = zmq.Poller()
        self.by_socket: dict[zmq.Socket, Connection] = {}
        for endpoint in local:
            self._open(endpoint, local=True)
        self._closed = threading.Event()
        if remote:  # a lookup can block for seconds, which the training thread must not
            threading.Thread(target=self._keep_resolving, name="stoker-resolver", daemon=True).start()

    def refresh(self, now: float) -> None:
        """Connect to new addresses, and drop those that are gone from both the name and the network."""
        wanted = {endpoint: name for name, endpoints in self._resolved.items() for endpoint in endpoints}
        for connection in [connection for connection in self.by_socket.values() if not connection.local]:
            if connection.hello:
                self._handshake_failures.discard(connection.endpoint)
            # ZeroMQ does not dial again after a failed handshake or an oversized frame, though the
            # host may be replaced. So a connection that has ended gets a new socket.
            failed = now >= self._next_redial and connection.handshake_failed() and not connection.connected
            if failed:
                self._handshake_failures.add(connection.endpoint)
            if not connection.hello and (failed or connection.greeted or connection.endpoint not in wanted):
                self.poller.unregister(connection.socket)
                self.by_socket.pop(connection.socket).close()
            else:
                wanted.pop(connection.endpoint, None)
        if now >= self._next_redial:
            self._next_redial = now + 1.0
        for endpoint, name in wanted.items():
            if not self._keys and not self._insecure:
                require_keys(split_address(endpoint)[0], name)
            self._open(endpoint, local=False)

    def status(self) -> str:
        """Why each address gives no batches."""
        notes = [f"{name} does not resolve" for name, endpoints in self._resolved.items() if not endpoints]
        for connection in self.by_socket.values():
            if connection.refusal or connection.trial:
                notes.append(connection.refusal or connection.trial)
            elif connection.endpoint in self._handshake_failures:
                notes.append(
                    f"the handshake with {connection.endpoint} fails; do both sides have the same --keys?"
                )
            elif not connection.hello:
                notes.append(
                    "local loaders are opening the data"
                    if connection.local
                    else f"{connection.endpoint} has not answered"
                )
        return "; ".join(dict.fromkeys(notes))

    def are_joining(self, waited_seconds: float) -> bool:
        """Whether some loader host may yet join in a moment."""
        return any(
            waited_seconds < (_TRIAL_SECONDS if one.trial else 0 if one.hello else _HELLO_SECONDS)
            for one in self.by_socket.values()
            if not one.local and not one.refusal
        )

    def all_refused(self) -> bool:
        return all(self._resolved.values()) and all(
            connection.refusal for connection in self.by_socket.values()
        )

    def close(self) -> None:
        self._closed.set()
        for connection in self.by_socket.values():
            connection.close()
        self.by_socket.clear()
        self.context.destroy(0)

    def _open(self, endpoint: str, local: bool) -> None:
        connection = Connection(self.context, endpoint, local, self._keys)
        self.by_socket[connection.socket] = connection
        self.poller.register(connection.socket, zmq.POLLIN)

    def _resolve(self) -> dict[str, list[str]]:
        return {address: resolve(*name) for address, name in self._names.items()}

    def _keep_resolving(self) -> None:
        while not self._closed.wait(_RESOLVE_SECONDS):
            self._resolved = self._resolve()
