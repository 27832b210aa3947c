"""Which connected loaders get permits: checks each that says hello, and lets it join and leave."""

import logging
from collections.abc import Callable, Mapping, Sequence
from time import monotonic
from typing import Any

from loader_workers.client.admission import HostTrials, KnownBatch, mismatches
from loader_workers.client.connection import Connection
from loader_workers.client.connections import Connections
from loader_workers.errors import StokerError
from loader_workers.fleet.peers import Attempt
from loader_workers.fleet.permit_scheduler import PermitScheduler
from loader_workers.protocol.learned import LearnedCache
from loader_workers.protocol.messages import Hello, Permits, Status
from loader_workers.server import counters
from loader_workers.spec import DataSpec

log = logging.getLogger("stoker")


class Roster:
    def __init__(
        self,
        spec: DataSpec,
        connections: Connections,
        scheduler: PermitScheduler,
        learned_cache: LearnedCache,
        free_slot: Callable[[Attempt], None],
        run: str,
        local_counters: Mapping[str, memoryview],
    ) -> None:
        self._run, self._local_counters = run, local_counters
        self.trials = HostTrials(learned_cache)
        self.local = self.remote = 0
        """The loader processes that take permits, on this machine and on the hosts of the subset."""
        self._spec, self._connections = spec, connections
        self._scheduler, self._free_slot = scheduler, free_slot
        self._expected: Mapping[str, Mapping[str, Any]] = {}
        self._announced: set[Connection] = set()  # the hosts that the log shows as joined

    def expect(self, streams: Mapping[str, Mapping[str, Any]]) -> None:
        self._expected = streams
        for connection in self._connections.by_socket.values():
            if connection.hello and mismatches(connection.hello, self._spec, streams):
                self.greet(connection, connection.hello)
            elif connection.hello and connection.refusal and not self.trials.known:
                self.greet(connection, connection.hello)  # it was refused by an earlier expectation

    def require(self, known: Sequence[KnownBatch] | None, cure: str) -> None:
        self.trials.known, self.trials.cure = known, cure
        for connection in self._connections.by_socket.values():
            if connection.hello and not connection.local and not connection.refusal:
                self.greet(connection, connection.hello)

    def greet(self, connection: Connection, hello: Hello) -> None:
        """Check a loader. A new hello means a new connection, so its open permits are reissued."""
        if connection.local and hello.error:
            raise StokerError(hello.error)
        found = "; ".join(mismatches(hello, self._spec, self._expected))
        if hello is connection.hello:  # the run's expectations have changed
            self.withdraw(connection)
        else:
            self.disconnect(connection)
        connection.hello, connection.greeted = hello, True
        if found and connection.local:
            raise StokerError(f"the data on this host differs from the run's: {found}")
        if found or connection.local or self.trials.admits(connection, monotonic()):
            self.admit(connection, found)
        else:
            self._subscribe(connection, hello)

    def admit(self, connection: Connection, objection: str) -> None:
        """Let a loader join, or refuse it."""
        assert connection.hello is not None
        if objection:
            connection.refusal = f"refused the loader at {connection.endpoint}: {objection}"
            self._announced.discard(connection)
            if self.local or self.remote or self._expected:  # else this may become the run's error
                log.warning(connection.refusal)
            return
        connection.refusal = ""
        address = connection.endpoint if connection.local else ""
        self._scheduler.join(connection, connection.hello.workers, connection.hello.session, address)
        self._subscribe(connection, connection.hello)
        if connection.status:
            self._scheduler.report(connection, connection.status)
        self._count()
        if not connection.local and connection not in self._announced:
            self._announced.add(connection)
            log.info(f"loader host {connection.endpoint} joined with {connection.hello.workers} workers")

    def report(self, connection: Connection, status: Status) -> None:
        connection.status = status
        self._scheduler.report(connection, status)
        if status.draining:
            self._count()

    def throttled(self) -> list[Connection]:
        """The local loaders and the hosts that wait for a store's rate limit."""
        local = {address for address, cells in self._local_counters.items() if counters.is_throttled(cells)}
        return [
            one
            for one in self._connections.by_socket.values()
            if one.endpoint in local or (one.status and one.status.throttled)
        ]

    def retire(self, connection: Connection) -> None:
        """For a surplus connection: give it no more permits, and close it once it holds none."""
        self._scheduler.drain(connection)
        self._count()
        if not self._scheduler.holds_permits(connection):
            self._announced.discard(connection)
            self.disconnect(connection)
            self._connections.remove(connection)

    def disconnect(self, connection: Connection) -> None:
        if connection in self._announced:
            self._announced.remove(connection)
            log.info(f"loader host {connection.endpoint} left")
        self.withdraw(connection)
        connection.close_receivers()
        connection.hello, connection.status, connection.learned_sent = None, None, {}

    def withdraw(self, connection: Connection) -> None:
        if self._scheduler.holds_permits(connection):
            connection.close_receivers()  # before the slots that they write to are free
        for attempt in self._scheduler.leave(connection):
            self._free_slot(attempt)
        self.trials.forget(connection)
        connection.refusal = ""
        self._count()

    def _subscribe(self, connection: Connection, hello: Hello) -> None:
        if not connection.local:  # no permits, but the host then reports before this rank first needs it
            connection.send(Permits(hello.session, [], [], self._run))

    def _count(self) -> None:
        # By session, since one host may be reached at several addresses.
        peers = {one.name: one for one in self._scheduler.loaders.values() if not one.draining}.values()
        self.local = sum(one.workers for one in peers if not one.remote)
        self.remote = sum(one.workers for one in peers if one.remote)
