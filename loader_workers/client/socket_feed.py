"""The rank's end of the protocol: sends permits and reads answers.

It has no thread. ZeroMQ receives in the background without the GIL, and the rest happens inside
the calls that ask for batches.
"""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any

import numpy as np
import zmq

from loader_workers.client.connections import Connection, Connections
from loader_workers.client.feed import Feed
from loader_workers.client.handshake import mismatches
from loader_workers.client.known_batches import HostTrials, KnownBatch
from loader_workers.client.ordered_queue import DEEP_QUEUE
from loader_workers.client.permit_scheduler import Attempt, PermitScheduler, Request
from loader_workers.config.options import LoaderOptions
from loader_workers.errors import Starved, StokerError
from loader_workers.protocol import messages
from loader_workers.protocol.messages import Answer, Hello, Permit
from loader_workers.protocol.nest import ALIGNMENT, WORD, Malformed
from loader_workers.server.local import LocalLoaders
from loader_workers.server.spawned import SpawnedLoaders
from loader_workers.stream import DataSpec

log = logging.getLogger("stoker")

_TICK_SECONDS = 0.1
_HOLD_SECONDS = 4e-3  # how long a released permit may wait, so that several share one message
_DEEP_HOLD_SECONDS = 0.4
_LARGE_FRAME_BYTES = 256 << 10  # smaller frames share ZeroMQ's receive buffer, so they are copied
_REMIND_SECONDS = 30.0
_SUSPENDED_SECONDS = 10.0
_DAMAGED_TRIES = 4  # a batch that never unpacks is the job's fault, and must end the run


@dataclass(frozen=True)
class Timeouts:
    wait_seconds: float = LoaderOptions.wait_seconds
    """For a loader host to answer, when there is no loader at all."""
    reissue_seconds: float = LoaderOptions.reissue_seconds
    """The least time that a loader has for a permit before another gets it too."""
    stall_seconds: float = 600.0
    """For any one batch."""
    hang_seconds: float = LoaderOptions.hang_seconds
    """Until a local loader that is stuck is replaced."""
    quiet_seconds: float = 5.0
    """Until a wait is logged."""

    @classmethod
    def of(cls, options: LoaderOptions, stall_seconds: float) -> "Timeouts":
        return cls(options.wait_seconds, options.reissue_seconds, stall_seconds, options.hang_seconds)


class SocketFeed(Feed):
    def __init__(
        self,
        spec: DataSpec,
        connections: Connections,
        timeouts: Timeouts,
        local: LocalLoaders | SpawnedLoaders | None = None,
        rank: int = 0,
    ) -> None:
        """`local` holds the loaders that this process forked, if any."""
        super().__init__()
        self.connections = connections
        self.local = local
        self.finished: list[Request] | None = None
        """If set, answered requests are added to it."""
        self._spec, self._timeouts = spec, timeouts
        self._secret = spec.workers.secret if spec.workers else ""
        self._scheduler = PermitScheduler(timeouts.reissue_seconds, tie_break=rank)
        self._expected: Mapping[str, Mapping[str, Any]] = {}
        self._trials = HostTrials(self.learned_cache)
        self._announced: set[Connection] = set()  # the hosts that the log shows as joined
        self._last_poll = self._next_tick = 0.0
        self._may_warn = local is not None  # so that the ranks of one host warn once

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
        start = monotonic()
        while self.connections.are_joining(monotonic() - start):
            self.poll(_TICK_SECONDS)

    def expect(self, streams: Mapping[str, Mapping[str, Any]]) -> None:
        self._expected = streams
        for connection in self.connections.by_socket.values():
            if connection.hello and mismatches(connection.hello, self._spec, streams):
                self._on_hello(connection, connection.hello)
            elif connection.hello and connection.refusal and not self._trials.known:
                self._on_hello(connection, connection.hello)  # it was refused by an earlier expectation

    def require(self, known: Sequence[KnownBatch] | None, cure: str = "") -> None:
        self._trials.known, self._trials.cure = known, cure
        for connection in self.connections.by_socket.values():
            if connection.hello and not connection.local and not connection.refusal:
                self._on_hello(connection, connection.hello)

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
        for socket, _ in self.connections.poller.poll(int(seconds * 1000)):
            connection = self.connections.by_socket.get(socket)
            if connection:
                self._read(connection)
            else:
                others.append(socket)
        self._last_poll = now = monotonic()
        if now >= self._next_tick:
            self._next_tick = now + _TICK_SECONDS
            self._tick(now)
        return others

    def send(self) -> None:
        assignments: dict[Connection, list[messages.Assignment]] = {}
        for attempt in self._scheduler.issue(monotonic()):
            connection, permit = attempt.loader.key, attempt.request.permit
            offset = size = 0
            if permit.learned and permit.learned not in connection.learned_sent:
                self._send_learned(connection, permit)  # retries would put a partition's permits out of order
            if connection.shares_memory and permit.task == "batch":
                attempt.slot = slot = self.slots(permit.stream).take()
                offset, size = slot.offset, slot.size
            assignments.setdefault(connection, []).append(
                messages.Assignment(attempt.number, offset, size, permit)
            )
        for connection, some in assignments.items():
            assert connection.hello is not None
            arena = self._arena.address if connection.shares_memory else []
            if not connection.send_assignments(connection.hello.session + self._secret, arena, some):
                self._disconnect(connection)

    def check(self) -> None:
        """Raises if there is a reason not to wait any longer."""
        if self.local:
            self.local.check()
        for callback in self.on_wait:
            callback()

    def close(self) -> None:
        self.connections.close()
        super().close()

    def _poll_until(self, done: Callable[[], bool], what: object) -> None:
        start = alone_since = now = monotonic()
        remind = start + self._timeouts.quiet_seconds
        while not done():
            self.poll(_TICK_SECONDS)
            gap, now = self._last_poll - now, self._last_poll
            if gap > _SUSPENDED_SECONDS:  # by Ctrl-Z or a scheduler, and so were the loaders
                start, alone_since = start + gap, alone_since + gap
            if now - start < _TICK_SECONDS or done():
                continue
            self.check()
            if self.loaders or any(connection.local for connection in self.connections.by_socket.values()):
                alone_since = now
            limit = None
            if now - alone_since > self._timeouts.wait_seconds:
                limit = "--loaders.wait_seconds"
            elif now - start > self._timeouts.stall_seconds and alone_since == now:
                limit = "--stall_timeout_seconds"
            if limit:
                raise Starved(
                    f"gave up waiting for {what} after {now - start:.0f} s ({limit}): "
                    f"{self._describe_loaders()}"
                )
            if now >= remind:
                remind = now + _REMIND_SECONDS
                log.warning(f"waiting for {what} for {now - start:.0f} s: {self._describe_loaders()}")

    def _describe_loaders(self) -> str:
        status = self.connections.status()
        if not self.loaders:
            return f"there is no loader ({status})"
        return f"{self.loaders} loaders are connected" + f" ({status})" * bool(status)

    def _tick(self, now: float) -> None:
        for connection in self.connections.by_socket.values():
            if connection.hello and not connection.connected:
                self._read(connection)  # its last answers still count
                if not connection.connected:
                    self._disconnect(connection)
        self.connections.refresh(now)
        self._scheduler.expire(now)
        self._trials.resend(now)
        self.reissued = self._scheduler.reissued

    def _read(self, connection: Connection) -> None:
        for _ in range(messages.MAX_PERMITS):  # bounded, so that a flood of messages cannot stall the rank
            try:
                header = connection.socket.recv(zmq.DONTWAIT, copy=False)
            except zmq.Again:
                return
            frames = connection.socket.recv_multipart(copy=False) if header.more else []
            try:
                message = messages.decode(header.bytes)
                if isinstance(message, messages.Answers):
                    if [answer.size for answer in message.answers if answer.outcome == "frame"] != [
                        *map(len, frames)
                    ]:
                        raise Malformed("the frames do not match the header")
                    for answer in message.answers:
                        self._on_answer(
                            connection, answer, frames.pop(0) if answer.outcome == "frame" else None
                        )
                elif isinstance(message, Hello):
                    self._on_hello(connection, message)
                else:
                    raise Malformed("not a message for a rank")
            except Malformed:
                self.dropped += 1

    def _on_answer(self, connection: Connection, answer: Answer, frame: zmq.Frame | None) -> None:
        attempt = self._scheduler.answered(
            connection, answer.attempt, answer.build_seconds, answer.queued_seconds
        )
        if attempt is None:
            if (verdict := self._trials.answered(connection, answer, frame, monotonic())) is not None:
                self._admit(connection, verdict)
            return
        if answer.error and answer.outcome != "error":
            self._count_retries(answer.error)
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
                request.memory = self._frame_memory(permit, answer, np.frombuffer(frame.buffer, np.uint8))
            elif answer.outcome == "slot":
                self.dropped += 1
                self._scheduler.retry(request)
                return
            elif answer.outcome == "unlearned" and permit.learned and permit.learned in self.learned_cache:
                if attempt.issued >= connection.learned_sent.get(permit.learned, 0):  # else it is on its way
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
            stats.trip_seconds += monotonic() - attempt.issued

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
        if aligned and not self.pin and permit.task == "batch" and len(frame) >= _LARGE_FRAME_BYTES:
            self.slots(permit.stream).fit(len(frame))
            return frame
        memory = self.memory_for(permit, len(frame))
        memory[:] = frame
        return memory

    def _on_hello(self, connection: Connection, hello: Hello) -> None:
        """Check a loader. A new hello means a new connection, so its open permits are reissued."""
        if connection.local and hello.error:
            raise StokerError(hello.error)
        found = "; ".join(mismatches(hello, self._spec, self._expected))
        if hello is connection.hello:  # the run's expectations have changed
            self._withdraw(connection)
        else:
            self._disconnect(connection)
        connection.hello, connection.greeted = hello, True
        if found and connection.local:
            raise StokerError(f"the data on this host differs from the run's: {found}")
        if found or connection.local or self._trials.admits(connection, monotonic()):
            self._admit(connection, found)

    def _admit(self, connection: Connection, objection: str) -> None:
        """Let a loader join, or refuse it."""
        assert connection.hello is not None
        if objection:
            connection.refusal = f"refused the loader at {connection.endpoint}: {objection}"
            self._announced.discard(connection)
            if self.loaders or self._expected:  # at the start, it may become the run's one error
                log.warning(connection.refusal)
            return
        connection.refusal = ""
        address = connection.endpoint if connection.local else ""
        self._scheduler.join(connection, connection.hello.workers, connection.hello.session, address)
        self._count_loaders()
        if not connection.local and connection not in self._announced:
            self._announced.add(connection)
            log.info(f"loader host {connection.endpoint} joined with {connection.hello.workers} workers")

    def _disconnect(self, connection: Connection) -> None:
        if connection in self._announced:
            self._announced.remove(connection)
            log.info(f"loader host {connection.endpoint} left")
        self._withdraw(connection)
        connection.hello, connection.learned_sent = None, {}

    def _withdraw(self, connection: Connection) -> None:
        for attempt in self._scheduler.leave(connection):
            self._free_slot(attempt)
        self._trials.forget(connection)
        connection.refusal = ""
        self._count_loaders()

    def _free_slot(self, attempt: Attempt) -> None:
        if attempt.slot:
            self.slots(attempt.request.permit.stream).free(attempt.slot)

    def _count_loaders(self) -> None:
        # By session, since one host may be reached at several addresses.
        self.loaders = sum(
            {one.key.hello.session: one.workers for one in self._scheduler.loaders.values()}.values()
        )
