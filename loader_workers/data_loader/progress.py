"""Where a `DataLoader` is in its epochs: beginning one, saving the position, and getting back to it."""

import inspect
import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils import data

from loader_workers import migrations
from loader_workers.compat import accelerate
from loader_workers.compat.lightning import MAX_UNTRAINED, lightning_save
from loader_workers.compat.worker_seeders import is_frameworks_seeder
from loader_workers.data_loader.epoch import Epoch, EpochPosition
from loader_workers.data_loader.samplers import Samplers, Snapshots, decode, encode
from loader_workers.data_loader.stream_progress import epoch_of, loop_of, why_not_provable, why_not_resumable
from loader_workers.errors import StokerError, differences
from loader_workers.plan.seeds import derive
from loader_workers.randomness.generators import GLOBALS, Generators
from loader_workers.streams.loop import Loop, rank_and_count
from loader_workers.streams.place import NOWHERE, StreamPosition, saved_places
from loader_workers.streams.worker_stream import WHY_STREAMS_DIFFER

FORMAT = 1
_SEEDING = 2
"""The version of the rules for seeds. Under version 1, seeds from `worker_init_fn` and the epoch's number
count neither for a batch's draws nor for the order of `Shards`."""
_POSITION = [one.name for one in fields(EpochPosition)]
_CURE = "To go on regardless, give the DataLoader check_batches=False"


class LoaderProgress:
    """A loader and its iterators share this. It refers to neither, so dropping them ends the workers."""

    def __init__(self, loader: data.DataLoader) -> None:
        self.position: EpochPosition | None = None
        """Of the newest iterator."""
        self.worker_states: dict[int, bytes] = {}
        """Of the data set's own generators, after the last batch that was taken from each worker."""
        self.earlier_states: deque[dict[int, bytes]] = deque(maxlen=MAX_UNTRAINED)
        """`worker_states` as it was before each of the last batches."""
        self.stream = StreamPosition(-1, [])
        """Of the newest iterator, if the data set is an `IterableDataset`."""
        self._dataset_epoch: int | None = None
        self.loaded: dict[str, Any] | None = None
        """A state that the next iterator starts from."""
        self._snapshots = Snapshots(Samplers(loader))
        self._foreign, self._unshared = False, set[str]()
        self._seeding = _SEEDING
        self.first_epoch = 0
        """The number of the first loop's epoch, unless a state is loaded."""
        self._unused: tuple[dict[str, Any], str, int] | None = None
        """The state that the newest iterator started from, and the generators and `taken` at that time."""

    def keeps_worker_seeds(self, loader: data.DataLoader) -> bool:
        """Whether global generators that `worker_init_fn` has seeded go on from there, as under torch."""
        return self._seeding > 1 and not is_frameworks_seeder(loader.worker_init_fn)

    def reload_if_unused(self, loader: data.DataLoader) -> bool:
        """Load the last loaded state again if its iterator gave no batch. Returns whether that was so."""
        unused, self._unused, position = self._unused, None, self.position
        if not unused or not position or position.finished:
            return False
        loaded, generators, taken = unused
        if position.taken + len(position.taken_early) > taken:
            return False
        self._restore(Samplers(loader), generators)
        self._start_from(loader, loaded)
        return True

    def begin(self, loader: data.DataLoader, workers_persist: bool = False) -> Epoch:
        """Use the sampler and the generators just as torch's iterator does, unless an epoch is resumed."""
        samplers, loaded = Samplers(loader), self.loaded
        if loaded:
            taken = 0 if loaded["finished"] else loaded["taken"] + len(loaded["taken_early"])
            self._unused = loaded, self._snapshots.of_generators(samplers), taken
        if loaded and not loaded["finished"]:
            epoch, keeps_states = self._resume(loader, samplers, loaded), True
        else:
            if loaded:
                workers_persist = loaded["persistent"] and loader.persistent_workers
            epoch = self._begin_anew(loader, samplers, workers_persist)
            keeps_states = workers_persist or bool(loaded and not loader.num_workers)  # no new workers start
        if loader._is_iterable():  # type: ignore[attr-defined]
            self._begin_stream(loader, epoch.position, keeps_states or not loader.num_workers)
            keeps_states = False
        self.position, self.loaded = epoch.position, None
        self.worker_states = dict(self.worker_states) if keeps_states else {}
        self.earlier_states.clear()
        return epoch

    def give_up_places(self, loader: Any, saved: dict[str, Any]) -> None:
        """The stream did not repeat itself. Get ready to begin the loaded epoch without the saved places."""
        self.loaded = saved
        _refuse(
            loader,
            "the IterableDataset does not give the saved batches again, so rows may be repeated and missed "
            f"once {saved['taken']} batches are skipped. {WHY_STREAMS_DIFFER}",
        )
        self.loaded = saved | {"stream": saved["stream"] | {"places": []}}

    def follow(self) -> EpochPosition:
        """Begin an epoch that torch's own iterator runs."""
        self.position = EpochPosition(0, 0, self.position.epoch + 1 if self.position else 0)
        self.loaded, self.worker_states = None, {}
        return self.position

    def save(self, loader: data.DataLoader) -> dict[str, Any]:
        if self.loaded:
            return dict(self.loaded)
        position = self.position or EpochPosition(0, 0, -1, finished=True)
        lightning, worker_states = lightning_save(), self.worker_states
        if lightning and lightning.ends_epoch:
            position = replace(position, finished=True)
        elif lightning and lightning.untrained:
            position = replace(position, taken=max(0, position.taken - lightning.untrained), finished=False)
            if self.earlier_states:
                worker_states = self.earlier_states[-min(lightning.untrained, len(self.earlier_states))]
        samplers, (rank, ranks) = Samplers(loader), rank_and_count()
        if position.finished:
            position = EpochPosition(position.base_seed, position.repeats, position.epoch, finished=True)
            now = self._snapshots.take(samplers, with_globals=False, with_containers=ranks == 1)
        else:
            now = self._snapshots.of_generators(samplers)
            if not position.before_first:  # with no workers, the sampler starts only with the first batch
                has_keys = not isinstance(loader.dataset, data.IterableDataset)
                first = self._snapshots.take(samplers, with_globals=has_keys, with_containers=ranks == 1)
                position = replace(position, before_first=first)
        return {
            "format": FORMAT,
            "seeding": self._seeding,
            **_identity(loader),
            **{name: getattr(position, name) for name in _POSITION},
            "taken_early": list(position.taken_early),
            "now": now,
            "rank": rank,
            "ranks": ranks,
            "origins": self._snapshots.origins(),
            "workers": loader.num_workers,
            "persistent": bool(loader.persistent_workers and self.position),
            "worker_states": {str(worker): encode(state) for worker, state in worker_states.items()},
            "stream": self._save_stream(loader, position),
        }

    def load(self, loader: Any, state: Mapping[str, Any]) -> None:
        if state.get("format") != FORMAT or not state.keys() >= {*_POSITION, "now"}:
            raise StokerError(
                f"this state has the format {state['format']}, and this Stoker reads only {FORMAT}"
                if "now" in state and "format" in state
                else f"this is not a state of loader_workers.DataLoader; it has the keys {list(state)}"
            )
        loaded, (rank, ranks) = migrations.data_loader_state(state), rank_and_count()
        foreign, seeding = loaded["rank"] != rank, loaded["seeding"]
        if not loaded["finished"]:
            identity = _identity(loader)
            if foreign:  # the rank that saved it compares the keys instead
                identity["ranks"] = ranks
            saved = {key: loaded[key] for key in identity}
            if found := differences(identity, saved, "in this loader", "in the saved state"):
                _refuse(loader, f"the saved position is in other batches: {'; '.join(found)}")
                loaded["checksum"] = None
            if loader._is_iterable() or loader._is_pipe():
                loaded = _checked_stream_state(loader, loaded, seeding > 1)
        self._foreign, self._seeding, self._unused = foreign, seeding, None
        origins = self._snapshots.origins() if self._foreign else {}
        self._unshared = {
            path for path, origin in origins.items() if loaded["origins"].get(path, origin) != origin
        }
        samplers = Samplers(loader)
        if accelerate.shares_samplers_generator(samplers.parts):
            self._unshared &= {*GLOBALS, "generator"}
        self._restore(samplers, loaded["now"])
        self._start_from(loader, loaded)
        if loaded["worker_states"] and not self.worker_states and not loaded["finished"]:
            _warn(
                "the data set's own random generators, and seeds from worker_init_fn, resume only on the "
                f"same rank and with num_workers={loaded['workers']}; the draws will not be those of an "
                "unbroken run"
            )

    def _start_from(self, loader: data.DataLoader, loaded: dict[str, Any]) -> None:
        usable = loaded["workers"] == loader.num_workers and not self._foreign
        states = loaded["worker_states"] if usable else {}
        self.worker_states = {int(worker): decode(text) for worker, text in states.items()}
        self.position = EpochPosition(loaded["base_seed"], loaded["repeats"], loaded["epoch"], finished=True)
        self.loaded = loaded

    def _save_stream(self, loader: Any, position: EpochPosition) -> dict[str, Any] | None:
        if not self.stream.places or (
            position.finished and loader.num_workers and not loader.persistent_workers
        ):
            return None
        saved = self.stream.save(None if position.finished else position.taken)
        epochs = {"dataset_epoch": self._dataset_epoch, "set_epochs": Loop.load(self.stream.loop).set_epochs}
        return saved and saved | epochs | {"globals": {} if loader.num_workers else GLOBALS.fingerprints()}

    def _begin_stream(self, loader: Any, position: EpochPosition, keeps_places: bool) -> None:
        loaded, count = self.loaded, max(loader.num_workers, 1)
        saved = loaded["stream"] if loaded else None
        loop = loop_of(loader, position, reshuffles=self._seeding > 1)
        places = [] if loaded else self.stream.places
        if (
            loaded
            and saved
            and saved["places"]
            and not self._foreign
            and loaded["workers"] == loader.num_workers
        ):
            places = saved_places(saved, loaded["epoch"] if loaded["finished"] else None)
        # Ranks that have no process group are told apart only here.
        is_own = all(Loop.load(place.loop).rank == loop.rank for place in places if place.loop)
        has_places = keeps_places and len(places) == count and is_own
        self.stream = StreamPosition(position.epoch, places if has_places else [NOWHERE] * count)
        if loaded and saved and not loaded["finished"]:
            if saved["dataset_epoch"] not in (None, epoch_of(loader.dataset)):
                loader.dataset.set_epoch(saved["dataset_epoch"])
            loop = loop._replace(set_epochs=saved["set_epochs"])
            if has_places:
                self.stream = StreamPosition(position.epoch, places, position.taken, saved["turn"])
            else:
                self.stream.to_skip, position.taken = position.taken, 0
            if self._foreign and self._seeds_workers_apart(loader):  # or all ranks might read the same rows
                position.base_seed = _draw_base_seed(loader)
        self.stream.loop, self._dataset_epoch = loop.dump(), epoch_of(loader.dataset)

    def _begin_anew(self, loader: data.DataLoader, samplers: Samplers, workers_persist: bool) -> Epoch:
        before = self.position
        position = EpochPosition(0, 0, before.epoch + 1 if before else self.first_epoch)
        if workers_persist and before:
            position.base_seed, position.repeats = before.base_seed, before.repeats + 1
            keys = self._iterate(samplers, position)
        else:
            keys = self._iterate(samplers, position)
            position.base_seed = _draw_base_seed(loader)
            if loader.num_workers:  # torch asks for the keys a second time once its workers have started
                keys = self._iterate(samplers, position)
        seed = accelerate.seed_and_epoch(samplers.parts) or (position.base_seed, position.repeats)
        position.seed, position.skipped = derive(*seed), accelerate.skipped_batches(samplers.parts)
        return self._epoch(loader, samplers, position, keys)

    def _epoch(self, loader: Any, samplers: Samplers, position: EpochPosition, keys: Iterator[Any]) -> Epoch:
        by_rank = self._seeding > 1 and is_frameworks_seeder(loader.worker_init_fn)
        snapshot = partial(_snapshot, self._snapshots, samplers)
        return Epoch(position, keys, snapshot, rank_and_count()[0] if by_rank else 0)

    def _iterate(self, samplers: Samplers, position: EpochPosition) -> Iterator[Any]:
        if not inspect.isgeneratorfunction(getattr(samplers.outermost, "__iter__", None)):
            position.before_iter = _snapshot(self._snapshots, samplers)
        return iter(samplers.outermost)

    def _resume(self, loader: data.DataLoader, samplers: Samplers, saved: Mapping[str, Any]) -> Epoch:
        """Draw the epoch's keys again, as far as they had been drawn. No example is read."""
        generators = samplers.generators().with_globals()
        current = generators.states()
        at_start = {path: one for path, one in generators.fingerprints().items() if path in self._unshared}
        drawn = saved["drawn"] + saved["exhausted"]
        is_stream = isinstance(loader.dataset, data.IterableDataset)
        position = EpochPosition(**{name: saved[name] for name in _POSITION})
        position = replace(
            position, drawn=0, exhausted=False, checksum=0, taken_early=list(position.taken_early)
        )
        try:
            self._restore(samplers, position.before_iter)
            epoch = self._epoch(loader, samplers, position, iter(samplers.outermost))
            self._restore(samplers, position.before_first)
            position.before_first = ""  # it is taken again
            still_drawing = _replay(epoch, drawn) if drawn or is_stream else _draw_first(epoch, generators)
            used = generators.changed_since(at_start)
            for path in *still_drawing, *used:
                current.pop(path, None)
        finally:
            generators.restore(current)
        if is_stream:
            return epoch
        if self._foreign:
            self._check_seeds(loader, saved, used)
        elif drawn and saved["checksum"] not in (None, position.checksum):
            _refuse(
                loader,
                "the sampler does not give the saved epoch's keys again, so examples would be repeated and "
                "missed. It must be the same sampler, on as many ranks, and its order must follow from its "
                "attributes or from a generator that training does not draw from meanwhile",
            )
        return epoch

    def _restore(self, samplers: Samplers, snapshot: str) -> None:
        self._snapshots.restore(samplers, snapshot, self._unshared, self._foreign)

    def _seeds_workers_apart(self, loader: data.DataLoader) -> bool:
        """Whether this rank draws its workers' seeds from another seed than the rank that saved did."""
        return ("torch" if loader.generator is None else "generator") in self._unshared

    def _check_seeds(self, loader: data.DataLoader, saved: Mapping[str, Any], used: list[str]) -> None:
        """`used` names the generators that the sampler draws from, and that the saving rank seeded apart."""
        rank = rank_and_count()[0]
        cause = f"rank {rank} has the state of rank {saved['rank']}, which was seeded differently"
        cure = "Seed the ranks alike, or have each save its own state"
        if used and saved["taken"]:
            _refuse(loader, f"{cause}, so its order changes, and examples are repeated and missed. {cure}")
        elif self._seeds_workers_apart(loader):
            _warn(f"{cause}, so this epoch's random draws will not be those of an unbroken run. {cure}")


def _checked_stream_state(loader: Any, saved: dict[str, Any], reshuffles: bool) -> dict[str, Any]:
    """The state to go on from, in the middle of a stream's epoch."""
    taken = saved["taken"]
    if cause := why_not_resumable(loader, saved):
        if taken:
            _refuse(loader, f"{cause}, so this epoch starts again from its first batch, not after {taken}")
        return saved | {"finished": True, "stream": None}
    if taken and (cause := why_not_provable(loader, saved, reshuffles)):
        _refuse(loader, f"{cause}. Skipping {taken} batches is right only if the stream repeats itself")
    return saved


def _draw_base_seed(loader: data.DataLoader) -> int:
    return int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))


def _replay(epoch: Epoch, count: int) -> list[str]:
    """Returns the global generators that the sampler went on drawing from after its first keys."""
    position, after_first = epoch.position, {}
    for number in range(count):
        if (work := epoch.draw()) is None:
            break
        if number >= position.taken and number not in position.taken_early:
            epoch.waiting.append(work._replace(keys=_own_copy(work.keys)))
        if not number:
            after_first = GLOBALS.fingerprints()
    return GLOBALS.changed_since(after_first)


def _draw_first(epoch: Epoch, generators: Generators) -> list[str]:
    """For a state from before the first keys. Returns the generators that the sampler draws those from."""
    before = generators.fingerprints()
    _replay(epoch, 1)
    return generators.changed_since(before)


def _own_copy(keys: Any) -> Any:
    """A sampler may fill the same list or array again."""
    if isinstance(keys, torch.Tensor):
        return keys.clone()
    return keys.copy() if type(keys) in (list, np.ndarray) else keys


def _snapshot(snapshots: Snapshots, samplers: Samplers) -> str:
    return snapshots.take(samplers, with_globals=True, with_containers=rank_and_count()[1] == 1)


def _identity(loader: data.DataLoader) -> dict[str, Any]:
    sized = hasattr(loader.dataset, "__len__") and not isinstance(loader.dataset, data.IterableDataset)
    return {"length": len(loader.dataset) if sized else None, "batch_size": loader.batch_size}  # type: ignore[arg-type]


def _refuse(loader: Any, message: str) -> None:
    if loader._options.check_batches:
        raise StokerError(f"{message}. {_CURE}")
    _warn(message)


def _warn(message: str) -> None:
    warnings.warn(f"DataLoader: {message}", stacklevel=2)
