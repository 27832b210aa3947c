"""What every iterator of a `DataLoader` does, and those that have no loader processes."""

import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from loader_workers.compat.torch_data import DataLoaderIterator, index_sampler, is_batched, is_profiling
from loader_workers.data_loader.delivery import copier_of, device_copier
from loader_workers.randomness.generators import Generators
from loader_workers.randomness.global_rng import seed_everything, undisturbed
from loader_workers.server.fetcher import Fetcher


class BaseIterator(DataLoaderIterator):
    """An iterator is in no reference cycle, so dropping it ends its workers at once.

    It extends torch's class only because frameworks know a loader's iterator by that class.
    """

    def __init__(self, loader: Any) -> None:
        self._index_sampler = index_sampler(loader)

    def __next__(self) -> Any:
        if not is_profiling():  # naming the range costs as much as a small batch
            return self._next()
        with torch.autograd.profiler.record_function(f"enumerate(DataLoader)#{type(self).__name__}.__next__"):
            return self._next()

    def __len__(self) -> int:
        return len(self._index_sampler)

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("a DataLoader's iterator cannot be pickled; save the loader's state_dict()")

    def _next(self) -> Any:
        raise NotImplementedError

    def is_usable(self) -> bool:
        """Whether its persistent workers can serve another epoch."""
        return True

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """torch calls this to begin another epoch on persistent workers."""
        raise NotImplementedError


class InProcessIterator(BaseIterator):
    """With `num_workers=0`. The batches are those that workers would build, random numbers included."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._epoch = loader._progress.begin(loader)
        self._handled: list[int] = []
        self._fetcher = Fetcher(loader.dataset, loader.collate_fn, is_batched(loader))
        self._copier = copier_of(loader)
        self._states = loader._progress.worker_states
        self._generators = Generators.held_by(loader.dataset, loader.collate_fn)
        self._generators.load(self._states.get(0, b""))
        self._note_generators()
        self._own_threads = loader._thread, threading.main_thread().ident

    def _next(self) -> Any:
        position, work = self._epoch.position, self._epoch.next()
        if work is None:
            position.finished = True
            raise StopIteration
        self._handled.append(work.number)
        if threading.get_ident() in self._own_threads:
            with undisturbed():
                seed_everything(work.seed)
                batch = self._fetcher.fetch(work.keys, work.seed, position.epoch)
        else:  # a prefetching thread: seeding would change the random numbers of the one that trains
            batch = self._fetcher.fetch(work.keys, work.seed, position.epoch)
        if self._copier:
            batch = self._copier.copy(batch, 0)
        self._note_generators()
        position.take(self._handled)
        return batch

    def _note_generators(self) -> None:
        if self._generators:
            self._states[0] = self._generators.dump()


class TorchIterator(BaseIterator):
    """torch's own iterator, for DataPipes."""

    def __init__(self, loader: Any, inner: Any) -> None:
        super().__init__(loader)
        self._inner, self._position = inner, loader._progress.follow()
        self._copier = device_copier(loader._options.device)

    def _next(self) -> Any:
        try:
            batch = next(self._inner)
        except StopIteration:
            self._position.finished = True
            raise
        self._position.taken += 1
        return self._copier.copy(batch, 0) if self._copier else batch

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self._inner._reset(loader)
        self._position = loader._progress.follow()

    def __getattr__(self, name: str) -> Any:
        """Programs reach into torch's iterator, as for `_shutdown_workers` or `_workers`."""
        return getattr(vars(self).get("_inner"), name)


class LateIterator(BaseIterator):
    """Begins its epoch only when the first batch is asked for."""

    def __init__(self, loader: Any, begin: Callable[[], Iterator[Any]]) -> None:
        super().__init__(loader)
        self._begin = begin
        self._inner: Iterator[Any] | None = None

    def __next__(self) -> Any:
        if self._inner is None:
            self._inner = self._begin()
        return next(self._inner)

    def _shutdown_workers(self) -> None:
        getattr(self._inner, "_shutdown_workers", lambda: None)()
