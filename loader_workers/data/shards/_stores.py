"""Where files are kept: the local disk, and the retries and error messages that all stores share.

A library's error may quote a URL or a key, so neither its message nor the error itself leaves `Store.retry`.
"""

import glob
import os
import re
import threading
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from loader_workers.credentials import without_credentials
from loader_workers.errors import StokerError
from loader_workers.server.retries import asked_seconds, http_status, is_transient
from loader_workers.sources import throttling

PAUSES_SECONDS = (0.05, 0.2, 0.5, 1.0, 2.0, 4.0)
"""Before each further try of a request that has made no progress."""
# Together these stay under the 30 seconds after which a silent loader is killed.
TIMEOUT_SECONDS = 6.0
_LAST_TRY_SECONDS = 16.0
_BROKEN_CONNECTIONS = {
    "ChunkedEncodingError",
    "ClientPayloadError",
    "ClientConnectionError",
    "HTTPClientError",
    "IncompleteReadError",
    "ProxyConnectionError",
    "TransportError",
}
_Result = TypeVar("_Result")

_not_before: dict[str, float] = {}
"""By origin, the `time.monotonic()` until which a store's rate limit holds back this process's threads."""


class Closed(StokerError):
    """Ends a thread whose iterator was closed."""


class Changed(Exception):
    """The file is not the one that was listed."""


class Stat(NamedTuple):
    size: int
    version: str
    """An ETag or a time of change. Empty where the store tells neither."""


class Store:
    """The local disk. Paths are absolute, and a `Stat` of None stands for a folder."""

    origin = ""
    threads = 2
    starts_in_a_child = False
    """Whether start-up's requests must be made by a process of their own."""

    def prepare_child(self) -> None:
        """Called first in that process."""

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
        _check_listable(pattern)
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
            raise Changed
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
        patience = throttling.Patience()
        while True:
            if self.wait_for_turn(closed):
                failures, since = 0, time.monotonic()
            try:
                return work()
            except StokerError:
                raise
            except Exception as error:
                problem, transient = _describe(error), _is_transient(error)
                asked = asked_seconds(error)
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
            is_late = failures > 1 and time.monotonic() - since > _LAST_TRY_SECONDS
            if failures == len(PAUSES_SECONDS) or is_late:
                raise StokerError(f"{self.show(path)}: gave up after {failures + 1} tries: {problem}")
            if closed.wait(PAUSES_SECONDS[failures]):
                raise Closed
            failures += 1

    def hold_back(self, asked_seconds: float, patience: throttling.Patience, path: str) -> None:
        """After the store has refused a request for its rate. Raises if that request cannot wait so long."""
        if (seconds := patience.next_pause(asked_seconds)) is None:
            raise StokerError(
                f"{self.show(path)}: the store limits the rate of requests"
                + f", and asks for a wait of {asked_seconds:,.0f} s" * bool(asked_seconds)
                + f"; a request waits {throttling.LIMIT_SECONDS:g} s at most, and this one has waited "
                f"{patience.waited_seconds:.0f} s. Try again later, or raise the quota, as by logging in"
            )
        _not_before[self.origin] = max(_not_before.get(self.origin, 0.0), time.monotonic() + seconds)

    def wait_for_turn(self, closed: threading.Event) -> bool:
        """Whether it had to wait."""
        waited = False
        while (end := _not_before.get(self.origin, 0.0)) > time.monotonic():
            if not (waited := throttling.wait_until(end, closed)):
                raise Closed
        return waited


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
    if not match and (slip := re.search(r"([\w+-]+):/", local := url.removeprefix("file://"))):
        start = Store().path(local[: slip.end()])
        if not os.path.exists(start) and not glob.glob(start):
            raise StokerError(  # the rest of the name is not shown, since it may hold a password
                f"the name of the shards has '{slip[0]}' in it, but is no URL and no local path; give a URL "
                f"as a string that starts with '{slip[1]}://', since a Path drops one of the slashes"
            )
    if "::" in url and not match and not os.path.exists(path := Store().path(url)) and not glob.glob(path):
        raise StokerError(f"{without_credentials(url)}: '::' does not join names; {as_list}")
    return match[0] if match else ""


def _check_listable(pattern: str) -> None:
    """`glob` takes a folder that it cannot list for an empty one."""
    parts = pattern.split("/")
    first = next(depth for depth, part in enumerate(parts) if glob.has_magic(part))
    for depth in range(first, len(parts)):
        for folder in glob.glob("/".join(parts[: depth + (parts[depth] == "**")]) + "/", recursive=True):
            if not any(name.startswith(("_", "lost+found")) for name in folder.split("/")[first:]):
                try:
                    os.scandir(folder).close()
                except OSError as error:
                    raise StokerError(f"{folder} cannot be listed: {error.strerror}") from None


def _is_transient(error: Exception) -> bool:
    return is_transient(error) or any(kind.__name__ in _BROKEN_CONNECTIONS for kind in type(error).__mro__)


def _describe(error: Exception) -> str:
    """What went wrong, from the error's type and codes alone."""
    answer = getattr(error.__cause__, "response", None)
    code = answer.get("Error", {}).get("Code") if isinstance(answer, dict) else http_status(error)
    name, detail = type(error).__name__, f" (the server answered {code})" if code else ""
    if isinstance(error, Changed) or code in (416, "InvalidRange"):
        return "the file has changed since it was listed; shards must stay as they are during a run"
    if isinstance(error, FileNotFoundError) or code == 404:
        return f"no such file{detail}"
    if code == 407 or "Proxy" in name:
        return (
            f"the request did not get through the proxy{detail}; check HTTP_PROXY, HTTPS_PROXY and NO_PROXY"
        )
    # gcsfs has no class for HTTP 403.
    if isinstance(error, PermissionError) or code in (401, 403) or str(error).startswith("Forbidden: "):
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
