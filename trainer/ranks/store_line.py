"""A connection to torchrun's store whose calls give up."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

import torch.distributed as dist

_ANSWER_SECONDS = 5.0
_Result = TypeVar("_Result")


class StoreSilent(RuntimeError):
    """The store may yet answer. Any other RuntimeError of a store means that it is gone."""


class StoreLine:
    """Has the methods of a `dist.Store`, and runs them in a thread of its own.

    torch's own timeout does not bound a call to a machine that has lost power, which blocks for many minutes.
    """

    def __init__(self, store: dist.Store) -> None:
        self._store = store
        self._calls = SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]()
        self._unanswered: Future[Any] | None = None
        self._failure: Exception | None = None
        threading.Thread(target=self._serve, name="stoker-store", daemon=True).start()

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *arguments: self.call(partial(getattr(self._store, method), *arguments))

    def call(self, work: Callable[[], _Result]) -> _Result:
        """`work` may use other prefixes of the same connection."""
        if isinstance(self._store, dist.HashStore):  # a lone rank's, which is in this process
            return work()
        if self._failure:  # torch would print a stack trace for each further call
            raise self._failure
        if not self._unanswered or self._unanswered.done():
            self._calls.put((work, answer := Future[_Result]()))
            try:
                return answer.result(_ANSWER_SECONDS)
            except TimeoutError:
                self._unanswered = answer
            except dist.DistNetworkError as error:
                self._failure = error
                raise
        raise StoreSilent("it does not answer")

    def close(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        for work, answer in iter(self._calls.get, None):
            try:
                answer.set_result(work())
            except Exception as error:
                answer.set_exception(error)
