"""The feed of a `DataLoader` with local workers. Each permit is for one worker, and batches are pickled."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import zmq

from loader_workers.client.connection import Connection
from loader_workers.client.feed import DEEP_QUEUE
from loader_workers.client.socket_feed import SocketFeed
from loader_workers.errors import NotRepeated, type_name
from loader_workers.fleet.peers import Request
from loader_workers.protocol import pickled
from loader_workers.protocol.messages import Answer, Hello, Permit
from loader_workers.streams.place import NOWHERE, Place


class WorkerFeed(SocketFeed):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.workers = list(self.connections.by_socket.values())
        self._states: dict[Connection, bytes] = {}  # of the data set's generators, after the last answer

    def release(self, permit: Permit) -> Request:
        """Unless the permit names its worker, workers take turns, so each reads what torch's would."""
        request = self._scheduler.release(permit)
        request.only = self.workers[permit.values.get("worker", permit.number % len(self.workers))]
        return request

    def least_busy(self, workers: Iterable[int], requests: Iterable[Request]) -> int:
        """The first of these workers that has the fewest of the requests."""
        load = Counter(request.only for request in requests)
        return min(workers, key=lambda worker: load[self.workers[worker]])

    def restore(self, states: Mapping[int, bytes]) -> None:
        """Before any permit is sent: have these workers' generators go on from a saved position."""
        self._states.update({self.workers[worker]: state for worker, state in states.items()})

    def states(self) -> dict[int, bytes]:
        """The states of the data set's own generators, after each worker's last answer."""
        return {self.workers.index(connection): state for connection, state in self._states.items()}

    def wait_for_workers(self) -> None:
        """Until each worker has been sent its first permits."""
        self._poll_until(lambda: all(worker.greeted for worker in self.workers), "the workers")
        self.send()

    def flush(self, enough: int) -> None:
        if not enough or 2 * enough >= DEEP_QUEUE:
            super().flush(enough)
        else:  # at once, as torch does
            self.send()

    def unpack(self, request: Request) -> Any:
        tree, memory = self.claim(request)
        is_held = self.slots(request.permit.stream).hold(memory)
        return pickled.unpack(tree, memory, copy=not is_held, pinned=self.pin is not None)

    def close(self) -> None:
        assert self.local is not None
        self.local.stop_workers(wake=self._wake_workers)
        for worker in self.workers:
            self._roster.withdraw(worker)
        super().close()

    def _wake_workers(self) -> None:
        for worker in self.workers:
            worker.wake()

    def _on_answer(self, connection: Connection, answer: Answer, frame: zmq.Frame | None) -> None:
        if answer.worker_state and self._scheduler.awaits(connection, answer.attempt):
            self._note_state(connection, answer.worker_state)
        super()._on_answer(connection, answer, frame)

    def _on_hello(self, connection: Connection, hello: Hello) -> None:
        super()._on_hello(connection, hello)
        if state := self._state_for(connection):  # a replacement goes on where the dead worker was
            self._scheduler.retry(Request(Permit("restore", "", values={"data": state}), only=connection))

    def _note_state(self, connection: Connection, state: bytes) -> None:
        self._states[connection] = state

    def _state_for(self, connection: Connection) -> bytes:
        return self._states.get(connection, b"")


class StreamFeed(WorkerFeed):
    """For an `IterableDataset`. A worker's state is its `Place`, and its answers hold what has changed."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._places = dict.fromkeys(self.workers, NOWHERE)
        self._started: set[Connection] = set()

    def restore_places(self, places: Sequence[Place]) -> None:
        """Before any permit is sent. A worker goes to its place when it is first asked for a batch."""
        self._places = dict(zip(self.workers, places, strict=True))

    def places(self) -> list[Place]:
        """Each worker's place after its last answer."""
        return list(self._places.values())

    def replay(self, workers: Iterable[int]) -> None:
        """Have these workers go to their places now, and wait. Other errors come again with the batches."""
        permits = [Permit("replay", "", seed=worker, values={"worker": worker}) for worker in workers]
        for request in [self.release(permit) for permit in permits]:
            self._poll_until(lambda: request.answer is not None, "the workers to read up to their places")  # noqa: B023
            assert request.answer is not None
            if request.answer.error_class == type_name(NotRepeated()):
                raise NotRepeated(request.answer.error)

    def _note_state(self, connection: Connection, state: bytes) -> None:
        self._places[connection] = self._places[connection].after(state)

    def _state_for(self, connection: Connection) -> bytes:
        """A replacement is given even `NOWHERE`, since the worker before it may have read some rows."""
        place, is_first = self._places[connection], connection not in self._started
        self._started.add(connection)
        return b"" if is_first and place == NOWHERE else place.changes_since(NOWHERE)
