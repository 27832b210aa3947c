"""A store through fsspec's own interface, and the loop that retries its requests.

A library's error may quote a URL or a key, so neither its message nor the error itself leaves `Store.retry`.
"""

import asyncio
import concurrent.futures
import glob
import os
import posixpath
import threading
import time
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from loader_workers.compat.stores import options_in_url, raise_listing_errors, read_range
from loader_workers.credentials import without_credentials
from loader_workers.errors import StokerError, require
from loader_workers.store import retries, throttling

_VERSION_FIELDS = ("generation", "ETag", "etag", "sha256", "blob_id", "mtime", "last_modified", "created")
_Result = TypeVar("_Result")

# Entries are never dropped: a forked child that collected its parent's session would close the parent's
# connections. The keys hold the process id, so a child makes its own.
_filesystems: dict[tuple[int, str], Any] = {}
_locks: dict[int, threading.Lock] = {}
_not_before: dict[str, float] = {}
"""By origin, the `time.monotonic()` until which a store's rate limit holds back this process's threads."""


class Closed(StokerError):
    """Ends a thread whose iterator was closed."""


class Stat(NamedTuple):
    size: int
    version: str
    """An ETag or a time of change. Empty where the store tells neither."""


class Store:
    """Any fsspec file system. A subclass replaces what its library does badly. Paths come from `path`."""

    threads = 8
    # A library may start threads or a runtime, such as gRPC or a JVM, that a fork leaves unusable.
    starts_in_a_child = True

    def __init__(
        self, origin: str, options: Mapping[str, Any], on_progress: Callable[[], object] = int
    ) -> None:
        """`on_progress` is called as a listing or a copy advances, so that a caller can detect a hang.

        The default does nothing, and unlike a lambda it can be pickled.
        """
        self.origin, self.on_progress = origin, on_progress
        self._options, self._protocol = dict(options), origin.partition(":")[0] or "file"
        self._key = repr((type(self), origin, self._options, retries.TIMEOUT_SECONDS))

    def prepare_child(self) -> None:
        """Called first in the child process of a store that `starts_in_a_child`."""

    def path(self, url: str) -> str:
        self._class()  # names a missing library
        return self.retry(lambda: require("fsspec.core", "shards").strip_protocol(url), url)

    def show(self, path: str) -> str:
        return without_credentials(path if "://" in path else f"{self._protocol}://{path}")

    def is_pattern(self, path: str) -> bool:
        return glob.has_magic(path)

    def stat(self, path: str) -> Stat | None:
        """None for a folder."""
        return self._files({path: self._fs.info(path)}).get(path)

    def glob(self, pattern: str) -> dict[str, Stat]:
        return self._files(self._fs.glob(pattern, detail=True))

    def under(self, folder: str) -> dict[str, Stat]:
        return self._files(self._fs.find(folder, detail=True))

    def stat_many(self, paths: list[str]) -> dict[str, Stat]:
        """Any of the files that a listing finds more cheaply than a `stat` for each."""
        if len(paths) < 8:
            return {}
        folders = {os.path.dirname(path) for path in paths}
        try:
            if len(folders) > 8:
                return self.under(os.path.commonpath(paths))
            return self._files(
                {info["name"]: info for folder in folders for info in self._fs.ls(folder, detail=True)}
            )
        except (PermissionError, FileNotFoundError):  # a key may allow reading but not listing
            return {}

    def exists(self, path: str) -> bool:
        """fsspec's own `exists` would answer False after any error."""
        with suppress(FileNotFoundError):
            self._fs.info(path)
            return True
        return False

    def files_in(self, folder: str) -> dict[str, Stat]:
        """The files in a folder and its subfolders, by relative path. Folders may vanish meanwhile."""
        infos = self._list(folder)
        for name, info in list(infos.items()):
            if info["type"] == "directory" and not info.get("islink"):
                infos |= {f"{name}/{file}": inner for file, inner in self._list(f"{folder}/{name}").items()}
        return self._files(infos)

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

    def read_range(
        self, path: str, stat: Stat, start: int, stop: int, parts: list, closed: threading.Event
    ) -> None:
        """Append the bytes to `parts` as they arrive, so that a failure loses none of them."""
        data = read_range(self._fs, path, start, stop)
        if self.stat(path) != stat:
            raise retries.FileChanged
        parts.append(data[: stop - start])

    def read(self, path: str) -> bytes | None:
        try:
            return self._fs.cat_file(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        finally:
            self.on_progress()

    def download(self, path: str, to: Path) -> None:
        self._fs.get_file(path, str(to), callback=self._callback())

    def write(self, path: str, content: bytes) -> None:
        self._make_folder_of(path)
        self._fs.pipe_file(path, content)

    def upload(self, file: Path, path: str) -> None:
        """Where the store can tell, raises `FileExistsError` in place of replacing another writer's file."""
        self._make_folder_of(path)
        self._fs.put_file(str(file), path, callback=self._callback())

    def copy(self, path: str, to: str) -> None:
        self._make_folder_of(to)
        self._fs.cp_file(path, to)
        self.on_progress()

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._fs.rm_file(path)
        self.on_progress()

    def delete_if_empty(self, folder: str) -> None:
        if self._has_folders:
            with suppress(OSError):
                self._fs.rmdir(folder)

    def abort_uploads(self, folder: str, is_ours: Callable[[str], object]) -> None:
        """Delete the parts that killed uploads have left, for each file name that `is_ours`."""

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

    @property
    def _fs(self) -> Any:
        key = os.getpid(), self._key
        with _locks.setdefault(os.getpid(), threading.Lock()):
            if key not in _filesystems:
                _filesystems[key] = self._connect()
        return _filesystems[key]

    def _class(self) -> Any:
        try:
            return require("fsspec", "shards").get_filesystem_class(self._protocol)
        except (ImportError, ValueError) as error:  # these name only the protocol and its package
            raise StokerError(f"cannot use {self._protocol}:// URLs: {error}") from None

    def _connect(self, **more: Any) -> Any:
        kind, fresh = self._class(), {"skip_instance_cache": True, "use_listings_cache": False}
        fs = kind(**options_in_url(kind, self.origin) | self._options | more | fresh)
        raise_listing_errors(fs)
        return fs

    def _wait(self, work: Coroutine[Any, Any, _Result], closed: threading.Event) -> _Result:
        future = asyncio.run_coroutine_threadsafe(work, self._fs.loop)
        while not concurrent.futures.wait([future], 0.05).done:
            if closed.is_set():
                future.cancel()
                raise Closed
        return future.result()

    def _list(self, folder: str) -> dict[str, Mapping[str, Any]]:
        """fsspec's details of each entry, by name. A missing folder is empty."""
        try:
            infos = self._fs.ls(folder, detail=True)
        except FileNotFoundError:
            if not self._has_folders:  # the folder may be new, but its bucket must exist
                self._fs.ls(folder.partition("/")[0] or "/")
            infos = []
        self.on_progress()
        return {posixpath.basename(path): one for one in infos if (path := one["name"].rstrip("/")) != folder}

    @property
    def _has_folders(self) -> bool:
        """fsspec's asynchronous file systems are the object stores, where `makedirs` could make a bucket."""
        return not self._fs.async_impl

    def _make_folder_of(self, path: str) -> None:
        if self._has_folders:
            self._fs.makedirs(posixpath.dirname(path), exist_ok=True)

    def _callback(self) -> Any:
        return require("fsspec", "shards").Callback(hooks={"progress": lambda *_, **__: self.on_progress()})

    def _files(self, infos: Mapping[str, Mapping[str, Any]]) -> dict[str, Stat]:
        files = {path: info for path, info in infos.items() if info["type"] != "directory"}
        return {path: Stat(info["size"], self._version(info)) for path, info in files.items()}

    def _version(self, info: Mapping[str, Any]) -> str:
        value = next((info[field] for field in _VERSION_FIELDS if info.get(field)), "")
        return str(value.timestamp() if hasattr(value, "timestamp") else value).strip('"')
