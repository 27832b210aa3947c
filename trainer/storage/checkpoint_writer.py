"""Copies a run's state, and writes it to the `checkpoints` folder in the background."""

import logging
import threading
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from trainer.storage.checkpoint import Snapshot
from trainer.storage.checkpoint_folder import CheckpointFolder

log = logging.getLogger("stoker")


class CheckpointWriter:
    def __init__(self, folder: CheckpointFolder) -> None:
        self.folder = folder
        self._snapshot = Snapshot()
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None
        self._held: Mapping[str, Any] | None = None  # the metadata of a snapshot that has not been written
        self._failing = threading.Lock()

    def reserve(self, parts: Mapping[str, Any]) -> None:
        """Before the first copy, allocate the memory for such parts in the background."""
        self._start(self._snapshot.reserve, Snapshot.sizes(parts))

    def hold(self, parts: Mapping[str, Any], metadata: Mapping[str, Any]) -> None:
        """Copy a `TrainState`'s parts, for `write_held` or `write_after_failure`."""
        self.wait()
        if self._held:
            Snapshot.sizes(parts)  # if they cannot be saved, keep the copy that can
        with self._failing:
            self._held = None
        self._snapshot.take(parts)
        self._held = metadata

    def write_held(self, keep: int | None, spared: Collection[int | None]) -> None:
        """Start writing. Afterwards prune, unless `keep` is None."""
        with self._failing:
            metadata, self._held = self._held, None
            self._start(self._write, metadata, keep, spared)

    def write_after_failure(self) -> None:
        """Finish the write under way, or make that of the held copy. Any thread may call it, once."""
        self._failing.acquire()  # never released: the process ends after this
        self.wait()
        if held := self._held:
            self.folder.add(self._snapshot, held)
            log.info(f"saved step {held['step']} in {self.folder.path}")

    @property
    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def check(self) -> None:
        if self._error:
            raise self._error

    def wait(self, seconds: float | None = None) -> bool:
        """Returns whether the writer is idle."""
        if self._thread:
            self._thread.join(seconds)
        self.check()
        return not self.busy

    def _start(self, work: Any, *arguments: Any) -> None:
        thread = threading.Thread(target=work, args=arguments, name="stoker-save")
        thread.start()
        self._thread = thread

    def _write(self, metadata: Mapping[str, Any], keep: int | None, spared: Collection[int | None]) -> None:
        try:
            self.folder.add(self._snapshot, metadata)
            if keep:
                self.folder.prune(keep, spared)
        except Exception as error:
            self._error = error
            with suppress(OSError):
                self.folder.recover()
