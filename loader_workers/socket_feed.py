"""The rank's end of the protocol: sends permits and reads answers.

It has no thread. ZeroMQ receives in the background without the GIL, and the rest happens inside
the calls that ask for batches.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import monotonic
from typing import Any

import numpy as np
import zmq

from loader_workers import wire
from loader_workers.builder import Source
from loader_workers.errors import Starved, StokerError, differences
from loader_workers.feed import Feed
from loader_workers.links import Link, Links
from loader_workers.nest import ALIGNMENT, WORD, Malformed
from loader_workers.permits import Attempt, Ledger, Ticket
from loader_workers.wire import Answer, Hello, Permit

log = logging.getLogger("stoker")

_TICK_SECONDS = 0.1
_HOLD_SECONDS = 4e-3  # how long released permits may wait for others to travel with
_DEEP, _DEEP_HOLD_SECONDS = 64, 0.4
_LARGE_FRAME_BYTES = 256 << 10  # small ones share their buffers
_REMIND_SECONDS = 30.0
_SUSPENDED_SECONDS = 10.0
_DAMAGED_TRIES = 4  # a batch that never unpacks is the job's fault, and must end the run


@dataclass(frozen=True)
class Patience:
    wait_seconds: float = 300.0
    """For a loader host to answer, when there is no loader at all."""
    reissue_seconds: float = 5.0
    """The least time that a loader has for a permit before another gets it too."""
    stall_seconds: float = 600.0
    """For any one batch."""


class SocketFeed(Feed):
    def __init__(self, source: Source, links: Links, patience: Patience, turn: int = 0) -> None:
        super().__init__()
        self.links = links
        self.check: Callable[[], None] = lambda: None
        """Called now and then during a wait, which it may end by raising."""
        self.finished: list[Ticket] | None = None
        """If set, answered tickets are added to it."""
        self._source, self._patience = source, patience
        self._ledger = Ledger(patience.reissue_seconds, turn)
        self._expected: Mapping[str, Mapping[str, Any]] = {}
        self._last_pump = self._next_tick = 0.0

    def describe(self) -> dict[str, Any]:
        def ready() -> bool:
            if self.links.by_socket and self.links.all_refused():
                raise StokerError(self.links.status())
            # Local loaders start together; without this the first would get all the first permits.
            return bool(self.loaders) and all(
                link.hello for link in self.links.by_socket.values() if link.local
            )

        self._until(ready, "a loader")
        hello = min(self._ledger.loaders.values(), key=lambda loader: not loader.key.local).key.hello
        return {name: hello.streams[name] for name in self._source.streams}

    def expect(self, streams: Mapping[str, Mapping[str, Any]]) -> None:
        self._expected = streams
        for link in self.links.by_socket.values():
            if link.hello:
                self._greet(link, link.hello, again=True)

    def release(self, permit: Permit) -> Ticket:
        return self._ledger.release(permit)

    def wait(self, ticket: Ticket) -> None:
        if ticket.answer is None:
            start = monotonic()
            self._until(lambda: ticket.answer is not None, ticket.permit)
            self.traffic[ticket.permit.stream].blocked_seconds += monotonic() - start

    def unpack(self, ticket: Ticket) -> Any:
        for _ in range(_DAMAGED_TRIES - 1):
            try:
                return super().unpack(ticket)
            except Malformed:
                self.dropped += 1
            ticket = self.release(ticket.permit)
            ticket.again = True
            self.wait(ticket)
        return super().unpack(ticket)

    def has(self, ticket: Ticket) -> bool:
        return ticket.answer is not None

    def nudge(self, enough: int) -> None:
        # Each send wakes three threads, and a deep queue does not miss a few permits for some steps.
        hold = _DEEP_HOLD_SECONDS if enough >= _DEEP else _HOLD_SECONDS
        if len(self._ledger.waiting) >= enough or monotonic() - self._last_pump > hold:
            self.pump(0)

    def pump(self, seconds: float) -> list[Any]:
        """Send, then read what comes within `seconds`. Returns the poller's other readable sockets."""
        self.send()
        others = []
        for socket, _ in self.links.poller.poll(int(seconds * 1000)):
            link = self.links.by_socket.get(socket)
            if link:
                self._read(link)
            else:
                others.append(socket)
        self._last_pump = now = monotonic()
        if now >= self._next_tick:
            self._next_tick = now + _TICK_SECONDS
            self._tick(now)
        return others

    def send(self) -> None:
        orders: dict[Link, list[wire.Order]] = {}
        for attempt in self._ledger.issue(monotonic()):
            link, permit = attempt.loader.key, attempt.ticket.permit
            offset = size = 0
            if link.shares_memory and permit.task == "batch":
                attempt.slot = slot = self.slots(permit.stream).take()
                offset, size = slot.offset, slot.size
            orders.setdefault(link, []).append(wire.Order(attempt.number, offset, size, permit))
        for link, some in orders.items():
            assert link.hello is not None
            session, arena = link.hello.session, self._arena.address if link.shares_memory else []
            if not link.send_orders(session, arena, some):
                self._lose(link)

    def close(self) -> None:
        self.links.close()
        super().close()

    def _until(self, done: Callable[[], bool], what: object) -> None:
        start = alone_since = now = monotonic()
        remind = start + 5.0
        while not done():
            self.pump(_TICK_SECONDS)
            gap, now = self._last_pump - now, self._last_pump
            if gap > _SUSPENDED_SECONDS:  # by Ctrl-Z or a scheduler, and so were the loaders
                start, alone_since = start + gap, alone_since + gap
            if now - start < _TICK_SECONDS or done():
                continue
            self.check()
            if self.loaders or any(link.local for link in self.links.by_socket.values()):
                alone_since = now
            limit = None
            if now - alone_since > self._patience.wait_seconds:
                limit = "--loaders.wait_seconds"
            elif now - start > self._patience.stall_seconds and alone_since == now:
                limit = "--stall_timeout_seconds"
            if limit:
                raise Starved(
                    f"gave up waiting for {what} after {now - start:.0f} s ({limit}): {self._why()}"
                )
            if now >= remind:
                remind = now + _REMIND_SECONDS
                log.warning(f"waiting for {what} for {now - start:.0f} s: {self._why()}")

    def _why(self) -> str:
        status = self.links.status()
        if not self.loaders:
            return f"there is no loader ({status})"
        return f"{self.loaders} loaders are connected" + f" ({status})" * bool(status)

    def _tick(self, now: float) -> None:
        for link in self.links.by_socket.values():
            if link.hello and not link.connected:
                self._read(link)  # its last answers still count
                if not link.connected:
                    self._lose(link)
        self.links.refresh(now)
        self._ledger.expire(now)
        self.reissued = self._ledger.reissued

    def _read(self, link: Link) -> None:
        for _ in range(wire.MAX_PERMITS):  # a flood must not keep the rank here
            try:
                header = link.socket.recv(zmq.DONTWAIT, copy=False)
            except zmq.Again:
                return
            frames = link.socket.recv_multipart(copy=False) if header.more else []
            try:
                message = wire.decode(header.bytes)
                if isinstance(message, wire.Answers):
                    if [answer.size for answer in message.answers if answer.outcome == "frame"] != [
                        *map(len, frames)
                    ]:
                        raise Malformed("the frames do not match the header")
                    for answer in message.answers:
                        self._accept(link, answer, frames.pop(0) if answer.outcome == "frame" else None)
                elif isinstance(message, Hello):
                    self._greet(link, message)
                else:
                    raise Malformed("not a message for a rank")
            except Malformed:
                self.dropped += 1

    def _accept(self, link: Link, answer: Answer, frame: zmq.Frame | None) -> None:
        attempt = self._ledger.answered(link, answer.attempt, answer.build_seconds, answer.queued_seconds)
        if attempt is None:
            return
        ticket, permit = attempt.ticket, attempt.ticket.permit
        if ticket.open and answer.outcome == "slot" and attempt.slot and answer.size <= attempt.slot.size:
            ticket.memory = self.slots(permit.stream).lease(attempt.slot, answer.size)
        else:
            self._free(attempt)
            if not ticket.open:
                return
            if frame is not None:
                ticket.memory = self._keep(permit, answer, np.frombuffer(frame.buffer, np.uint8))
            elif answer.outcome == "slot":
                self.dropped += 1
                self._ledger.retry(ticket)
                return
            elif answer.outcome == "unlearned" and permit.learned and permit.learned in self.lessons:
                if attempt.issued >= link.taught.get(permit.learned, 0.0):  # else the lesson is on its way
                    link.send(wire.Learned(self.lessons.data(permit.learned)))
                    link.taught[permit.learned] = monotonic()
                self._ledger.retry(ticket)
                return
            elif answer.outcome == "unlearned" and self.finished is None:
                answer = Answer(
                    answer.attempt, "error", error=f"{link.endpoint} asks for what no run has learned"
                )
        ticket.open, ticket.answer = False, answer
        if self.finished is not None:
            self.finished.append(ticket)
        if permit.task == "batch":
            traffic = self.traffic[permit.stream]
            traffic.batches += 1
            traffic.received_bytes += answer.size + len(answer.tree)
            traffic.build_seconds += answer.build_seconds
            traffic.queued_seconds += answer.queued_seconds
            traffic.trip_seconds += monotonic() - attempt.issued

    def _keep(self, permit: Permit, answer: Answer, frame: np.ndarray) -> np.ndarray:
        """A large batch stays where ZeroMQ put it, unless it must be page-locked or better aligned."""
        aligned = not frame.ctypes.data % (ALIGNMENT if answer.floats else WORD)
        if aligned and not self.pin and permit.task == "batch" and len(frame) >= _LARGE_FRAME_BYTES:
            self.slots(permit.stream).fit(len(frame))
            return frame
        memory = self._memory_for(permit, len(frame))
        memory[:] = frame
        return memory

    def _greet(self, link: Link, hello: Hello, again: bool = False) -> None:
        """A hello starts a new connection, so whatever was asked on the old one is lost."""
        if link.local and hello.error:
            raise StokerError(hello.error)
        found = mismatches(hello, self._source, self._expected)
        if again and not found and link in self._ledger.loaders:
            return
        self._lose(link)
        link.hello, link.greeted = hello, True
        if found and link.local:
            raise StokerError(f"this host's data is not the run's: {'; '.join(found)}")
        if found:
            link.refusal = f"refused the loader at {link.endpoint}: {'; '.join(found)}"
            if self.loaders or self._expected:  # at the start, it may become the run's one error
                log.warning(link.refusal)
            return
        self._ledger.join(link, hello.workers, hello.session)
        self._count()
        if not link.local and not again:
            log.info(f"loader host {link.endpoint} joined with {hello.workers} workers")

    def _lose(self, link: Link) -> None:
        if link in self._ledger.loaders and not link.local:
            log.info(f"loader host {link.endpoint} left")
        for attempt in self._ledger.leave(link):
            self._free(attempt)
        link.hello, link.refusal = None, ""
        self._count()

    def _free(self, attempt: Attempt) -> None:
        if attempt.slot:
            self.slots(attempt.ticket.permit.stream).give_back(attempt.slot)

    def _count(self) -> None:
        # By session, since one host may be reached at several addresses.
        self.loaders = sum(
            {one.key.hello.session: one.workers for one in self._ledger.loaders.values()}.values()
        )


def mismatches(hello: Hello, source: Source, expected: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Why a loader's batches would not be the ones that this run needs."""
    here, there = "in this run", "on the loader"
    if hello.protocol != wire.PROTOCOL:
        return differences(
            {"the protocol version": wire.PROTOCOL}, {"the protocol version": hello.protocol}, here, there
        )
    if hello.error:
        return [hello.error]
    if source.job and hello.job != source.job:
        return differences({"the job": source.job}, {"the job": hello.job}, here, there)
    found = differences(source.options, hello.options, here, there) if source.job else []
    for name in source.streams:
        if name not in hello.streams:
            found.append(f"it has no stream {name}")
        elif name in expected:
            theirs = {key: hello.streams[name].get(key) for key in expected[name]}
            found += [f"{name}'s {phrase}" for phrase in differences(expected[name], theirs, here, there)]
    return found
