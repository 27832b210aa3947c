"""Where files are kept: a disk, S3, a web server or another fsspec file system.

A library's error may quote a URL or a key, so neither its message nor the error itself leaves this module.
"""

import asyncio
import concurrent.futures
import glob
import os
import re
import threading
import time
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, NamedTuple, TypeVar

from loader_workers.errors import StokerError, require
from loader_workers.server.retries import is_transient
from loader_workers.sources.source import without_credentials

PAUSES_SECONDS = (0.05, 0.2, 0.5, 1.0, 2.0, 4.0)
"""Before each further try of a request that has made no progress."""
# Together these stay under the 30 seconds after which a silent loader is killed.
TIMEOUT_SECONDS = 6.0
_LAST_TRY_SECONDS = 16.0
_BROKEN_CONNECTIONS = {
    "ClientPayloadError",
    "ClientConnectionError",
    "HTTPClientError",
    "IncompleteReadError",
}
_VERSION_FIELDS = ("ETag", "etag", "generation", "sha256", "blob_id", "mtime", "last_modified", "created")
_Result = TypeVar("_Result")

# Entries are never dropped: a forked child that collected its parent's session would close the parent's
# connections. The keys hold the process id, so a child makes its own.
_filesystems: dict[tuple[int, str], Any] = {}
_locks: dict[int, threading.Lock] = {}


class Closed(StokerError):
    """Ends a thread whose iterator was closed."""


class _Changed(Exception):
    """The file is not the one that was listed."""


class Stat(NamedTuple):
    size: int
    version: str
    """An ETag or a time of change. Empty where the store tells neither."""


class Store:
    """The local disk. Paths are absolute, and a `Stat` of None stands for a folder."""

    threads = 2

    def path(self, url: str) -> str:
        path = os.path.expanduser(url.removeprefix("file://"))
        here = glob.escape(os.getcwd()) if self.is_pattern(path) else ""
        return os.path.abspath(os.path.join(here, path))

    def show(self, path: str) -> str:
        return path

    def is_pattern(self, path: str) -> bool:
        return glob.has_magic(path) and not os.path.exists(path)

    def stat(self, path: str) -> Stat | None:
        try:
            found = os.stat(path)
        except FileNotFoundError:
            if not os.path.islink(path):
                raise
            raise StokerError(f"{path} is a link to {os.readlink(path)}, which does not exist") from None
        return None if os.path.isdir(path) else Stat(found.st_size, str(found.st_mtime_ns))

    def glob(self, pattern: str) -> dict[str, Stat]:
        return {path: stat for path in glob.glob(pattern, recursive=True) if (stat := self.stat(path))}

    def under(self, folder: str) -> dict[str, Stat]:
        return self.glob(f"{glob.escape(folder)}/**")

    def stat_many(self, paths: list[str]) -> dict[str, Stat]:
        """Those of the files that can be found more cheaply than one by one."""
        return {}

    def read(
        self, path: str, stat: Stat, start: int, stop: int, parts: list, closed: threading.Event
    ) -> None:
        """Append the bytes to `parts` as they arrive, so that a failure loses none of them."""
        with open(path, "rb") as file:
            file.seek(start)
            data = file.read(stop - start)
        if self.stat(path) != stat:
            raise _Changed
        parts.append(data)

    def fetch(self, path: str, stat: Stat, start: int, stop: int, closed: threading.Event) -> bytes:
        """A range of the listed version of a file. A broken read goes on from where it was."""
        parts: list[bytes] = []

        def reached() -> int:
            return start + sum(map(len, parts))

        def read_the_rest() -> None:
            if reached() < stop:
                self.read(path, stat, reached(), stop, parts, closed)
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
        closed = closed or threading.Event()
        failures, since, before = 0, time.monotonic(), progress()
        while True:
            try:
                return work()
            except StokerError:
                raise
            except Exception as error:
                problem, transient = _describe(error), _is_transient(error)
            if progress() > before:
                failures, since, before = 0, time.monotonic(), progress()
                if transient:
                    continue
            if not transient:
                raise StokerError(f"{self.show(path)}: {problem}")
            # The first failure may have taken so long only because the process was suspended.
            is_late = failures > 1 and time.monotonic() - since > _LAST_TRY_SECONDS
            if failures == len(PAUSES_SECONDS) or is_late:
                raise StokerError(f"{self.show(path)}: gave up after {failures + 1} tries: {problem}")
            if closed.wait(PAUSES_SECONDS[failures]):
                raise Closed
            failures += 1


class _Fsspec(Store):
    threads = 8

    def __init__(self, origin: str, options: Mapping[str, Any]) -> None:
        self._origin, self._options = origin, dict(options)
        self._key = repr((origin, self._options, TIMEOUT_SECONDS))

    @property
    def _fs(self) -> Any:
        key = os.getpid(), self._key
        with _locks.setdefault(os.getpid(), threading.Lock()):
            if key not in _filesystems:
                _filesystems[key] = self._connect()
        return _filesystems[key]

    def _connect(self, **more: Any) -> Any:
        fsspec, protocol = require("fsspec", "shards"), self._origin.partition(":")[0]
        try:
            fsspec.get_filesystem_class(protocol)
        except (ImportError, ValueError) as error:  # these name only the protocol and its package
            raise StokerError(f"cannot read {protocol}:// URLs: {error}") from None
        fresh = {"skip_instance_cache": True, "use_listings_cache": False}
        return fsspec.url_to_fs(self._origin, **self._options | more | fresh)[0]

    def _wait(self, work: Coroutine[Any, Any, _Result], closed: threading.Event) -> _Result:
        future = asyncio.run_coroutine_threadsafe(work, self._fs.loop)
        while not concurrent.futures.wait([future], 0.05).done:
            if closed.is_set():
                future.cancel()
                raise Closed
        return future.result()

    def path(self, url: str) -> str:
        return self.retry(lambda: self._fs._strip_protocol(url), url)

    def show(self, path: str) -> str:
        return without_credentials(path if "://" in path else f"{self._origin.partition(':')[0]}://{path}")

    def is_pattern(self, path: str) -> bool:
        return glob.has_magic(path)

    def stat(self, path: str) -> Stat | None:
        return _stats({path: self._fs.info(path)}).get(path)

    def glob(self, pattern: str) -> dict[str, Stat]:
        return _stats(self._fs.glob(pattern, detail=True))

    def under(self, folder: str) -> dict[str, Stat]:
        return _stats(self._fs.find(folder, detail=True))

    def stat_many(self, paths: list[str]) -> dict[str, Stat]:
        if len(paths) < 8:
            return {}
        folders = {os.path.dirname(path) for path in paths}
        try:
            if len(folders) > 8:
                return self.under(os.path.commonpath(paths))
            return _stats(
                {one["name"]: one for folder in folders for one in self._fs.ls(folder, detail=True)}
            )
        except (PermissionError, FileNotFoundError):  # a key may allow reading but not listing
            return {}

    def read(
        self, path: str, stat: Stat, start: int, stop: int, parts: list, closed: threading.Event
    ) -> None:
        data = self._fs.cat_file(path, start=start, end=stop)
        if self.stat(path) != stat:
            raise _Changed
        parts.append(data)


class _S3(_Fsspec):
    def _connect(self, **more: Any) -> Any:
        require("s3fs", "s3")
        # The libraries' own retries would begin each range again, and outlast the loader.
        config = {"connect_timeout": TIMEOUT_SECONDS, "read_timeout": TIMEOUT_SECONDS}
        more = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 64}
        fs = super()._connect(config_kwargs=config | more | self._options.get("config_kwargs", {}))
        fs.retries = 1
        fs.connect()
        return fs

    def read(
        self, path: str, stat: Stat, start: int, stop: int, parts: list, closed: threading.Event
    ) -> None:
        fs = self._fs
        bucket, key, _ = fs.split_path(path)

        async def get() -> None:
            span = f"bytes={start}-{stop - 1}"
            response = await fs._call_s3("get_object", Bucket=bucket, Key=key, Range=span, **fs.req_kw)
            try:
                size = int(response.get("ContentRange", f"/{stat.size}").rpartition("/")[2])
                if size != stat.size or stat.version not in ("", response.get("ETag", "").strip('"')):
                    raise _Changed
                while part := await response["Body"].read(1 << 20):
                    parts.append(part)
            finally:
                response["Body"].close()

        self._wait(get(), closed)


class _Web(_Fsspec):
    def _connect(self, **more: Any) -> Any:
        timeout = require("aiohttp", "s3").ClientTimeout(
            sock_connect=TIMEOUT_SECONDS, sock_read=TIMEOUT_SECONDS
        )
        return super()._connect(client_kwargs={"timeout": timeout} | self._options.get("client_kwargs", {}))

    def is_pattern(self, path: str) -> bool:
        return False

    def stat(self, path: str) -> Stat:
        # A URL that is signed for GET refuses HEAD.
        return self._wait(self._get(self._fs, path, None, 0, 1, []), threading.Event())

    def stat_many(self, paths: list[str]) -> dict[str, Stat]:
        return {}

    def read(
        self, path: str, stat: Stat, start: int, stop: int, parts: list, closed: threading.Event
    ) -> None:
        self._wait(self._get(self._fs, path, stat, start, stop, parts), closed)

    @staticmethod
    async def _get(fs: Any, url: str, listed: Stat | None, start: int, stop: int, parts: list) -> Stat:
        ours = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        options = fs.kwargs | {"headers": fs.kwargs.get("headers", {}) | ours, "auto_decompress": False}
        async with (await fs.set_session()).get(fs.encode_url(url), **options) as response:
            if response.status == 416 and not listed:
                return Stat(0, "")
            response.raise_for_status()
            headers = response.headers
            size = headers.get("Content-Range", headers.get("Content-Length", "")).rpartition("/")[2]
            if not size.isdigit():
                raise StokerError(f"{without_credentials(url)}: the server does not tell the file's size")
            stat = Stat(int(size), headers.get("ETag") or headers.get("Last-Modified", ""))
            if listed and stat != listed:
                raise _Changed
            at = start if response.status == 206 else 0  # a server may ignore the range
            while at < stop and (part := await response.content.read(min(stop - at, 1 << 20))):
                parts.append(part[max(start - at, 0) :])
                at += len(part)
            return stat


def origin_of(url: str) -> str:
    """The part of a URL that settles its store, such as "s3://bucket". Empty for the local disk."""
    if url.startswith("pipe:") and not os.path.exists(url):
        raise StokerError(
            "WebDataset's 'pipe:' commands are not run; give the path or URL itself, "
            "such as 's3://bucket/train-{000..127}.tar'"
        )
    as_list = "to read several files or patterns, give a list of them"
    if re.match(r"\w+::.*://|\w+://.*::\w+://", url):
        raise StokerError(
            f"chained URLs (with '::') cannot be read; for a disk cache, pass cache=FOLDER; {as_list}"
        )
    match = re.match(r"(?!file:)[\w+-]+://[^/]*", url)
    if "::" in url and not match and not os.path.exists(path := Store().path(url)) and not glob.glob(path):
        raise StokerError(f"{without_credentials(url)}: '::' does not join names; {as_list}")
    return match[0] if match else ""


def store_at(origin: str, options: Mapping[str, Any]) -> Store:
    kinds = {"s3": _S3, "s3a": _S3, "http": _Web, "https": _Web}
    return kinds.get(origin.partition(":")[0], _Fsspec)(origin, options) if origin else Store()


def _stats(infos: Mapping[str, Mapping[str, Any]]) -> dict[str, Stat]:
    def version(info: Mapping[str, Any]) -> str:
        value = next((info[field] for field in _VERSION_FIELDS if info.get(field)), "")
        return str(value.timestamp() if hasattr(value, "timestamp") else value).strip('"')

    return {
        path: Stat(one["size"], version(one)) for path, one in infos.items() if one["type"] != "directory"
    }


def _is_transient(error: Exception) -> bool:
    return is_transient(error) or any(kind.__name__ in _BROKEN_CONNECTIONS for kind in type(error).__mro__)


def _describe(error: Exception) -> str:
    """What went wrong, from the error's type and codes alone."""
    answer = getattr(error.__cause__, "response", None)
    code = answer.get("Error", {}).get("Code") if isinstance(answer, dict) else vars(error).get("status")
    name, detail = type(error).__name__, f" (the server answered {code})" if code else ""
    if isinstance(error, _Changed) or code in (416, "InvalidRange"):
        return "the file has changed since it was listed; shards must stay as they are during a run"
    if isinstance(error, FileNotFoundError) or code == 404:
        return f"no such file{detail}"
    if isinstance(error, PermissionError) or code in (401, 403):
        return f"access was refused{detail}; check the credentials and their permissions"
    if name in ("NoCredentialsError", "PartialCredentialsError"):
        return "no credentials were found; set them, or pass storage_options={'anon': True} for public data"
    if isinstance(error, TypeError) and (
        match := re.search(r"unexpected keyword argument '\w+'", str(error))
    ):
        return f"storage_options has an {match[0]}"
    if isinstance(error, OSError) and not code and (error.errno or 0) > 0:
        return os.strerror(error.errno or 0)
    return name + detail
