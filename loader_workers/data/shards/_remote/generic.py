"""Any fsspec file system, through fsspec's own interface."""

import asyncio
import concurrent.futures
import glob
import os
import threading
from collections.abc import Coroutine, Mapping
from functools import partial
from typing import Any, TypeVar

from loader_workers.credentials import without_credentials
from loader_workers.data.shards import _stores
from loader_workers.data.shards._stores import Changed, Closed, Stat, Store
from loader_workers.errors import StokerError, require

_VERSION_FIELDS = ("generation", "ETag", "etag", "sha256", "blob_id", "mtime", "last_modified", "created")
_Result = TypeVar("_Result")

# Entries are never dropped: a forked child that collected its parent's session would close the parent's
# connections. The keys hold the process id, so a child makes its own.
_filesystems: dict[tuple[int, str], Any] = {}
_locks: dict[int, threading.Lock] = {}


class Fsspec(Store):
    threads = 8
    # A library may start threads or a runtime, such as gRPC or a JVM, that a fork leaves unusable.
    starts_in_a_child = True

    def __init__(self, origin: str, options: Mapping[str, Any]) -> None:
        self.origin, self._options = origin, dict(options)
        self._protocol = origin.partition(":")[0]
        self._key = repr((origin, self._options, _stores.TIMEOUT_SECONDS))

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
            raise StokerError(f"cannot read {self._protocol}:// URLs: {error}") from None

    def _connect(self, **more: Any) -> Any:
        kind, fresh = self._class(), {"skip_instance_cache": True, "use_listings_cache": False}
        fs = kind(**kind._get_kwargs_from_urls(self.origin) | self._options | more | fresh)
        # `find` and `glob` walk the tree, and by default a walk leaves out a folder that it fails to list.
        walk = "_walk" if fs.async_impl else "walk"
        setattr(fs, walk, partial(getattr(fs, walk), on_error="raise"))
        return fs

    def _wait(self, work: Coroutine[Any, Any, _Result], closed: threading.Event) -> _Result:
        future = asyncio.run_coroutine_threadsafe(work, self._fs.loop)
        while not concurrent.futures.wait([future], 0.05).done:
            if closed.is_set():
                future.cancel()
                raise Closed
        return future.result()

    def path(self, url: str) -> str:
        return self.retry(lambda: self._class()._strip_protocol(url), url)

    def show(self, path: str) -> str:
        return without_credentials(path if "://" in path else f"{self._protocol}://{path}")

    def is_pattern(self, path: str) -> bool:
        return glob.has_magic(path)

    def stat(self, path: str) -> Stat | None:
        return self._stats({path: self._fs.info(path)}).get(path)

    def glob(self, pattern: str) -> dict[str, Stat]:
        return self._stats(self._fs.glob(pattern, detail=True))

    def under(self, folder: str) -> dict[str, Stat]:
        return self._stats(self._fs.find(folder, detail=True))

    def stat_many(self, paths: list[str]) -> dict[str, Stat]:
        if len(paths) < 8:
            return {}
        folders = {os.path.dirname(path) for path in paths}
        try:
            if len(folders) > 8:
                return self.under(os.path.commonpath(paths))
            return self._stats(
                {one["name"]: one for folder in folders for one in self._fs.ls(folder, detail=True)}
            )
        except (PermissionError, FileNotFoundError):  # a key may allow reading but not listing
            return {}

    def read(
        self, path: str, stat: Stat, start: int, stop: int, parts: list, closed: threading.Event
    ) -> None:
        fs, spec = self._fs, require("fsspec.spec", "shards")
        if getattr(fs.cat_file, "__func__", None) is spec.AbstractFileSystem.cat_file:
            # That `cat_file` reads through a buffered file, which would fetch 5 MiB more and drop them.
            with fs.open(path, "rb") as file:
                if isinstance(file, spec.AbstractBufferedFile):
                    data = file._fetch_range(start, stop)
                else:
                    file.seek(start)
                    data = file.read(stop - start)
        else:
            data = fs.cat_file(path, start=start, end=stop)
        if self.stat(path) != stat:
            raise Changed
        parts.append(data[: stop - start])

    def _stats(self, infos: Mapping[str, Mapping[str, Any]]) -> dict[str, Stat]:
        files = {path: info for path, info in infos.items() if info["type"] != "directory"}
        return {path: Stat(info["size"], self._version(info)) for path, info in files.items()}

    def _version(self, info: Mapping[str, Any]) -> str:
        value = next((info[field] for field in _VERSION_FIELDS if info.get(field)), "")
        return str(value.timestamp() if hasattr(value, "timestamp") else value).strip('"')
