"""A loader that is the worker of a `DataLoader`: it has a number, and a copy of the data set of its own."""

import random
import traceback
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import zmq

from loader_workers.compat import torch_data
from loader_workers.compat.cpython import finish_as_multiprocessing_child
from loader_workers.errors import WorkerError, type_name
from loader_workers.protocol import messages, pickled
from loader_workers.protocol.messages import Permit
from loader_workers.protocol.nest import Packed
from loader_workers.randomness.generators import GLOBALS, Generators
from loader_workers.randomness.global_rng import seed_everything
from loader_workers.server import collate, counters
from loader_workers.server.fetcher import Fetcher
from loader_workers.server.loader import Loader
from loader_workers.server.results import Built, Failed
from loader_workers.spec import WorkerSetup

MAX_DEATHS = 8
"""The workers that may die on one batch, or in `worker_init_fn`. Kills for slowness do not count."""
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
        self._unseeded: dict[str, int] = {}  # fingerprints of the generators that `worker_init_fn` left alone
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
        finish_as_multiprocessing_child()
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
        # `torch.manual_seed` is slow, but also seeds CUDA, which only a new interpreter can use.
        (torch.default_generator.manual_seed if setup.start_method == "fork" else torch.manual_seed)(seed)
        np.random.seed(torch_data.numpy_seed(setup.base_seed, number))
        torch_data.set_worker_info(
            torch_data.WorkerInfo(id=number, num_workers=setup.count, seed=seed, dataset=dataset)
        )
        self._generators = Generators.held_by(dataset, collate_fn)
        self._unseeded = inherited = self._generators.fingerprints()
        if init:
            before = GLOBALS.fingerprints()
            init(number)
            self._generators = Generators.held_by(dataset, collate_fn)
            self._unseeded = dict(self._generators.fingerprints().items() & inherited.items())
            if not setup.iterable and GLOBALS.changed_since(before):
                self._seeds_batches, self._generators = False, self._generators.with_globals()
        if setup.persistent and setup.count == 1:  # no other worker, and no later epoch, repeats its draws
            self._unseeded = {}
        self._state = self._generators.dump()
        is_default = collate_fn is torch.utils.data.default_collate and collate.has_torchs_rules()
        self._picks_rows = is_default and collate.is_plain_tensor_dataset(dataset)
        collate.stack_in_private_memory()
        collate_fn = collate.collate_plain_examples if is_default else collate_fn
        self._fetcher = Fetcher(dataset, collate_fn, setup.batch_size is not None)

    def _build(self, permit: Permit) -> Built:
        self._check_usable()
        if permit.task == "restore":
            self._generators.load(permit.data)
            self._state, self._unseeded = permit.data, {}
            return Built(Packed(None))
        self._state_before = self._state
        try:
            batch = pickled.pack(self._fetch(permit))
        finally:
            if self._state:
                self._state = self._generators.dump()
        return Built(batch, worker_state=self._state, copied_generator=self._copied_generator())

    def _failure(self, error: BaseException) -> Failed:
        text = str(error) if isinstance(error, WorkerError) else "".join(traceback.format_exception(error))
        return Failed(text, type_name(error), self._state)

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

    def _copied_generator(self) -> str:
        """The path of a generator that this batch drew from, though every worker has the same copy of it."""
        if not self._unseeded or (not self._setup.iterable and self._state == self._state_before):
            return ""
        drawn = next(iter(self._generators.changed_since(self._unseeded)), "")
        if drawn:
            self._unseeded = {}
        return drawn
