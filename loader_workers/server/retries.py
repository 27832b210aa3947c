"""Which errors of a data set are worth another try, and how often."""

import errno
import http.client
import socket
import ssl
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TypeVar

from loader_workers.plan.global_rng import restore_states, save_states

PAUSES_SECONDS = (0.1, 0.5, 2.0)
"""Before each further try of one example."""

_TRANSIENT_TYPES = (ConnectionError, TimeoutError, http.client.IncompleteRead, ssl.SSLEOFError)
_TRANSIENT_ERRNOS = {
    getattr(errno, name)
    for name in (
        *(
            "EIO",
            "EAGAIN",
            "EINTR",
            "EBUSY",
            "ESTALE",
            "EREMOTEIO",
            "ECOMM",
            "ENOLINK",
            "ENOBUFS",
            "ENOTCONN",
        ),
        *("ENETDOWN", "ENETRESET", "ENETUNREACH", "EHOSTDOWN", "EHOSTUNREACH", "EADDRNOTAVAIL"),
    )
    if hasattr(errno, name)
}
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_TRANSIENT_NAMES = ("ConnectionError", "Timeout", "TimeoutError")  # HTTP clients have classes of their own
_Result = TypeVar("_Result")


class Retries:
    """The retries of one permit."""

    def __init__(self, on_progress: Callable[[], object]) -> None:
        self.lines: list[str] = []
        """One for each error that was retried."""
        self._on_progress = on_progress
        self._tries = Counter[str]()

    def allow(self, error: BaseException, what: str) -> bool:
        """Whether to try `what` again after this error. If so, it has paused."""
        transient = is_transient(error)
        if self._tries[what] == len(PAUSES_SECONDS) or not (transient or _may_be_transient(error)):
            return False
        self.lines.append(" ".join(f"{what}: {type(error).__name__}: {error}".split())[:300])
        self._on_progress()
        if transient:
            time.sleep(PAUSES_SECONDS[self._tries[what]])
            self._on_progress()
        self._tries[what] += 1
        return True

    def call(self, work: Callable[[], _Result], what: str) -> _Result:
        """Each try starts with the global random generators as they were before the first."""
        states = save_states()
        while True:
            try:
                return work()
            except Exception as error:
                if not self.allow(error, what):
                    raise
            restore_states(states)


def is_transient(error: BaseException) -> bool:
    """Whether the error, or one that it wraps, is a fault of a network, a server or a disk."""
    for one in _chain(error):
        if (status := _http_status(one)) is not None:
            return status in _TRANSIENT_STATUSES
        if isinstance(one, socket.gaierror):
            return one.errno == socket.EAI_AGAIN
        if (
            isinstance(one, _TRANSIENT_TYPES)
            or (isinstance(one, OSError) and one.errno in _TRANSIENT_ERRNOS)
            or any(kind.__name__ in _TRANSIENT_NAMES for kind in type(one).__mro__)
        ):
            return True
    return False


def _may_be_transient(error: BaseException) -> bool:
    """A bare `OSError` does not tell, so it is retried with no pause. From Pillow it means a damaged file."""
    if type(error) is not OSError or error.errno is not None:
        return False
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return not (frames and frames[-1].f_globals.get("__name__", "").startswith("PIL."))


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        reason = vars(error).get("reason")  # urllib's
        error = reason if isinstance(reason, BaseException) else error.__cause__ or error.__context__


def _http_status(error: BaseException) -> int | None:
    """Where urllib, aiohttp, requests, httpx and botocore keep it."""
    fields = vars(error)
    response = fields.get("response")
    if isinstance(response, dict):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:
        status = getattr(response, "status_code", None) or fields.get("status") or fields.get("code")
    return status if isinstance(status, int) and 400 <= status < 600 else None
