"""Makes start-up's requests in a short-lived child, since some libraries break in a fork after any use."""

import os
import pickle
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

from loader_workers.errors import StokerError
from loader_workers.server import processes
from loader_workers.store.base import Store

_Result = TypeVar("_Result")


def at_start(stores: Iterable[Store], work: Callable[[], _Result]) -> _Result:
    """Run `work`, which uses these stores, and return its result. The result must be plain data."""
    apart = [store for store in stores if store.starts_in_a_child]
    if not apart:
        return work()
    reading, writing = os.pipe()

    def answer() -> None:
        result: _Result | StokerError
        try:
            for store in apart:
                store.prepare_child()
            result = work()
        except StokerError as error:
            result = error
        with open(writing, "wb") as pipe:
            pickle.dump(result, pipe)

    with open(reading, "rb") as pipe:
        try:
            child = processes.fork_worker("stoker-lister", answer)
        finally:
            os.close(writing)
        try:
            result = pickle.load(pipe)
        except (EOFError, pickle.UnpicklingError):
            result = StokerError(f"the process that opens {apart[0].show(apart[0].origin)} died")
        finally:
            with suppress(ProcessLookupError, ChildProcessError):  # the user's program may have reaped it
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
    if isinstance(result, StokerError):
        raise result
    return result
