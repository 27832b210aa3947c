"""The worker of a `DataLoader` whose data set is an `IterableDataset`."""

import os
from typing import NoReturn

from loader_workers.errors import NotRepeated, WorkerError
from loader_workers.plan.seeds import derive
from loader_workers.protocol import pickled
from loader_workers.protocol.messages import Permit
from loader_workers.protocol.nest import Packed
from loader_workers.randomness.global_rng import seed_everything
from loader_workers.server import counters
from loader_workers.server.results import Built, Failed
from loader_workers.server.worker import Worker
from loader_workers.streams.place import NOWHERE, Place
from loader_workers.streams.worker_stream import WHY_STREAMS_DIFFER, WayBack, WorkerStream, ways_back_to


class StreamWorker(Worker):
    """When a worker dies, its replacement reads the stream again, up to where the dead worker was."""

    _reported = NOWHERE
    """The place that the owner knows of."""
    _destination: Place | None = None
    """A place that this worker was given, and has not gone to yet."""
    _lost: WorkerError | None = None
    """Why this worker can give no more batches in this epoch."""
    _stream: WorkerStream | None = None

    def _become_worker(self) -> None:
        super()._become_worker()
        setup, fetcher = self._setup, self._fetcher
        self._stream = WorkerStream(
            fetcher.dataset, fetcher.collate, setup.batch_size, setup.drop_last, setup.persistent
        )
        self._stream.after_replayed = self._check_usable

    def _build(self, permit: Permit) -> Built:
        self._check_usable()
        stream = self._stream
        assert stream is not None
        if permit.task == "restore":
            if stream.place is not NOWHERE:  # only the connection was lost, and answers with it
                self._exit_for_replacement()
            self._reported = self._destination = NOWHERE.after(permit.data)
            return Built(Packed(None))
        if permit.task == "batch" and not permit.number:
            self._begin(stream, permit)
        elif self._destination and not self._destination.end:
            self._catch_up(stream, permit)
        if self._lost:
            raise self._lost.with_traceback(None)
        if permit.task == "replay":
            return Built(Packed(None))
        place = self._destination or stream.place
        if place.epoch == permit.epoch and place.end:  # a replacement need not get there to say so
            raise StopIteration
        if (place.epoch, place.number) != (permit.epoch, permit.number):  # the worker before it gave up
            raise WorkerError(f"DataLoader worker {self._number} has lost its place in the IterableDataset")
        batch = pickled.pack(stream.read())
        return Built(batch, worker_state=self._report(), copied_generator=self._copied_generator())

    def _failure(self, error: BaseException) -> Failed:
        return super()._failure(error)._replace(worker_state=self._report())

    def _report(self) -> bytes:
        if not self._stream or self._destination or self._lost:
            return b""
        before, self._reported = self._reported, self._stream.place
        return self._reported.changes_since(before)

    def _begin(self, stream: WorkerStream, permit: Permit) -> None:
        """No row of this epoch has been given out, so a doubt is no reason to end the run."""
        self._lost, place, doubt = None, self._destination, ""
        if self._gives_up(permit):
            return
        if place and place.number and not self._go_to(stream, place):
            doubt = (
                f"worker {self._number} is new, and the IterableDataset does not give its last epoch again, "
                "so what the data set had stored in the worker before it is lost"
            )
            stream.place = place
            seed_everything(derive(self._setup.base_seed, self._number, permit.epoch))  # not the old draws
        elif place == NOWHERE:
            doubt = (
                f"worker {self._number} was replaced{self._cause()} before its first batch. If the "
                "IterableDataset reads from a queue or a socket, the rows that it had taken are lost"
            )
        if place:
            stream.generators.load(place.end)
        self._destination = None
        stream.begin(permit.epoch, permit.values["loop"])
        stream.place = stream.place._replace(doubt=doubt)

    def _catch_up(self, stream: WorkerStream, permit: Permit) -> None:
        place = self._destination
        assert place is not None
        if self._lost or self._gives_up(permit):
            return
        if self._go_to(stream, place):
            self._destination = None
            return
        self._destination, stream.place = None, place
        self._lost = NotRepeated(
            f"DataLoader worker {self._number} exited unexpectedly{self._cause()}, and the IterableDataset "
            f"gave its replacement other batches than its first {place.number}, so rows would be repeated "
            f"and missed. {WHY_STREAMS_DIFFER}"
        )

    def _go_to(self, stream: WorkerStream, place: Place) -> bool:
        """A way back that fails spoils this copy of the data set, so a new process tries the next way."""
        ways, cells = ways_back_to(place), self._counters
        failed = min(cells[counters.FAILED_WAYS], len(ways) - 1)
        if ways[failed] is WayBack.SHORTCUT:  # loading the state may also end the process
            cells[counters.FAILED_WAYS] = failed + 1
        arrived = stream.go_to(place, ways[failed])
        if not arrived and failed + 1 < len(ways):
            cells[counters.FAILED_WAYS] = failed + 1
            self._exit_for_replacement()
        cells[counters.FAILED_WAYS] = 0
        return arrived

    def _exit_for_replacement(self) -> NoReturn:
        """Exit, in a way that the supervisor does not count as a crash."""
        self._counters[counters.STATE] = counters.IDLE
        os._exit(0)

    def _gives_up(self, permit: Permit) -> bool:
        try:
            self._check_deaths(permit.seed, f"on or before its batch {permit.number} of the IterableDataset")
        except WorkerError as error:
            self._lost = error
        return self._lost is not None

    def _cause(self) -> str:
        newest = max(self._crashes.values(), key=lambda crashes: crashes.when, default=None)
        return f" ({newest.cause})" if newest else ""
