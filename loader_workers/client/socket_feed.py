"""The rank's end of the protocol: sends permits and reads answers.

ZeroMQ and the data connections receive in the background without the GIL, and the rest happens inside
the calls that ask for batches.
"""

import logging
import os
import secrets
import socket
from collections.abc import Callable, Mapping, Sequence
from time import monotonic
from typing import Any

import numpy as np
import zmq

from loader_workers.client.admission import KnownBatch
from loader_workers.client.connection import Connection
from loader_workers.client.connections import Connections
from loader_workers.client.feed import DEEP_QUEUE, Feed
from loader_workers.client.roster import Roster
from loader_workers.errors import StokerError
from loader_workers.fleet.peers import Attempt, Request
from loader_workers.fleet.permit_scheduler import PermitScheduler
from loader_workers.fleet.waiting import Timeouts, Wait
from loader_workers.protocol import messages
from loader_workers.protocol.messages import Answer, Hello, Permit
from loader_workers.protocol.nest import ALIGNMENT, WORD, Malformed
from loader_workers.server.local import LocalLoaders
from loader_workers.server.spawned import SpawnedLoaders
from loader_workers.spec import DataSpec
from loader_workers.transfer.channel import LARGE_BATCH_BYTES

log = logging.getLogger("stoker")

_TICK_SECONDS = 0.1
_HOLD_SECONDS = 4e-3  # how long a released permit may wait, so that several share one message
_DEEP_HOLD_SECONDS = 0.4
_DAMAGED_TRIES = 4  # a batch that never unpacks is the job's fault, and must end the run


class SocketFeed(Feed):
    def __init__(
        self,
        spec: DataSpec,
        connections: Connections,
        timeouts: Timeouts,
        local: LocalLoaders | SpawnedLoaders | None = None,
        rank: int = 0,
        local_counters: Mapping[str, memoryview] | None = None,
    ) -> None:
        """`local` holds the loaders that this process forked, if any. `local_counters` are by address."""
        super().__init__()
        self.connections = connections
        self.local = local
        self.finished: list[Request] | None = None
        """If set, answered requests are added to it."""
        self.on_tick: list[Callable[[float], object]] = []
        """Called with the time, about ten times a second while the feed is in use."""
        self.waited_seconds = 0.0
        self.throttled = False
        """Whether some loader waits for a store's rate limit, as of the last tick."""
        self._spec, self._timeouts, self._run = spec, timeouts, _run_name()
        self._secret = spec.workers.secret if spec.workers else ""
        self._scheduler = PermitScheduler(timeouts.reissue_seconds, rank, timeouts.hedge)
        self._roster = Roster(
            spec,
            connections,
            self._scheduler,
            self.learned_cache,
            self._free_slot,
            self._run,
            local_counters or {},
        )
        self._last_poll = self._next_tick = 0.0
        self._may_warn = local is not None  # so that the ranks of one host warn once
        connections.open_local()

    @property
    def loaders(self) -> int:
        return self._roster.local + round(self._roster.remote * self.connections.hosts_per_connection)

    @property
    def local_loaders(self) -> int:
        return self._roster.local

    @property
    def has_costly_partitions(self) -> bool:
        return self._scheduler.affinity.has_costly_partitions

    def slow_hosts(self) -> dict[str, float]:
        return {one.key.endpoint: times for one, times in self._scheduler.pacing.slowdowns("train").items()}

    def describe(self) -> dict[str, Any]:
        def ready() -> bool:
            if self.connections.by_socket and self.connections.all_refused():
                raise StokerError(self.connections.status())
            # Local loaders start together; without this the first would get all the first permits.
            return bool(self.loaders) and all(
                connection.hello for connection in self.connections.by_socket.values() if connection.local
            )

        self._poll_until(ready, "a loader")
        hello = min(self._scheduler.loaders.values(), key=lambda loader: not loader.key.local).key.hello
        return {name: hello.streams[name] for name in self._spec.streams}

    def wait_for_hosts(self) -> None:
        self.describe()
        self._tick(start := monotonic())
        while self.connections.are_joining(monotonic() - start):
            self.poll(_TICK_SECONDS)

    def expect(self, streams: Mapping[str, Mapping[str, Any]]) -> None:
        self._roster.expect(streams)

    def require(self, known: Sequence[KnownBatch] | None, cure: str = "") -> None:
        self._roster.require(known, cure)

    def release(self, permit: Permit) -> Request:
        return self._scheduler.release(permit)

    def wait(self, request: Request) -> None:
        if request.answer is None:
            start = monotonic()
            self._poll_until(lambda: request.answer is not None, request.permit)
            self.stats[request.permit.stream].blocked_seconds += monotonic() - start

    def wait_for_any(self, requests: Sequence[Request]) -> None:
        self._poll_until(lambda: any(request.answer for request in requests), "a batch")

    def unpack(self, request: Request) -> Any:
        tries = _DAMAGED_TRIES
        while True:
            try:
                if self._roster.remote:
                    self._scheduler.pacing.taken(request, monotonic())
                return Feed.unpack(self, request)
            except Malformed:
                if not (tries := tries - 1):
                    raise
                self.dropped += 1
            request = self.release(request.permit)
            request.retried = True
            self.wait(request)

    def has(self, request: Request) -> bool:
        return request.answer is not None

    def flush(self, enough: int) -> None:
        # Each send wakes three threads. With a deep queue, permits can wait longer and starve nobody.
        hold = _DEEP_HOLD_SECONDS if 2 * enough >= DEEP_QUEUE else _HOLD_SECONDS
        if len(self._scheduler.waiting) >= enough or monotonic() - self._last_poll > hold:
            self.poll(0)

    def poll(self, seconds: float) -> list[Any]:
        """Send, then read what comes within `seconds`. Returns the poller's other readable sockets."""
        self.send()
        others = []
        for readable, _ in self.connections.poller.poll(int(seconds * 1000)):
            if connection := self.connections.by_socket.get(readable):
                self._read(connection)
            elif readable == self.connections.wakeup:
                self.connections.clear_wakeup()
                for connection in self.connections.by_socket.values():
                    self._read_data(connection)
            else:
                others.append(readable)
        self._last_poll = now = monotonic()
        if now >= self._next_tick:
            self._next_tick = now + _TICK_SECONDS
            self._tick(now)
        return others

    def send(self) -> None:
        assignments: dict[tuple[Connection, int], list[messages.Assignment]] = {}
        for attempt in self._scheduler.issue(monotonic()):
            connection, request, permit = attempt.loader.key, attempt.request, attempt.request.permit
            offset = size = 0
            if permit.learned and permit.learned not in connection.learned_sent:
                self._send_learned(connection, permit)  # retries would put a partition's permits out of order
            receivers = (
                connection.receivers if connection.receivers and connection.receivers.is_open else None
            )
            if (connection.local or receivers) and permit.task == "batch" and request.open:
                attempt.slot = slot = self.slots(permit.stream).take()
                offset, size = slot.offset, slot.size
                if receivers:
                    receivers.slots[attempt.number] = slot.view(size)
            assignments.setdefault((connection, request.priority), []).append(
                messages.Assignment(attempt.number, offset, size, permit)
            )
        for (connection, priority), some in assignments.items():
            if connection.hello:
                arena = self._arena.address if connection.local else []
                session = connection.hello.session + self._secret
                if not connection.send_permits(messages.Permits(session, arena, some, self._run, priority)):
                    self._roster.disconnect(connection)

    def check(self) -> None:
        if self.local:
            self.local.check()
        super().check()

    def close(self) -> None:
        self.connections.close()
        super().close()

    def _poll_until(self, done: Callable[[], bool], what: object) -> None:
        wait = Wait(what, self._timeouts, before := monotonic())
        while not done():
            self.poll(_TICK_SECONDS)
            if not self.throttled:  # more loaders would only send the store more requests
                self.waited_seconds += self._last_poll - before
            before = self._last_poll
            if wait.advance(before, self.throttled) >= _TICK_SECONDS and not done():
                self.check()
                alone = not self.loaders and not any(one.local for one in self.connections.by_socket.values())
                wait.check(alone, self._describe_loaders)

    def _describe_loaders(self) -> str:
        status = self.connections.status()
        if not self.loaders:
            return f"there is no loader ({status})"
        return f"{self.loaders} loaders are connected" + f" ({status})" * bool(status)

    def _tick(self, now: float) -> None:
        for callback in self.on_tick:
            callback(now)
        for connection in list(self.connections.by_socket.values()):
            if connection.hello and not connection.connected:
                self._read(connection)  # the loader's last answers still count
                self._read_data(connection)
                if not connection.connected:
                    self._roster.disconnect(connection)
            elif not connection.local and connection.is_flooded(now):
                self.dropped += 1
                self._roster.disconnect(connection)
                self.connections.remove(connection)
        self.connections.refresh(now)
        self._scheduler.affinity.use_subset(self.connections.subset, self.connections.ranks)
        for connection in [one for one in self.connections.by_socket.values() if one.surplus]:
            self._roster.retire(connection)
        throttled = self._roster.throttled()
        self.throttled = bool(throttled)
        for attempt in self._scheduler.expire(now, throttled):
            if not attempt.loader.key.local:
                attempt.loader.key.send(messages.Cancel([attempt.number]))
        self._roster.trials.resend(now)
        self.reissued, self.hedged = self._scheduler.reissued, self._scheduler.hedged

    def _read_data(self, connection: Connection) -> None:
        """Read the answers from a host's data connections. If one of them has failed, all are closed."""
        if receivers := connection.receivers:
            failed = receivers.error
            while receivers.answers:
                self._on_answer(connection, receivers.answers.popleft(), None)
            if failed:
                self._read(connection)
                self._roster.disconnect(connection)
            else:
                self.connections.warn_if_unreachable(connection)

    def _read(self, connection: Connection) -> None:
        for _ in range(messages.MAX_PERMITS):  # bounded, so that a flood of messages cannot stall the rank
            try:
                header = connection.socket.recv(zmq.DONTWAIT, copy=False)
            except zmq.Again:
                return
            frames = connection.socket.recv_multipart(copy=False) if header.more else []
            connection.has_read = True
            try:
                message = messages.decode(header.bytes)
                if isinstance(message, messages.Answers):
                    if [answer.size for answer in message.answers if answer.outcome == "frame"] != [
                        *map(len, frames)
                    ]:
                        raise Malformed("the frames do not match the header")
                    if not connection.local and any(answer.outcome == "slot" for answer in message.answers):
                        raise Malformed("only a data connection writes to a slot")
                    for answer in message.answers:
                        self._on_answer(
                            connection, answer, frames.pop(0) if answer.outcome == "frame" else None
                        )
                elif isinstance(message, Hello):
                    self._on_hello(connection, message)
                elif isinstance(message, messages.Status):
                    self._roster.report(connection, message)
                elif isinstance(message, messages.Tickets):
                    self.connections.open_receivers(connection, message)
                else:
                    raise Malformed("not a message for a rank")
            except Malformed:
                self.dropped += 1

    def _on_answer(self, connection: Connection, answer: Answer, frame: zmq.Frame | None) -> None:
        now = monotonic()
        attempt = self._scheduler.answered(
            connection, answer.attempt, answer.build_seconds, answer.queued_seconds, now
        )
        if attempt is None:
            if (verdict := self._roster.trials.answered(connection, answer, frame, now)) is not None:
                self._roster.admit(connection, verdict)
            return
        if connection.receivers:
            connection.receivers.slots.pop(answer.attempt, None)
        if answer.retried:
            self._count_retries(answer.retried)
        request, permit = attempt.request, attempt.request.permit
        if request.open and answer.outcome == "slot" and attempt.slot and answer.size <= attempt.slot.size:
            request.memory = self.slots(permit.stream).lease(attempt.slot, answer.size)
        else:
            self._free_slot(attempt)
            if not request.open:
                return
            if frame is not None:
                if connection.local and permit.task == "batch":
                    self._warn_unless_outgrown(attempt, answer)
                elif permit.task == "batch" and answer.size > LARGE_BATCH_BYTES:
                    self.connections.ask_for_tickets(connection)
                request.memory = self._frame_memory(permit, answer, np.frombuffer(frame.buffer, np.uint8))
            elif answer.outcome in ("slot", "declined"):
                self.dropped += answer.outcome == "slot"
                self._scheduler.retry(request)
                return
            elif answer.outcome == "unlearned" and permit.learned and permit.learned in self.learned_cache:
                # An attempt from before the result was last sent is simply tried again.
                if attempt.issued >= connection.learned_sent.get(permit.learned, 0):
                    self._send_learned(connection, permit)
                self._scheduler.retry(request)
                return
            elif answer.outcome == "unlearned" and self.finished is None:
                answer = Answer(
                    answer.attempt,
                    "error",
                    error=f"{connection.endpoint} asks for a `learn` result that this run lacks",
                )
        request.open, request.answer = False, answer
        if self.finished is not None:
            self.finished.append(request)
        if permit.task == "batch":
            stats = self.stats[permit.stream]
            stats.add_batch(answer.build_seconds)
            stats.received_bytes += answer.size + len(answer.tree)
            stats.queued_seconds += answer.queued_seconds
            stats.trip_seconds += now - attempt.issued
            if answer.footprint:
                stats.add_footprint(answer.footprint)

    def _send_learned(self, connection: Connection, permit: Permit) -> None:
        if permit.learned in self.learned_cache:
            connection.send(messages.Learned(self.learned_cache.data(permit.learned)))
            connection.learned_sent[permit.learned] = monotonic()

    def _warn_unless_outgrown(self, attempt: Attempt, answer: Answer) -> None:
        """A local loader has sent a batch over its socket, as it should only while the slots grow."""
        if self._may_warn and not (attempt.slot and answer.size > attempt.slot.size):
            self._may_warn = False
            cause = self._arena.error or f"the loaders cannot open /proc/{os.getpid()}/fd"
            log.warning(
                "warning: batches come through sockets and not through shared memory, which is several "
                f"times slower for large ones: {cause}"
            )

    def _frame_memory(self, permit: Permit, answer: Answer, frame: np.ndarray) -> np.ndarray:
        """A large batch stays where ZeroMQ put it, unless it must be page-locked or better aligned."""
        aligned = not frame.ctypes.data % (ALIGNMENT if answer.floats else WORD)
        # Smaller frames share ZeroMQ's receive buffer.
        if aligned and not self.pin and permit.task == "batch" and len(frame) >= LARGE_BATCH_BYTES:
            self.slots(permit.stream).fit(len(frame))
            return frame
        memory = self.memory_for(permit, len(frame))
        memory[:] = frame
        return memory

    def _on_hello(self, connection: Connection, hello: Hello) -> None:
        self._roster.greet(connection, hello)

    def _free_slot(self, attempt: Attempt) -> None:
        if attempt.slot:
            self.slots(attempt.request.permit.stream).free(attempt.slot)


def _run_name() -> str:
    """The same on all the ranks that torchrun starts together. Any other process is a run of its own."""
    if "MASTER_PORT" not in os.environ:
        return secrets.token_hex(8)
    master = os.environ.get("MASTER_ADDR", "localhost")
    machine = socket.gethostname() if master in ("localhost", "127.0.0.1", "::1") else master
    return f"{machine}:{os.environ['MASTER_PORT']}"
