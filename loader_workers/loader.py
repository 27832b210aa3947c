"""One loader process: answers permits, in the order they come, until it is killed."""

import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NoReturn

import zmq

from loader_workers import board, wire
from loader_workers.builder import Builder
from loader_workers.errors import StokerError, explain
from loader_workers.learned import Lessons
from loader_workers.nest import Malformed, allocate
from loader_workers.slots import Windows
from loader_workers.wire import Answer, Order

_GATHER_SECONDS = 4e-3  # answers that take less travel together, which saves system calls


class Loader:
    def __init__(
        self, socket: zmq.Socket, builder: Builder | str, row: memoryview, deaths: Mapping[int, board.Deaths]
    ) -> None:
        """`builder` is a message if the data could not be opened. `deaths` is by permit seed."""
        self._socket, self._builder, self._row, self._deaths = socket, builder, row, deaths
        hello = wire.Hello(wire.PROTOCOL, "", error=builder) if isinstance(builder, str) else builder.hello
        self._hello = hello._replace(session=secrets.token_hex(8))
        self._lessons = Lessons()
        self._windows = Windows()

    def serve(self) -> NoReturn:
        while True:
            peer, header, *_ = self._socket.recv_multipart()
            if not header:  # ZeroMQ's probe: a rank has connected
                self._socket.send_multipart([peer, wire.encode(self._hello)])
                continue
            with suppress(Malformed):
                message = wire.decode(header)
                if isinstance(message, wire.Learned):
                    self._lessons.add(message.data)
                elif isinstance(message, wire.Permits) and message.session == self._hello.session:
                    self._answer_all(peer, message)

    def _answer_all(self, peer: bytes, message: wire.Permits) -> None:
        answers: list[Answer] = []
        frames: list[Any] = []
        since, size = time.perf_counter(), 0
        for order in message.orders:
            answers.append(self._answer(order, message.arena, frames))
            size += len(answers[-1].tree)
            if order is message.orders[-1] or time.perf_counter() - since > _GATHER_SECONDS or size > 1 << 20:
                self._socket.send_multipart(
                    [peer, wire.encode(wire.Answers(answers)), *frames], copy=not frames
                )
                answers, frames, since, size = [], [], time.perf_counter(), 0

    def _answer(self, order: Order, arena: list, frames: list[Any]) -> Answer:
        permit, row = order.permit, self._row
        if permit.learned not in self._lessons:
            return Answer(order.attempt, "unlearned")
        start = time.perf_counter_ns()
        row[board.SEED], row[board.EXAMPLE] = permit.seed, board.UNTRIED
        row[board.BUSY] = board.BUILDING if permit.task == "batch" else board.READING_ALL
        try:
            if isinstance(self._builder, str):
                raise StokerError(self._builder)
            if permit.seed in self._deaths:
                self._investigate(self._builder, permit)
            packed, skipped = self._builder.build(permit, self._lessons.value(permit.learned))
            fits = arena and order.size and packed.size <= order.size
            slot = self._windows.view(arena, order.offset, packed.size) if fits else None
            memory = allocate(packed.size) if slot is None else slot
            packed.write(memory)
        except Exception as error:
            return Answer(order.attempt, "error", error=explain(error))
        finally:
            row[board.BUSY] = board.IDLE
            row[board.ANSWERS] += 1
        elapsed = time.perf_counter_ns() - start
        if permit.task == "batch":
            row[board.BATCHES] += 1
            row[board.BUILD_NS] += elapsed
            row[board.LONGEST_NS] = max(row[board.LONGEST_NS], elapsed)
        if slot is None:
            frames.append(memory)
        outcome = "frame" if slot is None else "slot"
        return Answer(
            order.attempt,
            outcome,
            packed.tree,
            packed.size,
            elapsed / 1e9,
            0.0,
            skipped,
            floats=packed.floats,
        )

    def _investigate(self, builder: Builder, permit: wire.Permit) -> None:
        """Loaders have died on this permit. After the second, find out which example kills them."""
        deaths = self._deaths[permit.seed]
        if deaths.forgotten:
            return
        if deaths.count >= board.MAX_DEATHS and deaths.example != board.UNTRIED:
            where = f", at example {deaths.example}" if deaths.example >= 0 else ""
            raise StokerError(f"{permit} has killed {deaths.count} loaders{where}: {deaths.cause}")
        if deaths.count >= 2:
            for example in permit.examples:
                self._row[board.EXAMPLE] = example
                builder.try_alone(permit._replace(task="batch"), self._lessons.value(permit.learned), example)
            self._row[board.EXAMPLE] = board.NO_EXAMPLE
