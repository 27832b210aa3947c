"""The `DataLoader` class."""

import os
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch.utils import data

from loader_workers.compat import accelerate, lightning
from loader_workers.compat.torch_data import is_data_pipe
from loader_workers.compat.worker_seeders import is_frameworks_seeder
from loader_workers.data_loader.feeds import Experience
from loader_workers.data_loader.iterators import BaseIterator, InProcessIterator, LateIterator, TorchIterator
from loader_workers.data_loader.options import OwnArguments
from loader_workers.data_loader.permits import DefaultPrefetch
from loader_workers.data_loader.progress import FORMAT, LoaderProgress
from loader_workers.data_loader.queue_iterators import MapIterator
from loader_workers.data_loader.stream_iterators import iterate_stream
from loader_workers.errors import StokerError
from loader_workers.streams.loop import launched_rank_and_count, sources_in

_Example = TypeVar("_Example", covariant=True)


class DataLoader(data.DataLoader[_Example]):
    """torch's `DataLoader`, with faster workers that are replaced if they die, and a position to save.

    torch's arguments keep their meaning. docs/reference/dataloader.md lists what differs.

    Args:
        device: Where the batches' tensors should be, such as "cuda". They are copied from page-locked
            memory without blocking, and are ready for the current stream.
        hosts: The `tcp://HOST:PORT` addresses of loader hosts, which then take the place of local workers.
        keys: The folder that `stoker keygen` made, for loader hosts beyond loopback.
        insecure: Connect beyond loopback without keys.
        stream: Which stream to ask for, of loader hosts that serve a whole job.
        hang_seconds: A worker is replaced once it has spent this long on one batch, and four times as long as
            on any before. Its replacement gets twice the time.
        check_batches: Refuse a saved position whose keys do not come again, and a loader host whose first
            batch differs from the one that `dataset` gives here. Without it, a position that cannot be proven
            is reached by skipping batches, with a warning.
    """

    _prepared = False
    _replaced = ""
    """If a framework has built another loader in this one's place: how to save and load the position."""

    def __init__(
        self,
        dataset: data.Dataset[_Example],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: data.Sampler | Iterable | None = None,
        batch_sampler: data.Sampler[list] | Iterable[list] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: torch.device | str | int | None = None,
        hosts: str | Sequence[str] | None = None,
        keys: str | os.PathLike[str] | None = None,
        insecure: bool = False,
        stream: str = "train",
        hang_seconds: float = OwnArguments.hang_seconds,
        check_batches: bool = True,
    ) -> None:
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        if prefetch_factor is None and self.prefetch_factor:
            self.prefetch_factor = DefaultPrefetch(self.prefetch_factor)
        self._options = OwnArguments(device, hosts, keys, insecure, stream, hang_seconds, check_batches)
        self._check_for_hosts()
        if original := lightning.replaced_by_fabric():
            original._note_replacement(
                "Fabric's setup_dataloaders has replaced this DataLoader with one that has a "
                "DistributedSampler. Give it your own DistributedSampler, and Fabric keeps it"
            )
        # Frameworks rebuild a loader from the attributes that are named like its arguments.
        vars(self).update(self._options.given())
        self._progress, self._experience = LoaderProgress(self), Experience()
        self._thread = threading.get_ident()

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that the newest iterator gave, as data that JSON can hold."""
        self._check_not_replaced()
        return self._progress.save(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next loop give the rest of the saved epoch, or a new epoch if that loop had ended."""
        self._check_not_replaced()
        self._progress.load(self, state)
        self._iterator = None  # persistent workers were started with other seeds

    def __iter__(self) -> Any:
        return lightning.with_late_refusal(self._begin_loop)

    def _begin_loop(self) -> Any:
        self._replaced = ""
        if self._progress.reload_if_unused(self) or (
            isinstance(self._iterator, BaseIterator) and not self._iterator.is_usable()
        ):
            self._iterator = None
        if (fit_loop := lightning.lightning_setup()) is None:
            return super().__iter__()
        begin = partial(self._begin_under_lightning, fit_loop)
        return lightning.begun_late(fit_loop, begin) if lightning.restores_later(fit_loop) else begin()

    def _begin_under_lightning(self, fit_loop: Any) -> Any:
        # With `reload_dataloaders_every_n_epochs`, a new loader may serve a later epoch.
        self._progress.first_epoch = lightning.finished_epochs(fit_loop)
        if (resume := lightning.lightning_resume(self, fit_loop)) is None:
            return super().__iter__()
        if resume.unloaded.get("format") == FORMAT:
            finished = resume.ends_epoch or resume.unloaded["finished"]
            self.load_state_dict({**resume.unloaded, "finished": finished})
        if resume.epoch_is_over:
            return iter(())
        loaded = self._progress.loaded
        if loaded and not loaded["finished"]:
            return super().__iter__()
        if resume.trained and not loaded:
            warnings.warn(
                "DataLoader: the checkpoint has no state of this loader, so this epoch starts again from "
                f"its first batch, not after {resume.trained}",
                stacklevel=6,
            )
        # On resuming, Lightning calls `iter` before `set_epoch` and the hooks of the epoch's start. From a
        # loader with no length, it also takes a batch before them.
        lightning.set_epoch_as_lightning_does(self, resume.epoch)
        return LateIterator(self, super().__iter__)

    def _get_iterator(self) -> Any:
        if self._is_pipe():
            return TorchIterator(self, super()._get_iterator())
        if self._options.hosts:
            self._check_for_hosts()
        elif not self.num_workers:
            if self.timeout:
                raise AssertionError("a timeout needs num_workers > 0")
            return iterate_stream(self) if self._is_iterable() else InProcessIterator(self)
        else:
            self.check_worker_number_rationality()
        if self.num_workers and not (self.prefetch_factor or 0) > 0:
            raise AssertionError("prefetch_factor must be greater than 0")
        return iterate_stream(self) if self._is_iterable() else MapIterator(self)

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate asks this just before it builds another loader in this one's place."""
        if not self._prepared:
            _check_before_accelerate(self._options.given())
            _check_not_split(self.dataset)
            self._note_replacement(
                "Accelerate's prepare has replaced this DataLoader. Call loader_workers.use_in_accelerate() "
                "first, and save and load the state of the loader that prepare returns"
            )
        return self._prepared

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, prepared: bool) -> None:
        self._prepared = prepared

    def _note_replacement(self, message: str) -> None:
        self._replaced = message
        if self._progress.loaded:
            self._check_not_replaced()

    def _check_not_replaced(self) -> None:
        if self._replaced:
            raise StokerError(f"this loader's state is not that of the loop, since {self._replaced}")

    def _check_for_hosts(self) -> None:
        if not self._options.hosts:
            return
        if self._is_iterable() or self._is_pipe() or not hasattr(self.dataset, "__len__"):
            raise StokerError("hosts= needs a data set with __len__ and __getitem__")
        if self.worker_init_fn and not is_frameworks_seeder(self.worker_init_fn):
            raise StokerError(
                "worker_init_fn does not run on loader hosts, so a seed or anything else that it sets would "
                "be lost. With hosts=, leave it out: each batch is seeded from the loader's generator="
            )

    def _is_iterable(self) -> bool:
        return isinstance(self.dataset, data.IterableDataset)

    def _is_pipe(self) -> bool:
        return is_data_pipe(self.dataset)


def use_in_accelerate(
    *,
    device: torch.device | str | int | None = None,
    hang_seconds: float = OwnArguments.hang_seconds,
    check_batches: bool = True,
) -> None:
    """From now on, Accelerate's `prepare` and transformers' `Trainer` build `DataLoader`s.

    They otherwise rebuild any loader as torch's own. They pass on only torch's arguments,
    so give the others here. Accelerate shares the rows among the ranks, so `Shards` needs no `split_by_rank`.
    """
    options = OwnArguments(device, hang_seconds=hang_seconds, check_batches=check_batches)
    accelerate.build_loaders_with(_build_for_accelerate, options.given(), DataLoader)


def _build_for_accelerate(dataset: Any, *arguments: Any, **options: Any) -> DataLoader:
    _check_not_split(dataset)
    return DataLoader(dataset, *arguments, **options)


def _check_not_split(dataset: Any) -> None:
    """For a data set that Accelerate is about to share out."""
    if launched_rank_and_count()[1] > 1 and any(one._split_by_rank for one in sources_in(dataset).values()):
        raise StokerError(
            "Accelerate shares the rows among the ranks itself, so with split_by_rank=True most of them "
            "would be left out; give Shards split_by_rank=False"
        )


def _check_before_accelerate(options: Mapping[str, Any]) -> None:
    """Say what `prepare` would lose of a loader that has these of Stoker's arguments."""
    if "hosts" in options:
        raise StokerError(
            "Accelerate's prepare would drop hosts=; give this DataLoader a DistributedSampler and device=, "
            "and leave it out of prepare"
        )
    kept = accelerate.loader_arguments()
    if kept is None:
        message = "rebuilds this DataLoader as torch's own; call loader_workers.use_in_accelerate() before it"
    elif lost := [name for name, value in options.items() if kept.get(name) != value]:
        message = f"drops this DataLoader's {lost[0]}=; give it to loader_workers.use_in_accelerate"
    else:
        return
    warnings.warn(f"Accelerate's prepare {message}", stacklevel=3)
