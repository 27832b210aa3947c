"""Any fsspec file system, through fsspec's own interface."""

import asyncio
import concurrent.futures
import glob
import os
import posixpath
import threading
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from loader_workers.compat.stores import options_in_url, raise_listing_errors, read_range
from loader_workers.credentials import without_credentials
from loader_workers.errors import StokerError, require
from loader_workers.store import retries
from loader_workers.store.base import Closed, Stat, Store, ignore

_VERSION_FIELDS = ("generation", "ETag", "etag", "sha256", "blob_id", "mtime", "last_modified", "created")
_Result = TypeVar("_Result")

# Entries are never dropped: a forked child that collected its parent's session would close the parent's
# connections. The keys hold the process id, so a child makes its own.
_filesystems: dict[tuple[int, str], Any] = {}
_locks: dict[int, threading.Lock] = {}


class Remote(Store):
    threads = 8
    # A library may start threads or a runtime, such as gRPC or a JVM, that a fork leaves unusable.
    starts_in_a_child = True

    def __init__(
        self, origin: str, options: Mapping[str, Any], on_progress: Callable[[], None] = ignore
    ) -> None:
        super().__init__(origin, on_progress)
        self._options, self._protocol = dict(options), origin.partition(":")[0]
        self._key = repr((type(self), origin, self._options, retries.TIMEOUT_SECONDS))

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

    def path(self, url: str) -> str:
        self._class()  # names a missing library
        return self.retry(lambda: require("fsspec.core", "shards").strip_protocol(url), url)

    def show(self, path: str) -> str:
        return without_credentials(path if "://" in path else f"{self._protocol}://{path}")

    def is_pattern(self, path: str) -> bool:
        return glob.has_magic(path)

    def stat(self, path: str) -> Stat | None:
        return self._stat(self._fs.info(path))

    def glob(self, pattern: str) -> dict[str, Stat]:
        return self._files(self._fs.glob(pattern, detail=True))

    def under(self, folder: str) -> dict[str, Stat]:
        return self._files(self._fs.find(folder, detail=True))

    def entries(self, folder: str) -> dict[str, Stat | None]:
        try:
            infos = {info["name"].rstrip("/"): info for info in self._fs.ls(folder, detail=True)}
        except FileNotFoundError:
            if not self._has_folders:  # the folder may be new, but its bucket must exist
                self._fs.ls(folder.partition("/")[0] or "/")
            infos = {}
        self.on_progress()
        return {
            posixpath.basename(path): self._stat(info)
            for path, info in infos.items()
            if path != folder and (info["type"] != "directory" or not info.get("islink"))
        }

    def stat_many(self, paths: list[str]) -> dict[str, Stat]:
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

    def read_range(
        self, path: str, stat: Stat, start: int, stop: int, parts: list, closed: threading.Event
    ) -> None:
        data = read_range(self._fs, path, start, stop)
        if self.stat(path) != stat:
            raise retries.FileChanged
        parts.append(data[: stop - start])

    def read(self, path: str) -> bytes:
        return self._fs.cat_file(path)

    def download(self, path: str, to: Path) -> None:
        self._fs.get_file(path, str(to), callback=self._callback())

    def write(self, path: str, content: bytes) -> None:
        self._make_folder_of(path)
        self._fs.pipe_file(path, content)

    def upload(self, file: Path, path: str) -> None:
        self._make_folder_of(path)
        self._fs.put_file(str(file), path, callback=self._callback())

    def copy(self, path: str, to: str) -> None:
        self._make_folder_of(to)
        self._fs.cp_file(path, to)
        self.on_progress()

    def delete(self, path: str) -> None:
        self._fs.rm_file(path)

    def delete_if_empty(self, folder: str) -> None:
        if self._has_folders:
            with suppress(OSError):
                self._fs.rmdir(folder)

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
        return {path: stat for path, info in infos.items() if (stat := self._stat(info))}

    def _stat(self, info: Mapping[str, Any]) -> Stat | None:
        return None if info["type"] == "directory" else Stat(info["size"], self._version(info))

    def _version(self, info: Mapping[str, Any]) -> str:
        value = next((info[field] for field in _VERSION_FIELDS if info.get(field)), "")
        return str(value.timestamp() if hasattr(value, "timestamp") else value).strip('"')
