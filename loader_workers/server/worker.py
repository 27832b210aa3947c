"""A loader that is the worker of a `DataLoader`: it has a number, and a copy of the data set of its own."""

import multiprocessing.util
import os
import random
import traceback
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np
import torch
import zmq
from torch.utils.data import _utils as torch_data

from loader_workers.errors import NotRepeated, WorkerError, type_name
from loader_workers.plan.generators import GLOBALS
from loader_workers.plan.global_rng import seed_everything
from loader_workers.plan.seeds import derive
from loader_workers.protocol import messages, pickled
from loader_workers.protocol.messages import Permit
from loader_workers.protocol.nest import Packed
from loader_workers.replay.checksum import global_fingerprints
from loader_workers.replay.place import NOWHERE, Place
from loader_workers.replay.reader import WHY_STREAMS_DIFFER, Route, StreamReader, routes_to
from loader_workers.server import collate, counters
from loader_workers.server.fetcher import Fetcher, OwnGenerators
from loader_workers.server.loader import Loader
from loader_workers.stream import WorkerSetup

MAX_DEATHS = 8
"""Of workers on one batch, or in `worker_init_fn`. Those that were killed for being slow do not count."""
_POLL_MILLISECONDS = 200
_SHOWN_KEYS = 200
_BULK = 8


class Worker(Loader):
    def __init__(
        self,
        socket: zmq.Socket,
        setup: WorkerSetup,
        number: int,
        own_counters: memoryview,
        crashes: Mapping[int, counters.Crashes],
    ) -> None:
        super().__init__(socket, messages.Hello(messages.PROTOCOL, ""), own_counters, crashes, setup.secret)
        self._setup, self._number = setup, number
        self._hung = any(one.hangs for one in crashes.values())
        self._start_error: BaseException | None = None
        self._state = self._state_before = b""  # of the data set's own generators, around the last batch
        self._unseeded: dict[str, bytes] = {}  # those that `worker_init_fn` left as they were
        self._seeds_batches = True  # unless `worker_init_fn` seeds the global generators

    def serve(self) -> None:
        """Until the owner asks it to exit. It says hello first, so `iter` need not wait for its start."""
        self._socket.setsockopt(zmq.RCVTIMEO, _POLL_MILLISECONDS)
        started = False
        while not self._counters[counters.CLOSING]:
            with suppress(zmq.Again):
                self._handle(*self._socket.recv_multipart()[:2])
                if not started:
                    started = True
                    self._start()
        # As any `multiprocessing` child does, so that what the data set has put in a queue is sent.
        multiprocessing.util._exit_function()  # type: ignore[attr-defined]
        self._counters[counters.STATE] = counters.EXITED

    def _start(self) -> None:
        seed = counters.start_seed(self._number)
        self._counters[counters.SEED], self._counters[counters.STATE] = seed, counters.SCANNING
        try:
            self._check_deaths(seed, "as it starts, or in worker_init_fn")
            self._become_worker()
        except Exception as error:
            self._start_error = error
        self._counters[counters.STATE] = counters.IDLE

    def _become_worker(self) -> None:
        """The seeds and `get_worker_info` are exactly torch's."""
        setup, number = self._setup, self._number
        dataset, collate_fn, init = setup.parts()
        seed = setup.base_seed + number
        random.seed(seed)
        # The second is slow, but also seeds CUDA, which only a new interpreter can use.
        (torch.default_generator.manual_seed if setup.start_method == "fork" else torch.manual_seed)(seed)
        np.random.seed(torch_data.worker._generate_state(setup.base_seed, number))
        torch_data.worker._worker_info = torch_data.worker.WorkerInfo(
            id=number, num_workers=setup.count, seed=seed, dataset=dataset
        )
        self._generators = OwnGenerators(dataset, collate_fn)
        self._unseeded = inherited = self._generators.each()
        if init:
            before = global_fingerprints()
            init(number)
            self._generators = OwnGenerators(dataset, collate_fn)
            self._unseeded = dict(self._generators.each().items() & inherited.items())
            if not setup.iterable and global_fingerprints() != before:
                self._seeds_batches = False
                self._generators.by_path |= GLOBALS
        if setup.persistent and setup.count == 1:  # no other worker, and no later epoch, repeats its draws
            self._unseeded = {}
        self._state = self._generators.dump()
        is_default = collate_fn is torch.utils.data.default_collate and collate.has_torchs_rules()
        self._picks_rows = is_default and collate.is_plain_tensor_dataset(dataset)
        collate.stack_in_private_memory()
        collate_fn = collate.collate_plain_examples if is_default else collate_fn
        self._fetcher = Fetcher(dataset, collate_fn, setup.batch_size is not None)

    def _build(self, permit: Permit) -> tuple[Packed, dict[str, Any]]:
        self._check_usable()
        if permit.task == "restore":
            self._generators.load(permit.data)
            self._state, self._unseeded = permit.data, {}
            return Packed(None), {}
        self._state_before = self._state
        try:
            batch = pickled.pack(self._fetch(permit))
        finally:
            if self._state:
                self._state = self._generators.dump()
        if not self._state:
            return batch, {}
        return batch, {"worker_state": self._state, "warning": self._repeated_generator()}

    def _failure(self, error: BaseException) -> dict[str, Any]:
        text = str(error) if isinstance(error, WorkerError) else "".join(traceback.format_exception(error))
        return {"error": text, "tree": type_name(error), "worker_state": self._state}

    def _rewind(self, permit: Permit) -> bool:
        if self._setup.iterable or self._start_error or permit.task != "batch":
            return False
        self._generators.load(self._state_before)
        self._state = self._state_before
        return True

    def _gathers(self, message: messages.Permits) -> bool:
        """Only for a deep queue, since a data set may wait for the loop to take the batch before."""
        return min(len(message.assignments), self._counters[counters.BATCHES]) >= _BULK and not self._hung

    def _fetch(self, permit: Permit) -> Any:
        keys = permit.examples if permit.ids else pickled.loads(permit.data)
        if permit.seed in self._crashes:
            self._check_deaths(
                permit.seed, f"on batch {permit.number}, of the keys {str(keys)[:_SHOWN_KEYS]}"
            )
        if self._picks_rows and permit.ids and max(keys) < len(self._fetcher.dataset):
            return collate.pick_rows(self._fetcher.dataset, keys)
        if self._seeds_batches:
            seed_everything(permit.seed)
        return self._fetcher.fetch(keys, permit.seed, permit.epoch)

    def _check_usable(self) -> None:
        if self._counters[counters.CLOSING]:
            raise WorkerError("the DataLoader's iterator is closed")
        if self._start_error:
            raise self._start_error

    def _check_deaths(self, seed: int, where: str) -> None:
        crashes = self._crashes.get(seed)
        if crashes and not crashes.expired and crashes.count - crashes.hangs >= MAX_DEATHS:
            raise WorkerError(
                f"DataLoader worker {self._number} exited unexpectedly {MAX_DEATHS} times {where}: "
                f"{crashes.cause}"
            )

    def _repeated_generator(self) -> str:
        """The path of a generator that this batch drew from, though every worker has the same copy of it."""
        if not self._unseeded or (not self._setup.iterable and self._state == self._state_before):
            return ""
        now = self._generators.each()
        drawn = next((path for path, state in self._unseeded.items() if now[path] != state), "")
        if drawn:
            self._unseeded = {}
        return drawn


class StreamWorker(Worker):
    """For an `IterableDataset`. A replacement reads the stream again, up to where the dead worker was."""

    _reported = NOWHERE
    """The place that the owner knows of."""
    _destination: Place | None = None
    """A place that it was given, and has not gone to yet."""
    _lost: WorkerError | None = None
    """Why it can give no more batches in this epoch."""
    _reader: StreamReader | None = None

    def _become_worker(self) -> None:
        super()._become_worker()
        setup, fetcher = self._setup, self._fetcher
        self._reader = StreamReader(
            fetcher.dataset, fetcher.collate, setup.batch_size, setup.drop_last, setup.persistent
        )
        self._reader.after_replayed = self._check_usable

    def _build(self, permit: Permit) -> tuple[Packed, dict[str, Any]]:
        self._check_usable()
        reader = self._reader
        assert reader is not None
        if permit.task == "restore":
            if reader.place is not NOWHERE:  # only the connection was lost, and answers with it
                self._make_way()
            self._reported = self._destination = NOWHERE.after(permit.data)
            return Packed(None), {}
        if permit.task == "batch" and not permit.number:
            self._begin(reader, permit)
        elif self._destination and not self._destination.end:
            self._catch_up(reader, permit)
        if self._lost:
            raise self._lost.with_traceback(None)
        if permit.task == "replay":
            return Packed(None), {}
        place = self._destination or reader.place
        if place.epoch == permit.epoch and place.end:  # a replacement need not get there to say so
            raise StopIteration
        if (place.epoch, place.number) != (permit.epoch, permit.number):  # the one before it had given up
            raise WorkerError(f"DataLoader worker {self._number} has lost its place in the IterableDataset")
        batch = pickled.pack(reader.read())
        return batch, {"worker_state": self._report(), "warning": self._repeated_generator()}

    def _failure(self, error: BaseException) -> dict[str, Any]:
        return super()._failure(error) | {"worker_state": self._report()}

    def _report(self) -> bytes:
        if not self._reader or self._destination or self._lost:
            return b""
        before, self._reported = self._reported, self._reader.place
        return self._reported.changes_since(before)

    def _begin(self, reader: StreamReader, permit: Permit) -> None:
        """No row of this epoch has been given out, so a doubt is no reason to end the run."""
        self._lost, place, doubt = None, self._destination, ""
        if self._gives_up(permit):
            return
        if place and place.number and not self._go_to(reader, place):
            doubt = (
                f"worker {self._number} is new, and the IterableDataset does not give its last epoch again, "
                "so what the data set had stored in the worker before it is lost"
            )
            reader.place = place
            seed_everything(derive(self._setup.base_seed, self._number, permit.epoch))  # not the old draws
        elif place == NOWHERE:
            doubt = (
                f"worker {self._number} was replaced{self._cause()} before its first batch. If the "
                "IterableDataset reads from a queue or a socket, the rows that it had taken are lost"
            )
        if place:
            reader.restore_generators(place.end)
        self._destination = None
        reader.begin(permit.epoch, permit.values["loop"])
        reader.place = reader.place._replace(doubt=doubt)

    def _catch_up(self, reader: StreamReader, permit: Permit) -> None:
        place = self._destination
        assert place is not None
        if self._lost or self._gives_up(permit):
            return
        if self._go_to(reader, place):
            self._destination = None
            return
        self._destination, reader.place = None, place
        self._lost = NotRepeated(
            f"DataLoader worker {self._number} exited unexpectedly{self._cause()}, and the IterableDataset "
            f"gave its replacement other batches than its first {place.number}, so rows would be repeated "
            f"and missed. {WHY_STREAMS_DIFFER}"
        )

    def _go_to(self, reader: StreamReader, place: Place) -> bool:
        """A route that fails spoils this copy of the data set, so a new process takes the next one."""
        routes, cells = routes_to(place), self._counters
        failed = min(cells[counters.FAILED_ROUTES], len(routes) - 1)
        if routes[failed] is Route.SHORTCUT:  # loading the state may also end the process
            cells[counters.FAILED_ROUTES] = failed + 1
        arrived = reader.go_to(place, routes[failed])
        if not arrived and failed + 1 < len(routes):
            cells[counters.FAILED_ROUTES] = failed + 1
            self._make_way()
        cells[counters.FAILED_ROUTES] = 0
        return arrived

    def _make_way(self) -> NoReturn:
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
