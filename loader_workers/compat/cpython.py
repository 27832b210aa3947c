"""The private parts of Python's standard library that loaders use."""

import copy
import multiprocessing
import multiprocessing.util
import threading
from collections.abc import Callable, Iterable
from typing import Any


def run_as_multiprocessing_child(name: str, work: Callable[[], object]) -> None:
    """Run `work` in this process, which has just been forked, as `Process.start` would in its own fork.

    That resets the queues and locks of `multiprocessing`, and gives each `Manager` proxy a connection of its
    own. `Process.start` itself refuses to work in a daemon.
    """
    multiprocessing.Process(target=work, name=name, daemon=False)._bootstrap()  # type: ignore[attr-defined]


def finish_as_multiprocessing_child() -> None:
    """Send what this process has put in a `multiprocessing` queue, and wait for its children."""
    multiprocessing.util._exit_function()  # type: ignore[attr-defined]


def before_threads_are_joined(callback: Callable[[], object]) -> None:
    """Like `atexit.register`, whose callbacks run only after Python has waited for the threads of a pool."""
    threading._register_atexit(callback)  # type: ignore[attr-defined]


def deepcopy_sharing(value: Any, kinds: Iterable[type], objects: Iterable[Any]) -> Any:
    """A deep copy that shares with the original these objects, and all objects of these types."""
    rules = copy._deepcopy_dispatch  # type: ignore[attr-defined]
    added = {kind: lambda one, _: one for kind in kinds if kind not in rules}
    rules.update(added)
    try:
        return copy.deepcopy(value, {id(one): one for one in objects})
    finally:
        for kind in added:
            del rules[kind]
