"""The iterators whose batches come from loader processes, through the bounded queue."""

import os
from typing import Any

from loader_workers.client.ordered_queue import OrderedQueue
from loader_workers.client.worker_feed import WorkerFeed
from loader_workers.data_loader.delivery import raise_error
from loader_workers.data_loader.feeds import OpenFeed
from loader_workers.data_loader.iterators import BaseIterator
from loader_workers.data_loader.permits import KeyPermits
from loader_workers.errors import WorkerError
from loader_workers.fleet.peers import Request
from loader_workers.protocol.pickled import copy_small_tensors


class QueueIterator(BaseIterator):
    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._persistent, self._in_order = loader.persistent_workers, loader.in_order
        self._from_hosts = bool(loader._options.hosts)
        self._process, self._interrupted = os.getpid(), False
        self._epoch = loader._progress.begin(loader)
        self._open = OpenFeed(loader, self._epoch.position.base_seed, owner=self)
        try:
            self._restore_workers(loader)
            self._start(loader)
        except BaseException:
            self._shutdown_workers()
            raise

    def is_usable(self) -> bool:
        return self._open.is_open() and not self._interrupted and os.getpid() == self._process

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self._interrupted = True  # unless this returns
        if isinstance(self._open.feed, WorkerFeed):
            # The workers finish what a `break` left behind, and draw from the data set's generators for it.
            for request in self._queue.requests:
                self._open.wait([request], in_order=True)
            self._note_workers(loader)
        self._queue.close()
        self._epoch = loader._progress.begin(loader, workers_persist=True)
        self._start(loader)
        self._interrupted = False

    def _next(self) -> Any:
        if self._interrupted or os.getpid() != self._process:
            cause = "interrupted" if self._interrupted else "made in another process"
            raise WorkerError(
                f"this iterator was {cause}; to go on from its last batch, call "
                "loader.load_state_dict(loader.state_dict()) and begin a new loop"
            )
        try:
            return self._take()
        except (KeyboardInterrupt, SystemExit):  # a message may have been read and lost
            self._interrupted = True
            raise

    def _take(self) -> Any:
        raise NotImplementedError

    def _shutdown_workers(self) -> None:
        """Programs call this on torch's iterator too."""
        if hasattr(self, "_queue"):
            self._queue.close()
        self._open.close()

    def _start(self, loader: Any) -> None:
        self._queue = self._make_queue(loader)
        self._open.start(self._queue)

    def _restore_workers(self, loader: Any) -> None:
        """Have new workers go on from the loader's position."""
        raise NotImplementedError

    def _note_workers(self, loader: Any) -> None:
        """Bring the loader's position up to what persistent workers have built."""
        raise NotImplementedError

    def _make_queue(self, loader: Any) -> OrderedQueue:
        raise NotImplementedError

    def _wait(self) -> Request:
        """Wait for a batch, and return its request, which is then the first in the queue."""
        requests = self._queue.requests
        if not requests:
            if not self._open.is_open():
                raise StopIteration
            self._queue.fill()
        if not requests:
            self._epoch.position.finished = True
            if not self._persistent:
                self._shutdown_workers()
            raise StopIteration
        if requests[0].answer is None:
            self._open.wait(requests, self._in_order)
            if requests[0].answer is None:
                first = next(request for request in requests if request.answer)
                requests.remove(first)
                requests.appendleft(first)
        return requests[0]

    def _deliver(self, request: Request) -> Any:
        answer = request.answer
        assert answer is not None
        if answer.outcome == "error":
            raise_error(answer, self._open.worker_of(request))
        self._open.experience.note(answer)
        batch = self._queue.batch_of(request)
        return copy_small_tensors(batch, answer.size) if self._from_hosts and not self._open.copier else batch


class MapIterator(QueueIterator):
    def _restore_workers(self, loader: Any) -> None:
        if isinstance(self._open.feed, WorkerFeed):
            self._open.feed.restore(loader._progress.worker_states)

    def _note_workers(self, loader: Any) -> None:
        assert isinstance(self._open.feed, WorkerFeed)
        loader._progress.worker_states = self._open.feed.states()

    def _make_queue(self, loader: Any) -> OrderedQueue:
        self._states, self._earlier_states = loader._progress.worker_states, loader._progress.earlier_states
        self._handled: list[int] = []
        permits = KeyPermits(loader, self._epoch, self._open.feed, self._states)
        queue = OrderedQueue(self._open.feed, permits, permits.queue_size, self._open.copier)
        permits.requests = queue.requests
        return queue

    def _take(self) -> Any:
        self._handled.append(self._wait().permit.number)
        request = self._queue.get()
        batch, answer = self._deliver(request), request.answer
        if answer and answer.worker_state and (worker := self._open.worker_of(request)) is not None:
            self._earlier_states.append(dict(self._states))
            self._states[worker] = answer.worker_state
        self._epoch.position.take(self._handled)
        return batch
