"""`BatchQueue`: the loaders and their queue, for a training loop of your own."""

import copy
import inspect
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, Never

import torch
import torch.distributed as dist

from loader_workers.client.device_copy import copier_for
from loader_workers.client.device_queue import DeviceQueue
from loader_workers.client.handshake import comparable, has_fingerprint
from loader_workers.client.inline_feed import InlineFeed
from loader_workers.client.known_batches import KnownBatch
from loader_workers.client.open_feed import close_with, open_feed
from loader_workers.client.socket_feed import Timeouts
from loader_workers.errors import StokerError, differences, suggest
from loader_workers.plan.base import Cursor
from loader_workers.plan.checked_sampler import sampler_for_queue
from loader_workers.plan.identity import settings_of
from loader_workers.plan.indexed import SizePlan
from loader_workers.plan.record import sampler_changes
from loader_workers.plan.samplers import InOrder, Shuffle
from loader_workers.plan.seeds import derive
from loader_workers.protocol import nest
from loader_workers.protocol.digests import batch_digests, differing_fields
from loader_workers.protocol.keys import Keys
from loader_workers.protocol.messages import MAX_PERMITS, Permit
from loader_workers.server.builder import describe, describe_collate
from loader_workers.stream import DataSpec, Sampler, Stream

_PLANNED_AT_ONCE = 64
_CURE = "check_batches=False"
_TORCH_ARGUMENTS = {  # each with what takes its place here
    "num_workers": "loaders=",
    "pin_memory": "device=",
    "pin_memory_device": "device=",
    "batch_sampler": "sampler= and batch_size=",
    "generator": "seed=",
    "prefetch_factor": "queue_size=",
    "timeout": "timeout_seconds=",
    "worker_init_fn": "",
    "persistent_workers": "",
    "multiprocessing_context": "",
    "in_order": "",
}


class BatchQueue:
    """Iterates over a data set as `DataLoader` does, one epoch for each `for` loop.

    The batches depend only on the data, the seed and the number of ranks. Under torch.distributed
    each rank gets its share, in equally many batches, provided that the process group exists when the
    queue is made. For torch's own arguments and samplers, use `loader_workers.DataLoader`.

    Args:
        dataset: Anything with `__len__` and `__getitem__`. With loader hosts it is only compared
            with theirs, and may be None.
        batch_size: Examples in each of this rank's batches.
        shuffle: Use a new order each epoch.
        sampler: In place of `shuffle`: `Mix`, `Replacement`, `Bootstrap`, `Shuffle`, `InOrder`, or a
            `loader_workers.Sampler` of your own. It orders the whole epoch, which the ranks then share.
        group: The process group whose ranks share the data, such as the data-parallel one. Default: all.
        seed: Seeds the order, and `random`, `numpy.random` and `torch` for each batch.
        loaders: How many processes to start (with 0, batches are built in this one), or the
            `tcp://HOST:PORT` addresses of loader hosts that serve this data set as `stream`.
        queue_size: The most batches asked for and not yet taken. Default: enough for the loaders.
        collate_fn: Turns a list of examples into a batch. Default: what torch's default gives. Loader
            hosts run their own, and one whose differs is refused.
        drop_last: Leave out the examples at an epoch's end that do not fill a batch on every rank.
        stream: Which of a loader host's streams this is.
        keys: The folder that `stoker keygen` made, for loader hosts beyond loopback.
        insecure: Connect beyond loopback without keys.
        timeout_seconds: The longest wait for a batch.
        device: Where the batches' tensors should be, such as "cuda". They are copied from page-locked
            memory without blocking, and are ready for the current stream. Default: the CPU.
        check_batches: Refuse a saved position or a loader host if the first batch comes out different.
            Give False after a deliberate change to the data or its code.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool = False,
        *,
        sampler: Sampler | None = None,
        group: "dist.ProcessGroup | None" = None,
        seed: int = 0,
        loaders: int | str | Sequence[str] = 2,
        queue_size: int | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        drop_last: bool = False,
        stream: str = "train",
        keys: str | os.PathLike[str] | None = None,
        insecure: bool = False,
        timeout_seconds: float = 600.0,
        device: torch.device | str | int | None = None,
        check_batches: bool = True,
        **unknown: Never,
    ) -> None:
        for name in unknown:
            raise TypeError(_not_an_argument(name))
        sampler = sampler_for_queue(sampler, shuffle)
        settings = settings_of(sampler)  # before it is used, since its attributes may change as it runs
        if batch_size < 1 or (isinstance(loaders, int) and loaders < 0):
            raise StokerError(
                f"batch_size must be at least 1 and loaders at least 0, not {batch_size} and {loaders}"
            )
        if queue_size is not None and not 1 <= queue_size <= MAX_PERMITS:
            raise StokerError(f"queue_size must be from 1 to {MAX_PERMITS}, not {queue_size}")
        workers, hosts = _split(loaders)
        self.dataset, self.batch_size = dataset, batch_size
        spec = DataSpec({stream: Stream(lambda: dataset, collate_fn)})
        self._made_before_group = group is None and not _is_distributed()
        world_rank, world_size = (dist.get_rank(), dist.get_world_size()) if _is_distributed() else (0, 1)
        self._rank, self._ranks = (world_rank, world_size) if group is None else _place_in(group)
        only_remote = dataset is None and bool(hosts)
        description = {} if only_remote else describe(stream, spec.streams[stream], dataset)
        with ExitStack() as stack:
            timeouts = Timeouts(wait_seconds=timeout_seconds, stall_seconds=timeout_seconds)
            secrets = Keys.read(Path(keys).expanduser(), "trainer") if keys else None
            self._feed = open_feed(
                stack,
                spec,
                timeouts,
                workers=workers,
                hosts=hosts,
                keys=secrets,
                insecure=insecure,
                rank=world_rank,
            )
            # Only now, so that the loaders are forked before this starts CUDA.
            self._copier = None if device is None else copier_for(device)
            self._feed.pin = self._copier.pin if self._copier else None
            # With no data here to build a batch from, only the function itself can be compared.
            collate = describe_collate(collate_fn) if only_remote and collate_fn else {}
            if not check_batches:
                collate = comparable({stream: collate})[stream]
            if only_remote:
                self._feed.expect({stream: collate} if collate else {})
                description = self._feed.describe()[stream]
            self._feed.expect({stream: comparable({stream: description})[stream] | collate})
            self._plan = SizePlan(
                description["parts"], sampler, derive(seed, stream), batch_size, drop_last, self._ranks
            )
            # These two are saved as `shuffle` alone, so that it and they load each other's states.
            self._sampling = None if type(sampler) in (Shuffle, InOrder) else self._record(settings)
            self._close = close_with(self, stack)
        self._identity = {
            "plan": self._plan.kind,
            "length": description["length"],
            "fingerprint": description["fingerprint"],
        }
        self._identity |= {"batch_size": batch_size, "shuffle": type(sampler) is Shuffle, "seed": seed}
        self._identity |= {"drop_last": bool(drop_last), "ranks": self._ranks}
        if self._sampling:
            self._identity |= {"sampler": type(sampler).__name__, "examples": self._plan.examples}
        self._stream, self._seed, self._queue_size = stream, seed, queue_size
        self._sharers = world_size if hosts else 1  # ranks that use the same loaders
        self._length = self._plan.batches_in(0) // self._ranks
        self._taken = 0  # this rank's batches before the next one, over all epochs
        self._begun = False  # a loop has taken a part of this epoch
        self._loop: object = None  # identifies the newest loop, the only one that may take batches
        self._queue: DeviceQueue | None = None
        self._checks, self._has_hosts = check_batches, bool(hosts)
        self._own_spec = None if only_remote else spec
        self._first = next(_permits(self._plan, self._plan.start(), stream, seed, 0, 1))
        self._digests: Mapping[str, str] | None = None  # of that batch; empty if it does not repeat
        self._hosts_checked, self._has_fingerprint = False, has_fingerprint(description)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, from 0."""
        return self._taken // self._length + (self._begun and self._loop is None)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        self._loop = object()
        return self._batches(self._loop)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch taken, as plain data. It is the same on every rank."""
        known = {"first_batch": dict(self._digests)} if self._digests else {}
        sampling = {"sampling": copy.deepcopy(self._sampling)} if self._sampling else {}
        return {**self._identity, **sampling, **known, "taken": self._taken}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `for` loop go on from a saved position.

        If the data has no `fingerprint`, the very first batch is read again, to see that it is the same.
        """
        saved = {
            key: value for key, value in state.items() if key not in ("taken", "first_batch", "sampling")
        }
        found = differences(self._identity, saved, "in this queue", "in the saved state")
        if found:
            raise StokerError(f"the saved position is in another sequence of batches: {'; '.join(found)}")
        if self._sampling and (changes := "; ".join(sampler_changes(self._sampling, state["sampling"]))):
            if self._checks:
                raise StokerError(f"{changes}. Change it back, or go on in the new order with {_CURE}")
            warnings.warn(f"{changes}, so this epoch may repeat or miss some examples", stacklevel=2)
        digests = state.get("first_batch") if self._checks else None
        if digests and self._has_fingerprint and not self._has_hosts:
            self._digests = self._digests or digests
        elif digests:
            self._compare(digests)
        self._loop = None
        self._seek(state["taken"])

    def close(self) -> None:
        """End the loaders. Batches that were taken stay valid."""
        self._seek(self._taken)
        self._close()

    def __enter__(self) -> "BatchQueue":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _batches(self, loop: object) -> Iterator[Any]:
        if self._begun and loop is self._loop:
            self._seek((self.epoch + 1) * self._length)
        end = (self.epoch + 1) * self._length
        try:
            while self._taken < end:
                if not self._close.alive:
                    raise StokerError("this BatchQueue is closed")
                if loop is not self._loop:
                    raise StokerError("a BatchQueue serves one loop at a time, and a newer one has begun")
                if self._made_before_group and _is_distributed():
                    self._made_before_group = False
                    _warn_of_unshared_data()
                queue = self._queue or self._start()
                try:
                    batch = queue.batch_of(queue.get())
                except BaseException:
                    self._queue = None  # it may be past a batch that was never delivered
                    queue.close()
                    raise
                self._taken += 1
                self._begun = self._taken < end
                yield batch
                del batch  # so that its slot is free while the next is awaited
        finally:
            if loop is self._loop:
                self._loop = None

    def _record(self, settings: Mapping[str, str]) -> dict[str, Any]:
        """What tells this sampler from another of its class. The order is left out if it does not repeat."""
        if (order := self._plan.order()) != self._plan.order():
            order = ""
            warnings.warn(
                "the sampler gave other ids when it was asked again, so ranks may take the same examples and "
                "a saved position will not be exact; draw only from its `seed`",
                stacklevel=3,
            )
        return {"settings": settings, "order": order}

    def _seek(self, taken: int) -> None:
        if self._queue:
            self._queue.close()
        self._taken, self._begun, self._queue = taken, False, None

    def _start(self) -> DeviceQueue:
        feed, stream, size, sharers = self._feed, self._stream, self._queue_size, self._sharers
        # A lone process that starts from the beginning hashes its first batch as it passes, at no cost.
        in_passing = self._digests is None and self._ranks == 1 and not self._taken and not self._has_hosts
        if not in_passing:
            self._check_hosts()
        feed.describe()
        cursor = self._plan.cursor_at(self._taken * self._ranks)
        permits = _permits(self._plan, cursor, stream, self._seed, self._rank, self._ranks)
        queue = DeviceQueue(
            feed,
            permits,
            lambda: size or feed.default_queue_size(stream, feed.loaders / sharers),
            self._copier,
        )
        if in_passing:
            self._hash_first_of(queue)
        self._queue = queue
        return queue

    def _hash_first_of(self, queue: DeviceQueue) -> None:
        try:
            queue.fill()
            queue.wait_for_next()
        except BaseException:
            queue.close()
            raise
        request = queue.requests[0]
        if request.answer and request.memory is not None:
            with suppress(nest.Malformed):
                self._digests = batch_digests(nest.unpack(request.answer.tree, request.memory))

    def _check_hosts(self) -> None:
        """Learn what the first batch is, and require it of every loader host."""
        if self._digests is None:
            self._digests = self._first_batch()
        if self._checks and self._digests and not self._hosts_checked:
            self._feed.require([KnownBatch(self._first, self._digests)], _CURE)
            self._hosts_checked = True

    def _first_batch(self) -> Mapping[str, str]:
        """Its digests, or none if it fails or does not repeat. The data set here comes before the hosts'."""
        if self._has_hosts and self._own_spec and self._checks:
            # It fails if it is a stand-in that has only a length.
            with suppress(StokerError), closing(InlineFeed(self._own_spec)) as here:
                known = here.known_batch(self._first)
                return known.digests if known else {}
        self._feed.describe()
        known = self._feed.known_batch(self._first, may_fail=True)  # the loop raises it, in its turn
        return known.digests if known else {}

    def _compare(self, saved: Mapping[str, str]) -> None:
        if saved == self._digests:
            return
        if not self._close.alive:
            raise StokerError("this BatchQueue is closed")
        now = self._first_batch()
        if now and (fields := differing_fields(now, saved)):
            raise StokerError(
                f"the saved position is in other data: the first batch now differs in {fields}. If you have "
                f"changed the data or its code on purpose, or moved to another processor, give {_CURE}"
            )
        self._digests = now


def _permits(
    plan: SizePlan, cursor: Cursor, stream: str, seed: int, rank: int, ranks: int
) -> Iterator[Permit]:
    while True:  # into the next epoch, so that it starts with a full queue
        planned, cursor = plan.take(cursor, ranks * max(1, _PLANNED_AT_ONCE // ranks))
        for batch in planned[rank::ranks]:
            yield Permit.of(stream, batch, seed)


def _not_an_argument(name: str) -> str:
    message = f"BatchQueue got an unexpected keyword argument {name!r}"
    if name not in _TORCH_ARGUMENTS:
        return message + suggest(name, inspect.signature(BatchQueue).parameters.keys() - {"unknown"})
    ours = _TORCH_ARGUMENTS[name] and f"give {_TORCH_ARGUMENTS[name]} in its place, or "
    return f"{message}; {ours}use loader_workers.DataLoader, which takes torch's arguments"


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def _place_in(group: Any) -> tuple[int, int]:
    """This process's rank in the group, and the group's size."""
    if isinstance(group, dist.ProcessGroup):
        return group.rank(), group.size()
    if _is_distributed() and group == dist.GroupMember.NON_GROUP_MEMBER:  # what `new_group` gives the others
        raise StokerError(f"rank {dist.get_rank()} is not a member of `group`; give each rank its own group")
    raise StokerError(
        f"group must be a process group, as from `new_group` or a mesh's `get_group`, not {group!r}"
    )


def _warn_of_unshared_data() -> None:
    if (ranks := dist.get_world_size()) > 1:
        warnings.warn(
            f"this BatchQueue was made before the process group, so all {ranks} ranks get the same data; "
            "make it after the group (under Lightning, in `train_dataloader`), "
            "or use loader_workers.DataLoader",
            stacklevel=3,
        )


def _split(loaders: int | str | Sequence[str]) -> tuple[int, Sequence[str]]:
    """The number of local loaders, and the addresses of loader hosts."""
    if isinstance(loaders, int):
        return loaders, []
    if not loaders:
        raise StokerError("loaders is an empty list; give a count, or at least one address")
    return 0, loaders.split(",") if isinstance(loaders, str) else loaders
