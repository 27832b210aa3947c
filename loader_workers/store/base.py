"""What every store can do, and the loop that retries its requests.

A library's error may quote a URL or a key, so neither its message nor the error itself leaves `Store.retry`.
"""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple, TypeVar

from loader_workers.errors import StokerError
from loader_workers.sources import throttling
from loader_workers.store import retries

_Result = TypeVar("_Result")

_not_before: dict[str, float] = {}
"""By origin, the `time.monotonic()` until which a store's rate limit holds back this process's threads."""


class Closed(StokerError):
    """Ends a thread whose iterator was closed."""


class Stat(NamedTuple):
    size: int
    version: str
    """An ETag or a time of change. Empty where the store tells neither."""


def ignore() -> None:
    """The default `on_progress`. A lambda would keep a store from being pickled."""


class Store(ABC):
    """Paths come from `path`, and a `Stat` of None stands for a folder."""

    threads: int
    """How many threads an iterator should read with."""
    starts_in_a_child = False
    """Whether the library breaks in a fork of a process that has used it."""

    def __init__(self, origin: str, on_progress: Callable[[], None]) -> None:
        """`on_progress` is called as a listing or a copy advances, so that a caller can detect a hang."""
        self.origin, self.on_progress = origin, on_progress

    @abstractmethod
    def path(self, url: str) -> str: ...

    @abstractmethod
    def show(self, path: str) -> str:
        """The path as a URL for messages, without credentials."""

    @abstractmethod
    def is_pattern(self, path: str) -> bool: ...

    @abstractmethod
    def stat(self, path: str) -> Stat | None: ...

    @abstractmethod
    def glob(self, pattern: str) -> dict[str, Stat]: ...

    @abstractmethod
    def under(self, folder: str) -> dict[str, Stat]:
        """Every file at any depth, by its path."""

    @abstractmethod
    def entries(self, folder: str) -> dict[str, Stat | None]:
        """The folder's own files and folders, by name. A missing folder is empty."""

    @abstractmethod
    def read_range(
        self, path: str, stat: Stat, start: int, stop: int, parts: list, closed: threading.Event
    ) -> None:
        """Append the bytes to `parts` as they arrive, so that a failure loses none of them."""

    @abstractmethod
    def read(self, path: str) -> bytes: ...

    @abstractmethod
    def download(self, path: str, to: Path) -> None: ...

    @abstractmethod
    def write(self, path: str, content: bytes) -> None: ...

    @abstractmethod
    def upload(self, file: Path, path: str) -> None:
        """Where the store can tell, raises `FileExistsError` in place of replacing another writer's file."""

    @abstractmethod
    def copy(self, path: str, to: str) -> None: ...

    @abstractmethod
    def delete(self, path: str) -> None: ...

    @abstractmethod
    def delete_if_empty(self, folder: str) -> None: ...

    def abort_uploads(self, folder: str, is_ours: Callable[[str], object]) -> None:  # noqa: B027
        """Delete the parts that killed uploads have left, for each file name that `is_ours`."""

    def prepare_child(self) -> None:  # noqa: B027
        """Called first in the child process of a store that `starts_in_a_child`."""

    def stat_many(self, paths: list[str]) -> dict[str, Stat]:
        """Any of the files that a listing finds more cheaply than a `stat` for each."""
        return {}

    def existing(self, folder: str, names: Collection[str]) -> list[str]:
        return [name for name in self.entries(folder) if name in names]

    def files_in(self, folder: str) -> dict[str, Stat]:
        """The files in a folder and its subfolders, by relative path. Folders may vanish meanwhile."""
        found = {}
        for name, stat in self.entries(folder).items():
            if stat:
                found[name] = stat
            else:
                inner = self.entries(f"{folder}/{name}")
                found |= {f"{name}/{file}": stat for file, stat in inner.items() if stat}
        return found

    def fetch(self, path: str, stat: Stat, start: int, stop: int, closed: threading.Event) -> bytes:
        """A range of the listed version of a file. A broken read goes on from where it stopped."""
        parts: list[bytes] = []

        def reached() -> int:
            return start + sum(map(len, parts))

        def read_the_rest() -> None:
            if reached() < stop:
                self.read_range(path, stat, reached(), stop, parts, closed)
            if reached() != stop:
                raise ConnectionError

        self.retry(read_the_rest, path, reached, closed)
        return b"".join(parts)

    def retry(
        self,
        work: Callable[[], _Result],
        path: str,
        progress: Callable[[], int] = int,
        closed: threading.Event | None = None,
    ) -> _Result:
        """Whenever `progress` has grown since the last failure, the count of tries starts again."""
        closed = closed or threading.Event()
        failures, since, before = 0, time.monotonic(), progress()
        patience = throttling.Patience()
        while True:
            if self.wait_for_turn(closed):
                failures, since = 0, time.monotonic()
            try:
                return work()
            except StokerError:
                raise
            except Exception as error:
                problem, transient = retries.describe(error, path), retries.is_transient_at_store(error)
                asked = retries.asked_seconds(error)
            if asked is not None:
                self.hold_back(asked, patience, path)
                continue
            if progress() > before:
                failures, since, before = 0, time.monotonic(), progress()
                if transient:
                    continue
            if not transient:
                raise StokerError(f"{self.show(path)}: {problem}")
            # The first failure may have taken so long only because the process was suspended.
            is_late = failures > 1 and time.monotonic() - since > retries.LAST_TRY_SECONDS
            if failures == len(retries.REQUEST_PAUSES_SECONDS) or is_late:
                raise StokerError(f"{self.show(path)}: gave up after {failures + 1} tries: {problem}")
            if closed.wait(retries.REQUEST_PAUSES_SECONDS[failures]):
                raise Closed
            failures += 1

    def hold_back(self, asked_seconds: float, patience: throttling.Patience, path: str) -> None:
        """Pause this process's requests for a rate limit. Raises if the request cannot wait so long."""
        if (seconds := patience.next_pause(asked_seconds)) is None:
            raise StokerError(
                f"{self.show(path)}: the store limits the rate of requests"
                + f", and asks for a wait of {asked_seconds:,.0f} s" * bool(asked_seconds)
                + f"; a request waits {throttling.LIMIT_SECONDS:g} s at most, and this one has waited "
                f"{patience.waited_seconds:.0f} s. Try again later, or raise the quota, as by logging in"
            )
        _not_before[self.origin] = max(_not_before.get(self.origin, 0.0), time.monotonic() + seconds)

    def wait_for_turn(self, closed: threading.Event) -> bool:
        """Wait out any rate limit of this store. Returns whether there was one."""
        waited = False
        while (end := _not_before.get(self.origin, 0.0)) > time.monotonic():
            if not (waited := throttling.wait_until(end, closed)):
                raise Closed
        return waited
