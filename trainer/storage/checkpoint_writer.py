"""Copies a run's state, and writes it to the `checkpoints` folder in the background."""

import logging
import mmap
import secrets
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np

from loader_workers import StokerError
from loader_workers.protocol import nest
from trainer.storage.checkpoint import BLOCK, TREE
from trainer.storage.checkpoint_folder import CheckpointFolder
from trainer.storage.files import allocate, write_files
from trainer.storage.manifest import FORMAT, FROZEN, write_manifest
from trainer.storage.run_folder import writing
from trainer.storage.shared_folder import SharedFolder
from trainer.storage.tensor_file import TensorFile

log = logging.getLogger("stoker")

Files = Mapping[str, Any]
"""By file name: a nest for `BLOCK`, and the content of a `TensorFile` for any other."""
_HEARTBEAT_SECONDS = 0.5
_SLOW_DISK = 50e6
"""Bytes a second that are assumed until a write has been timed."""


class Snapshot:
    """A copy of a checkpoint's files. Its memory is reused for the next save, to avoid page faults."""

    def __init__(self) -> None:
        self._memory: dict[str, np.ndarray] = {}
        self._contents: dict[str, np.ndarray] = {}

    @property
    def size_bytes(self) -> int:
        return sum(map(len, self._contents.values()))

    @staticmethod
    def sizes(files: Files) -> dict[str, int]:
        """The bytes that `take` would need. Raises if something cannot be saved."""
        return {name: _lay_out(name, content).size for name, content in files.items()}

    def reserve(self, sizes: Mapping[str, int]) -> None:
        """Fault in the pages now, so that the first `take` is as quick as later calls."""
        for name, size in sizes.items():
            self._buffer(name, size)[:: mmap.PAGESIZE] = 0

    def take(self, files: Files) -> None:
        self._contents = {}
        for name, content in files.items():
            laid_out = _lay_out(name, content)
            self._contents[name] = self._buffer(name, laid_out.size)
            laid_out.write(self._contents[name])
            if isinstance(laid_out, nest.Packed):
                self._contents[TREE] = np.frombuffer(laid_out.tree, np.uint8)

    def write(self, folder: Path) -> dict[str, str]:
        """Returns the files' checksums, once they are on disk."""
        folder.mkdir(exist_ok=True)  # another rank may be writing its shards there
        return write_files(folder, self._contents)

    def _buffer(self, name: str, size: int) -> np.ndarray:
        if name not in self._memory or len(self._memory[name]) < size:
            self._memory[name] = allocate(size + size // 16)
        return self._memory[name][:size]


def _lay_out(name: str, content: Any) -> nest.Packed | TensorFile:
    return nest.Packed(content) if name == BLOCK else TensorFile(content)


class CheckpointWriter:
    """Only rank 0 commits a checkpoint. With `shared`, every rank has a writer and makes the same calls."""

    def __init__(self, folder: CheckpointFolder, shared: SharedFolder | None = None) -> None:
        self.folder, self._shared = folder, shared
        self.on_saved: list[Callable[[], None]] = []
        """Called from the writing thread, when the folder has a new checkpoint."""
        self._commits = not (shared and shared.rank)
        self._snapshot, self._copies, self._suffix = Snapshot(), 0, ""
        self._idle = threading.Event()  # after a KeyboardInterrupt in `join`, a thread claims to have ended
        self._idle.set()
        self._error: Exception | None = None
        self._held: Mapping[str, Any] | None = None  # the metadata of a snapshot that has not been written
        self._lock, self._failing, self._closed = threading.Lock(), False, False
        self._longest_seconds = 0.0
        self.size_bytes = 0
        """The size of this rank's files in a checkpoint, once they are known."""
        self.frozen_bytes = 0
        """The size of the frozen weights, which the checkpoints share."""

    def reserve(self, files: Files) -> None:
        """Before the first copy, allocate the memory for such files in the background."""
        sizes = Snapshot.sizes(files)
        self.size_bytes = sum(sizes.values())
        self.frozen_bytes = sum(file.stat().st_size for file in self.folder.path.glob(f"{FROZEN}/[!.]*"))
        self._start(self._snapshot.reserve, sizes)

    def seconds_to_write(self) -> float:
        """An estimate for another checkpoint, which must wait for any write under way."""
        return (self._longest_seconds or self.size_bytes / _SLOW_DISK) * (1 + self.busy)

    def hold(self, files: Files, metadata: Mapping[str, Any]) -> None:
        """Copy a checkpoint's files, for `write_held` or `write_after_failure`."""
        self.wait()
        if self._held:
            Snapshot.sizes(files)  # raises before the held copy is lost, if these files cannot be saved
            if self._shared:
                self._shared.barrier()  # until every rank has passed that check
        with self._unless_failing():
            self._held = None
        self._snapshot.take(files)
        self._copies, self.size_bytes = self._copies + 1, self._snapshot.size_bytes
        self._held = metadata

    def write_held(self, keep: int | None, pinned: Collection[int]) -> None:
        """Start writing. Afterwards prune, unless `keep` is None."""
        with self._unless_failing():
            metadata, self._held = self._held, None
            self._start(self._write_and_prune, metadata, keep, pinned)

    def drop_held(self) -> None:
        self._held = None

    def settle(self) -> None:
        """After a failure: take no further copy, and finish the write under way. Any thread may call this."""
        with self._lock:
            self._failing = True
        if self._shared:
            self._shared.failing = True
        while not self._idle.wait(_HEARTBEAT_SECONDS):
            if self._shared and not self._commits:
                self._shared.heartbeat()

    def write_after_failure(self) -> None:
        """Write any held copy. Any thread may call this, once."""
        self.settle()
        self.check()
        if held := self._held:
            self._start(self._write_and_prune, held, None, ())
            self.settle()
            self.check()
            if self._commits:
                log.info(f"saved step {held['step']} in {self.folder.path}")

    def write_alone(self, files: Files, metadata: Mapping[str, Any], keep: int | None) -> None:
        """After `settle`: write a whole checkpoint now, in place of any held copy, and with no other rank."""
        self._held, self._error, self._shared, self._commits = None, None, None, True
        self._suffix = f"-{secrets.token_hex(4)}"  # where locks fail, two survivors may write at once
        self._snapshot.take(files)
        self.folder.read_again()
        self._write(metadata)
        if keep:
            self.folder.prune(keep, ())
        for callback in self.on_saved:
            callback()

    def close(self) -> None:
        """Call this before the folder is unlocked. A write that is still under way is never committed."""
        with self._lock:
            self._closed = True

    @contextmanager
    def _unless_failing(self) -> Iterator[None]:
        with self._lock:
            if self._failing:  # another thread is writing the held copy
                raise StokerError("the run has failed")
            yield

    @property
    def busy(self) -> bool:
        return not self._idle.is_set()

    def check(self) -> None:
        if self._error:
            raise self._error

    def wait(self, seconds: float | None = None) -> bool:
        """Returns whether the writer is idle."""
        self._idle.wait(seconds)
        self.check()
        return not self.busy

    def _start(self, work: Any, *arguments: Any) -> None:
        def run() -> None:
            try:
                work(*arguments)
            finally:
                idle.set()

        idle = threading.Event()
        threading.Thread(target=run, name="stoker-save").start()
        self._idle = idle

    def _write_and_prune(
        self, metadata: Mapping[str, Any], keep: int | None, pinned: Collection[int]
    ) -> None:
        start = monotonic()
        try:
            self._write(metadata)
            if keep and self._commits:
                self.folder.prune(keep, pinned)
            self._longest_seconds = max(self._longest_seconds, monotonic() - start)
            for callback in self.on_saved:
                callback()
        except Exception as error:
            self._error = error
            if self._shared and self._shared.failing and self._commits:
                log.warning(f"warning: step {metadata['step']} was not saved: {error}")
            # With shards, other ranks may still be writing, so only the next start cleans up.
            if not (self._shared or self._closed):
                with suppress(OSError, StokerError):
                    self.folder.recover()

    def _write(self, metadata: Mapping[str, Any]) -> None:
        """The checkpoint appears under its name only when it is whole."""
        final, shared = self.folder.path_of(metadata["step"]), self._shared
        partial = final.with_name(
            f".partial-{final.name}" + (f"-{shared.label}-{self._copies}" if shared else self._suffix)
        )
        with writing(final):
            self.folder.check_owner()
            checksums = self._snapshot.write(partial)
            if shared and not self._commits:
                return shared.report(partial, checksums)
            if shared:
                checksums |= shared.collect(partial)
            write_manifest(partial, {"format": FORMAT, **metadata, "sha256": dict(sorted(checksums.items()))})
            with self._lock:
                if self._closed:
                    raise StokerError("the run has ended")
                self.folder.add(partial, metadata["step"], metadata["best_step"])
