"""Builds the examples that a cache will keep, and refuses a data set whose examples are random."""

import os
import threading
import time
from collections import Counter
from typing import Any

import numpy as np

from loader_workers import context
from loader_workers.cache import records
from loader_workers.errors import StokerError
from loader_workers.randomness.generators import GLOBALS, Generators
from loader_workers.randomness.global_rng import Watch

_MAX_FALSE_ALARMS = 32
"""After so many, a generator is ignored, or every example would be built twice."""
_WATCH_SECONDS = 0.1


class NotCacheable(StokerError):
    """`Cached` refuses the data set as a whole, and not one bad example."""


class Originals:
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self._false_alarms = Counter[str]()
        self._process, self._own = 0, Generators()

    def record(self, index: int) -> np.ndarray:
        """A draw counts only if it comes again. An import or a retry's jitter may have made the first."""
        record, drawn = self._watched(index)
        if suspects := [name for name in drawn if self._false_alarms[name] < _MAX_FALSE_ALARMS]:
            ours_alone = _globals_that_no_other_thread_uses() if GLOBALS.keys() & suspects else set()
            again, drawn = self._watched(index)
            # A draw that leaves the example as it is still moves a global generator for the transform.
            differs = not np.array_equal(record, again)
            if guilty := [name for name in suspects if name in drawn and (differs or name in ours_alone)]:
                raise NotCacheable(
                    f"Cached refuses the data set {type(self.dataset).__name__}, which draws from "
                    f"{' and '.join(guilty)}: every epoch would repeat the first one's draws for example "
                    f"{index}. Move its random steps to Cached's transform="
                )
            self._false_alarms.update(suspects)
        return record

    def _watched(self, index: int) -> tuple[np.ndarray, list[str]]:
        """The record, and the names of the generators that have changed."""
        if self._process != os.getpid():  # `worker_init_fn` may have given the data set new generators
            self._process, self._own = os.getpid(), Generators.held_by(self.dataset, None)
        watch, own = Watch(), self._own.fingerprints()
        token = context.active.set(None)
        try:
            example = self.dataset[index]
        finally:
            context.active.reset(token)
        if (drawn := watch.changed()) and _is_main_thread():
            watch.undo()  # a hit would not have drawn
        try:
            return records.encode(example), drawn + self._own.changed_since(own)
        except StokerError as error:
            name = type(self.dataset).__name__
            raise NotCacheable(f"Cached cannot hold example {index} of {name}: {error}") from None


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _globals_that_no_other_thread_uses() -> set[str]:
    if not _is_main_thread():
        return set()
    watch = Watch()
    if threading.active_count() > 1:
        time.sleep(_WATCH_SECONDS)
    return GLOBALS.keys() - watch.changed()
