"""The files under one fsspec URL. Only the store process uses it, so no rank has fsspec's threads."""

import os
import posixpath
import secrets
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from loader_workers import StokerError, require
from trainer.mirror.errors import Refused
from trainer.mirror.urls import is_url
from trainer.storage.files import sync
from trainer.storage.manifest import CHECKPOINT_FILE, FROZEN_FILE

CHUNK_BYTES = 16 << 20
TEMPORARY = ".upload-"
"""The prefix of a file in `checkpoints` that is being written to a disk, or only to try the store."""
_FILES_AT_ONCE = 4
_UPLOAD_ATTEMPTS = 10
"""For each request of an upload to S3. botocore's pauses between them add up to about a minute."""
_TRIAL_BYTES = 32 << 10, 256 << 10, 2 << 20, 16 << 20
_TRIAL_SECONDS = 0.25
_Item = TypeVar("_Item")


class Stat(NamedTuple):
    size: int
    version: str
    """An ETag or a time of change. Empty where the store tells neither."""


class Speed(NamedTuple):
    seconds_per_request: float = 0.0
    seconds_per_byte: float = 0.0


class Store:
    """Paths are relative to the URL. `progress` is called whenever the store has answered."""

    def __init__(self, url: str, progress: Callable[[], None], **options: Any) -> None:
        self.url, self.progress, self._fsspec = url, progress, require("fsspec", "shards")
        self._fs, self._root = self._fsspec.url_to_fs(url, use_listings_cache=False, **options)

    def existing(self, names: Collection[str]) -> list[str]:
        """Those of the names that are taken, directly under the URL."""
        return [name for name in map(_name, self._list("")) if name in names]

    def files(self, folder: str) -> dict[str, Stat]:
        """Those in a folder and the folders in it, by their paths from there."""
        found = {}
        for one in self._list(folder):  # fsspec's `find` would take a folder that it cannot read for empty
            if one["type"] != "directory":
                found[_name(one)] = _stat(one)
            elif not one.get("islink"):
                inner = self._list(f"{folder}/{_name(one)}")
                found |= {f"{_name(one)}/{_name(file)}": _stat(file) for file in inner}
        return found

    def read(self, path: str) -> bytes | None:
        try:
            return self._fs.cat_file(self._full(path))
        except (FileNotFoundError, NotADirectoryError):
            return None
        finally:
            self.progress()

    def download(self, path: str, to: Path) -> None:
        self._fs.get_file(self._full(path), str(to), callback=self._callback())

    def write(self, path: str, content: bytes) -> None:
        self._make_folder_of(path)
        self._fs.pipe_file(self._full(path), content)

    def upload(self, file: Path, path: str) -> None:
        """Where the store can tell, raises `FileExistsError` in place of replacing another writer's file."""
        self._make_folder_of(path)
        self._fs.put_file(str(file), self._full(path), callback=self._callback())

    def copy(self, path: str, to: str) -> None:
        self._make_folder_of(to)
        self._fs.cp_file(self._full(path), self._full(to))
        self.progress()

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._fs.rm_file(self._full(path))
        self.progress()

    def delete_if_empty(self, folder: str) -> None:
        if not self._fs.async_impl:  # the object stores, which have no folders
            with suppress(OSError):
                self._fs.rmdir(self._full(folder))

    def abort_uploads(self, folder: str) -> None:
        """Delete the parts that killed uploads have left, where the store keeps those."""

    def try_writing(self, with_bytes: bool) -> Speed:
        """Write a file and delete it. `with_bytes` writes ever larger ones, until their size tells."""
        path = f"checkpoints/{TEMPORARY}{secrets.token_hex(8)}"

        def seconds_for(content: bytes) -> float:
            began = monotonic()
            self.write(path, content)
            self.progress()
            return monotonic() - began

        speed = Speed(seconds_for(b"\n"))
        for size in _TRIAL_BYTES if with_bytes else ():
            more_seconds = max(0.0, seconds_for(os.urandom(size)) - speed.seconds_per_request)
            speed = speed._replace(seconds_per_byte=more_seconds / size)
            if more_seconds > _TRIAL_SECONDS:
                break
        self.delete(path)
        return speed

    def _make_folder_of(self, path: str) -> None:
        if not self._fs.async_impl:  # in an object store, this could make a bucket
            self._fs.makedirs(posixpath.dirname(self._full(path)), exist_ok=True)

    def _list(self, folder: str) -> list[dict[str, Any]]:
        try:
            found = self._fs.ls(self._full(folder), detail=True)
        except FileNotFoundError:
            if self._fs.async_impl:  # a mirror may be new, but its bucket must exist
                self._fs.ls(self._root.partition("/")[0] or "/")
            found = []
        self.progress()
        return [one for one in found if one["name"].rstrip("/") != self._full(folder)]

    def _full(self, path: str) -> str:
        return f"{self._root}/{path}".rstrip("/")

    def _callback(self) -> Any:
        return self._fsspec.Callback(hooks={"progress": lambda *_, **__: self.progress()})


class _S3(Store):
    """It lists only whole folders under the URL. A key may be confined to those, and S3 Express is."""

    def __init__(self, url: str, progress: Callable[[], None]) -> None:
        require("s3fs", "s3")
        # More attempts would hide a dead store for minutes.
        super().__init__(url, progress, **_s3_options(attempts=2))
        # An upload gets more, since one part that fails for good costs the whole file.
        self._uploads = self._fsspec.url_to_fs(url, **_s3_options(_UPLOAD_ATTEMPTS))[0]
        self._fs.retries = self._uploads.retries = 2  # s3fs's own, which multiply botocore's
        self._exclusive = {"mode": "create"}

    def existing(self, names: Collection[str]) -> list[str]:
        found = []
        for name in names:
            with suppress(FileNotFoundError):
                self._request("head_object", "Key", name)
                found.append(name)
        return found

    def files(self, folder: str) -> dict[str, Stat]:
        found, page = {}, dict[str, str]()
        while True:
            answer = self._request("list_objects_v2", "Prefix", f"{folder}/", **page)
            for one in answer.get("Contents", ()):
                found[one["Key"].removeprefix(self._key(f"{folder}/"))] = Stat(
                    one["Size"], one.get("ETag", "")
                )
            if not answer.get("IsTruncated"):
                return found
            page = {"ContinuationToken": answer["NextContinuationToken"]}

    def abort_uploads(self, folder: str) -> None:
        with suppress(OSError):  # a key need not be allowed to
            for one in self._request("list_multipart_uploads", "Prefix", f"{folder}/").get("Uploads", ()):
                if CHECKPOINT_FILE.fullmatch(name := posixpath.basename(one["Key"])) or FROZEN_FILE.fullmatch(
                    name
                ):
                    path = one["Key"].removeprefix(self._key(""))
                    self._request("abort_multipart_upload", "Key", path, UploadId=one["UploadId"])

    def _key(self, path: str) -> str:
        return f"{self._root}/{path}".partition("/")[2]

    def _request(self, method: str, field: str, path: str, **more: str) -> dict[str, Any]:
        bucket = self._root.partition("/")[0]
        answer = self._fs.call_s3(
            method, Bucket=bucket, **{field: self._key(path)}, **more, **self._fs.req_kw
        )
        self.progress()
        return answer

    def upload(self, file: Path, path: str) -> None:
        # S3 takes at most 10,000 parts.
        part_bytes = max(CHUNK_BYTES, file.stat().st_size // 9000)
        put = partial(self._uploads.put_file, str(file), self._full(path), chunksize=part_bytes)
        try:
            put(callback=self._callback(), **self._exclusive)
        except OSError as error:
            if _code(error) != "NotImplemented":
                raise
            self._exclusive = {}  # some stores that speak S3 have no conditional writes
            put(callback=self._callback())


def _s3_options(attempts: int) -> dict[str, Any]:
    configured = require("fsspec", "shards").config.conf.get("s3", {})
    retries = {"mode": "standard", "total_max_attempts": attempts}
    config = {"retries": retries, "read_timeout": 60, "max_pool_connections": 32}
    options = {"max_concurrency": 4, "default_block_size": CHUNK_BYTES} | configured
    return options | {"config_kwargs": config | configured.get("config_kwargs", {})}


class _Disk(Store):
    """fsspec would write a file in place, with no fsync and no sign of progress."""

    def download(self, path: str, to: Path) -> None:
        with to.open("wb") as file:
            file.writelines(read_chunks(Path(self._full(path)), self.progress))

    def write(self, path: str, content: bytes) -> None:
        self._put([content], path, replace=True)

    def upload(self, file: Path, path: str) -> None:
        self._put(read_chunks(file, self.progress), path, replace=False)

    def copy(self, path: str, to: str) -> None:
        self._put(read_chunks(Path(self._full(path)), self.progress), to, replace=True)

    def _put(self, chunks: Iterable[bytes], path: str, replace: bool) -> None:
        final = Path(self._full(path))
        temporary = Path(self._full(f"checkpoints/{TEMPORARY}{secrets.token_hex(8)}"))
        temporary.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("wb") as file:
                file.writelines(chunks)
            sync(temporary)
            final.parent.mkdir(parents=True, exist_ok=True)
            if not replace and final.exists():
                raise FileExistsError
            temporary.replace(final)
        finally:
            temporary.unlink(missing_ok=True)
        sync(final.parent)
        sync(temporary.parent)


def open_store(url: str, progress: Callable[[], None]) -> Store:
    protocol = url.partition("://")[0] if is_url(url) else "file"
    try:
        if protocol in ("s3", "s3a"):
            return _S3(url, progress)
        try:
            require("fsspec", "shards").get_filesystem_class(protocol)
        except (ImportError, ValueError) as error:  # these name only the protocol and its package
            raise Refused(f"cannot use {protocol}:// URLs: {error}") from None
        return (_Disk if protocol in ("file", "local") else Store)(url, progress)
    except StokerError as error:
        raise Refused(str(error)) from None


def read_chunks(path: Path, progress: Callable[[], None]) -> Iterable[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            progress()
            yield chunk


def for_each(work: Callable[[_Item], None], items: Iterable[_Item]) -> None:
    """A few at once, since a sharded checkpoint has many files."""
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        list(pool.map(work, items))


def describe(error: Exception) -> str:
    """What went wrong, from the error's type and codes alone, since its message may quote a key."""
    code, name = _code(error), type(error).__name__
    detail = f" (the server answered {code})" if code else ""
    if isinstance(error, OSError) and not code and (error.errno or 0) > 0:
        where = f"{error.filename}: " if os.path.isabs(str(error.filename)) else ""
        return where + os.strerror(error.errno or 0)
    if isinstance(error, FileExistsError):
        return "another process has written the same file"
    if isinstance(error, FileNotFoundError):
        return f"no such bucket or file{detail}"
    if isinstance(error, PermissionError):
        return f"access was refused{detail}; check the credentials and their permissions"
    if name in ("NoCredentialsError", "PartialCredentialsError"):
        return "no credentials were found"
    return name + detail


def _code(error: Exception) -> str | None:
    answer = getattr(error.__cause__, "response", None)
    return answer.get("Error", {}).get("Code") if isinstance(answer, dict) else None


def _name(info: dict[str, Any]) -> str:
    return posixpath.basename(info["name"].rstrip("/"))


def _stat(info: dict[str, Any]) -> Stat:
    return Stat(info["size"], str(info.get("ETag") or info.get("etag") or info.get("mtime") or ""))
