"""A rank's connections to loaders: one socket for each address, following names as they change."""

import logging
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic

import zmq

from loader_workers.client.connection import Connection
from loader_workers.fleet.subset import ring_of, subset
from loader_workers.protocol import messages
from loader_workers.protocol.addresses import resolve, split_address
from loader_workers.protocol.keys import Keys, require_keys
from loader_workers.resources import cores
from loader_workers.transfer.receivers import Receivers

log = logging.getLogger("stoker")

_RESOLVE_SECONDS, _REOPEN_SECONDS = 2.0, 60.0
_HELLO_SECONDS, _TRIAL_SECONDS = 2.0, 30.0
_CORES_PER_IO_THREAD, _MAX_IO_THREADS = 8, 4


class Connections:
    def __init__(
        self,
        local: Sequence[str],
        remote: Sequence[str],
        keys: Keys | None,
        insecure: bool,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        """With `keys`, ZeroMQ gets several threads where there are cores, since they do the encrypting."""
        self.local_count = len(local)
        """How many of the local addresses are in use."""
        self._rank, self.ranks = rank, ranks
        self.subset: list[Connection] = []
        """The rank's subset of the hosts, in the ring's order. Empty if it has them all."""
        self.hosts_per_connection = 1.0
        """The number of all hosts, divided by the number in the subset."""
        self._local, self._names = local, {address: split_address(address) for address in remote}
        self._keys, self._insecure = keys, insecure
        self._resolved = self._resolve()
        self._set_ring()
        self._next_redial, self._warned = 0.0, False
        self._handshake_failures: set[str] = set()
        self._cores = cores()
        io_threads = min(1 + self._cores // _CORES_PER_IO_THREAD, _MAX_IO_THREADS) if keys else 1
        self.context = zmq.Context(io_threads)
        self.context.set(zmq.MAX_SOCKETS, 8192)
        self.poller = zmq.Poller()
        self.by_socket: dict[zmq.Socket, Connection] = {}
        self._closed = threading.Event()
        self._wakeup_ends: Sequence[socket.socket] = ()
        self.wakeup = -1
        """A descriptor in the poller, which `wake` makes readable."""
        if remote:  # a lookup can block for seconds, which the training thread must not
            threading.Thread(target=self._keep_resolving, name="stoker-resolver", daemon=True).start()
            self._wakeup_ends = socket.socketpair()
            for end in self._wakeup_ends:
                end.setblocking(False)
            self.wakeup = self._wakeup_ends[0].fileno()
            self.poller.register(self.wakeup, zmq.POLLIN)

    def wake(self) -> None:
        """End the current poll. Any thread may call this."""
        with suppress(OSError):
            self._wakeup_ends[1].send(b"!")

    def clear_wakeup(self) -> None:
        with suppress(OSError):
            self._wakeup_ends[0].recv(4096)

    def open_local(self) -> None:
        """Connect to the local loaders that are in use, and mark the others as surplus."""
        opened = {one.endpoint: one for one in self.by_socket.values() if one.local}
        for endpoint in self._local[: self.local_count]:
            if not opened.pop(endpoint, None):
                self._open(endpoint, local=True)
        for connection in opened.values():
            connection.surplus = True

    def refresh(self, now: float) -> None:
        """Connect to new addresses, and drop a host once its name and its connection are both gone."""
        self.open_local()
        if self._ring_source is not self._resolved:
            self._set_ring()
        remote = [connection for connection in self.by_socket.values() if not connection.local]
        failing = self._handshake_failures | {
            one.endpoint
            for one in remote
            if one.refusal or (not one.hello and now - one.opened > _HELLO_SECONDS)
        }
        chosen = subset(self._ring, self._rank, self.ranks, failing)
        self.hosts_per_connection = len(self._ring) / len(chosen) if chosen else 1.0
        wanted = dict.fromkeys(chosen)
        for connection in remote:
            connection.read_events()
            if connection.hello:
                self._handshake_failures.discard(connection.endpoint)
                connection.handshake_failed = False
                connection.surplus |= (
                    connection.endpoint in self._name_of and connection.endpoint not in wanted
                )
            # ZeroMQ does not dial again after a failed handshake or an oversized frame, though the
            # host may be replaced. So a connection that has ended gets a new socket.
            failed = now >= self._next_redial and connection.handshake_failed and not connection.connected
            if failed:
                self._handshake_failures.add(connection.endpoint)
            if not connection.hello and (failed or connection.greeted or connection.endpoint not in wanted):
                self.remove(connection)
            else:
                wanted.pop(connection.endpoint, None)
        if now >= self._next_redial:
            self._next_redial = now + 1.0
        for endpoint in wanted:
            if not self._keys and not self._insecure:
                require_keys(split_address(endpoint)[0], self._name_of[endpoint])
            self._open(endpoint, local=False)
        opened = (
            {one.endpoint: one for one in self.by_socket.values()} if self.hosts_per_connection > 1 else {}
        )
        self.subset = [opened[endpoint] for endpoint in chosen if endpoint in opened]

    def ask_for_tickets(self, connection: Connection) -> None:
        """A host has sent a large batch, so open data connections to it: several, where there are cores."""
        receivers = connection.receivers
        if receivers and not receivers.is_open and monotonic() > receivers.started + _REOPEN_SECONDS:
            connection.close_receivers()
        if not connection.local and not connection.asked_for_tickets:
            connection.asked_for_tickets = True
            connection.send(messages.Connect(max(1, self._cores // len(self.by_socket))))

    def open_receivers(self, connection: Connection, tickets: messages.Tickets) -> None:
        if connection.asked_for_tickets and not connection.receivers:
            host, _ = split_address(connection.endpoint)
            connection.receivers = Receivers(host, tickets, self.wake, connection.is_encrypted)

    def warn_if_unreachable(self, connection: Connection) -> None:
        receivers = connection.receivers
        if receivers and receivers.open_error and not receivers.is_open and not self._warned:
            self._warned = True
            log.warning(
                f"warning: cannot reach port {receivers.port} of the loader host {connection.endpoint} "
                f"({receivers.open_error}), so large batches come more slowly; start the host with "
                "a --data_port that ranks can reach"
            )

    def remove(self, connection: Connection) -> None:
        self.poller.unregister(connection.socket)
        self.by_socket.pop(connection.socket).close()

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
        refusals = [connection.refusal for connection in self.by_socket.values()]
        return all(self._resolved.values()) and all(refusals) and len(refusals) >= len(self._ring)

    def close(self) -> None:
        self._closed.set()
        for connection in self.by_socket.values():
            connection.close()
        self.by_socket.clear()
        self.context.destroy(0)
        for end in self._wakeup_ends:
            end.close()

    def _open(self, endpoint: str, local: bool) -> None:
        connection = Connection(self.context, endpoint, local, self._keys)
        self.by_socket[connection.socket] = connection
        self.poller.register(connection.socket, zmq.POLLIN)

    def _set_ring(self) -> None:
        self._ring_source = resolved = self._resolved
        self._name_of = {endpoint: name for name, endpoints in resolved.items() for endpoint in endpoints}
        self._ring = ring_of(self._name_of)

    def _resolve(self) -> dict[str, list[str]]:
        return {address: resolve(*name) for address, name in self._names.items()}

    def _keep_resolving(self) -> None:
        while not self._closed.wait(_RESOLVE_SECONDS):
            if (resolved := self._resolve()) != self._resolved:
                self._resolved = resolved
