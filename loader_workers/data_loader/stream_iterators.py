"""The iterators of an `IterableDataset`, and how they get back to a saved position."""

import warnings
from contextlib import suppress
from typing import Any

from loader_workers.client.ordered_queue import OrderedQueue
from loader_workers.client.worker_feed import StreamFeed
from loader_workers.compat.torch_data import is_batched, reported_length
from loader_workers.data_loader.delivery import copier_of
from loader_workers.data_loader.iterators import BaseIterator
from loader_workers.data_loader.permits import StreamPermits
from loader_workers.data_loader.queue_iterators import QueueIterator
from loader_workers.errors import NotRepeated, WorkerError
from loader_workers.randomness.generators import GLOBALS
from loader_workers.streams.worker_stream import WayBack, WorkerStream


def iterate_stream(loader: Any) -> BaseIterator:
    """From the position that was loaded, if there is one."""
    kind = StreamIterator if loader.num_workers else InProcessStreamIterator
    progress, loaded = loader._progress, loader._progress.loaded
    iterator = None
    with suppress(NotRepeated):
        iterator = kind(loader)
    if iterator is None:
        progress.give_up_places(loader, loaded)
        iterator = kind(loader)
    for _ in range(progress.stream.to_skip):
        try:
            next(iterator)
        except (StopIteration, WorkerError):  # the loop meets it again
            break
        except Exception:
            continue
    return iterator


class StreamIterator(QueueIterator):
    """Each worker reads its own copy, and they take turns until all have ended."""

    _feed: StreamFeed

    def _restore_workers(self, loader: Any) -> None:
        assert isinstance(self._open.feed, StreamFeed)
        self._feed, stream = self._open.feed, loader._progress.stream
        self._feed.restore_places(stream.places)
        self._feed.replay([worker for worker, asked in enumerate(stream.asked) if asked])

    def _note_workers(self, loader: Any) -> None:
        loader._progress.stream.places = self._feed.places()

    def _make_queue(self, loader: Any) -> OrderedQueue:
        self._stream = loader._progress.stream
        self._reported_length = reported_length(loader)
        permits = StreamPermits(loader, self._stream, self._feed)
        queue = OrderedQueue(self._feed, permits, permits.queue_size, self._open.copier)
        permits.requests = queue.requests
        return queue

    def _take(self) -> Any:
        stream, position = self._stream, self._epoch.position
        while True:
            request = self._wait()
            worker = self._open.worker_of(request)
            assert request.answer is not None and worker is not None
            if request.answer.worker_state:
                stream.places[worker] = stream.places[worker].after(request.answer.worker_state)
            self._queue.get()
            if not request.permit.number and (doubt := stream.places[worker].doubt):
                warnings.warn(f"DataLoader: {doubt}", stacklevel=4)
            if not stream.has_ended(worker):
                break
        batch = self._deliver(request)
        position.taken += 1
        stream.mark(position.taken, turn=worker + 1)
        _check_length(self._reported_length, position.taken)
        return batch


class InProcessStreamIterator(BaseIterator):
    """With `num_workers=0`. As under torch, the stream draws from the program's own global generators."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        loaded = loader._progress.loaded
        self._copier = copier_of(loader)
        self._position = loader._progress.begin(loader).position
        self._stream = stream = loader._progress.stream
        self._reported_length = reported_length(loader)
        size = loader.batch_size if is_batched(loader) else None
        self._reader = WorkerStream(
            loader.dataset, loader.collate_fn, size, loader.drop_last, persistent=True
        )
        self._borrowed: tuple[dict[str, Any], dict[str, int]] | None = None
        self._reader.place = place = stream.places[0]
        if stream.asked[0]:
            self._resume(loaded["stream"]["globals"])
            return
        if loaded and place.epoch == stream.epoch:  # the state is from before the first batch
            self._borrow_generators(place.start)
        elif loaded:
            self._reader.generators.load(place.end, leave=GLOBALS)
        self._reader.begin(self._position.epoch, stream.loop)
        self._reader.open()
        stream.places[0] = self._reader.place
        stream.mark(0, turn=0)

    def _next(self) -> Any:
        position = self._position
        try:
            batch = self._reader.read()
        except StopIteration:
            position.finished = True
            raise
        finally:
            self._stream.places[0] = self._reader.place
            self._return_generators()
        if self._copier:
            batch = self._copier.copy(batch, 0)
        position.taken += 1
        self._stream.mark(position.taken, turn=0)
        _check_length(self._reported_length, position.taken)
        return batch

    def _borrow_generators(self, states: bytes) -> None:
        """Lend the global generators to the first batch, with the states that the saved epoch began with."""
        programs = GLOBALS.states()
        self._reader.generators.load(states)
        self._borrowed = programs, GLOBALS.fingerprints()

    def _return_generators(self) -> None:
        """The program gets back each global generator that the first batch has not drawn from."""
        if self._borrowed:
            (programs, as_lent), self._borrowed = self._borrowed, None
            GLOBALS.restore(programs, leave=GLOBALS.changed_since(as_lent))

    def _resume(self, when_saved: dict[str, int]) -> None:
        """A global generator is left where the replay took it only if the stream draws from it."""
        reader, place = self._reader, self._reader.place
        before, own = GLOBALS.states(), GLOBALS.fingerprints()
        after_first: dict[str, int] = {}
        reader.after_replayed = lambda: None if after_first else after_first.update(GLOBALS.fingerprints())
        # This copy of the data set cannot be made anew. If it counts its epochs, each try moves it one on.
        ways = [WayBack.SHORTCUT] * bool(place.shortcut) + [WayBack.THIS_EPOCH] * (1 + len(place.earlier))
        try:
            reader.generators.load(place.start)
            at_start = GLOBALS.fingerprints()
            for way in ways:
                after_first.clear()
                if reader.go_to(place._replace(earlier=()), way):
                    break
                if way is WayBack.THIS_EPOCH and reader.place.first == place.first:
                    raise NotRepeated
            else:
                raise NotRepeated
            reader.place = place
            for name, now in GLOBALS.fingerprints().items():
                is_alone = now == when_saved[name]  # nothing but the stream had drawn from it
                # One batch cannot show whether the stream draws only as it starts.
                may_go_on = place.number == 1 and own[name] != when_saved[name]
                if now != after_first[name] or (now != at_start[name] and (is_alone or may_go_on)):
                    del before[name]
        finally:
            GLOBALS.restore(before)


def _check_length(reported: int | None, taken: int) -> None:
    if reported is not None and taken > reported:
        warnings.warn(
            f"Length of IterableDataset was reported to be {reported} (when accessing len(dataloader)), but "
            f"{taken} batches have come. Does each worker read only its share, as "
            "torch.utils.data.get_worker_info() gives it?",
            stacklevel=4,
        )
