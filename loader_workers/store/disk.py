"""The local disk. `Shards` reads it without fsspec, and fsspec would write in place with no fsync."""

import errno
import glob
import os
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from loader_workers.errors import StokerError
from loader_workers.store.base import Stat, Store
from loader_workers.store.retries import FileChanged
from loader_workers.store.urls import local_path

_CHUNK_BYTES = 1 << 20
_CANNOT_SYNC = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EBADF)
"""Some file systems sync only files. A rename that they lose costs the newest checkpoint, and no other."""


class Disk(Store):
    threads, starts_in_a_child = 2, False

    def __init__(self, on_progress: Callable[[], object] = int, temporary_prefix: str = "") -> None:
        """A file is written under a path that starts with `temporary_prefix`, and then renamed."""
        super().__init__("", {}, on_progress)
        self._temporary_prefix = temporary_prefix

    def path(self, url: str) -> str:
        path = local_path(url)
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
        _check_listable(pattern)
        return {path: stat for path in glob.glob(pattern, recursive=True) if (stat := self.stat(path))}

    def under(self, folder: str) -> dict[str, Stat]:
        return self.glob(f"{glob.escape(folder)}/**")

    def stat_many(self, paths: list[str]) -> dict[str, Stat]:
        return {}

    def read_range(
        self, path: str, stat: Stat, start: int, stop: int, parts: list, closed: threading.Event
    ) -> None:
        with open(path, "rb") as file:
            file.seek(start)
            data = file.read(stop - start)
        if self.stat(path) != stat:
            raise FileChanged
        parts.append(data)

    def download(self, path: str, to: Path) -> None:
        with to.open("wb") as file:
            file.writelines(read_chunks(Path(path), self.on_progress))

    def write(self, path: str, content: bytes) -> None:
        self._put([content], Path(path), replace=True)

    def upload(self, file: Path, path: str) -> None:
        self._put(read_chunks(file, self.on_progress), Path(path), replace=False)

    def copy(self, path: str, to: str) -> None:
        self._put(read_chunks(Path(path), self.on_progress), Path(to), replace=True)

    def _put(self, chunks: Iterable[bytes], final: Path, replace: bool) -> None:
        temporary = Path(self._temporary_prefix + secrets.token_hex(8))
        temporary.parent.mkdir(parents=True, exist_ok=True)
        with replacing(final, temporary):
            with temporary.open("wb") as file:
                file.writelines(chunks)
            sync(temporary)
            final.parent.mkdir(parents=True, exist_ok=True)
            if not replace and final.exists():
                raise FileExistsError
        sync(final.parent)
        sync(temporary.parent)


@contextmanager
def replacing(final: Path, partial: Path | None = None) -> Iterator[Path]:
    """Gives a path to write, which then takes the place of `final`. A reader never sees a part of it."""
    partial = partial or final.with_name(f".partial-{final.name}")
    try:
        yield partial
        partial.replace(final)
    finally:
        partial.unlink(missing_ok=True)


def read_chunks(path: Path, on_progress: Callable[[], object]) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            on_progress()
            yield chunk


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not (path.is_dir() and error.errno in _CANNOT_SYNC):
            raise
    finally:
        os.close(descriptor)


def _check_listable(pattern: str) -> None:
    """`glob` treats a folder that it cannot list as empty."""
    parts = pattern.split("/")
    first = next(depth for depth, part in enumerate(parts) if glob.has_magic(part))
    for depth in range(first, len(parts)):
        for folder in glob.glob("/".join(parts[: depth + (parts[depth] == "**")]) + "/", recursive=True):
            if not any(name.startswith(("_", "lost+found")) for name in folder.split("/")[first:]):
                try:
                    os.scandir(folder).close()
                except OSError as error:
                    raise StokerError(f"{folder} cannot be listed: {error.strerror}") from None
