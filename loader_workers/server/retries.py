"""Which errors of a data set are worth another try, and how often."""

import errno
import http.client
import re
import socket
import ssl
import threading
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import TypeVar

from loader_workers.credentials import hide
from loader_workers.plan.global_rng import restore_states, save_states
from loader_workers.sources.throttling import Patience, wait_until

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
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_TRANSIENT_NAMES = ("ConnectionError", "Timeout", "TimeoutError")  # HTTP clients have classes of their own
_Result = TypeVar("_Result")


class Retries:
    """The retries of one permit."""

    def __init__(self, on_progress: Callable[[], object]) -> None:
        self.lines: list[str] = []
        """One for each error that was retried."""
        self._on_progress = on_progress
        self._tries = Counter[str]()
        self._patience = defaultdict[str, Patience](Patience)

    def allow(self, error: BaseException, what: str) -> bool:
        """Whether to try `what` again after this error. If so, it has paused."""
        if asked := asked_seconds(error):
            if (seconds := self._patience[what].next_pause(asked)) is None:
                return False
            self._note(error, what)
            return wait_until(time.monotonic() + seconds, threading.Event())
        transient = is_transient(error)
        if self._tries[what] == len(PAUSES_SECONDS) or not (transient or _may_be_transient(error)):
            return False
        self._note(error, what)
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

    def _note(self, error: BaseException, what: str) -> None:
        self.lines.append(" ".join(hide(f"{what}: {type(error).__name__}: {error}").split())[:300])
        self._on_progress()


def is_transient(error: BaseException) -> bool:
    """Whether the error, or one that it wraps, is a fault of a network, a server or a disk."""
    for one in _chain(error):
        if (status := http_status(one)) is not None:
            return status in TRANSIENT_STATUSES
        if isinstance(one, socket.gaierror):
            return one.errno == socket.EAI_AGAIN
        if (
            isinstance(one, _TRANSIENT_TYPES)
            or (isinstance(one, OSError) and one.errno in _TRANSIENT_ERRNOS)
            or any(kind.__name__ in _TRANSIENT_NAMES for kind in type(one).__mro__)
        ):
            return True
    return False


def asked_seconds(error: BaseException) -> float | None:
    """The wait that a server's rate limit asks for: 0 if it names no time, and None for any other error."""
    for one in _chain(error):
        if status := http_status(one):
            response = vars(one).get("response")
            if not isinstance(response, dict):
                return asked_by(status, getattr(one if response is None else response, "headers", None) or {})
            # S3 calls its limit SlowDown. Its answer to HEAD has no body, so botocore gives the status.
            is_slow_down = response.get("Error", {}).get("Code") in ("SlowDown", "503")
            return asked_by(
                429 if is_slow_down else status, response["ResponseMetadata"].get("HTTPHeaders", {})
            )
    return None


def asked_by(status: int, headers: Mapping[str, str]) -> float | None:
    """As `asked_seconds`, for an HTTP response."""
    if status not in (429, 503):
        return None
    fields = {name.lower(): value.strip() for name, value in headers.items()}
    after = fields.get("retry-after", "")
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", after):
        return float(after)
    if date := parsedate_tz(after):
        sent = parsedate_tz(fields.get("date", ""))  # the server's clock may differ from this machine's
        return max(mktime_tz(date) - (mktime_tz(sent) if sent else time.time()), 0.0)
    if renewal := re.search(r"\br=0; *t=([0-9]+)", fields.get("ratelimit", "")):  # as the Hub sends it
        return float(renewal[1])
    return 0.0 if status == 429 else None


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


def http_status(error: BaseException) -> int | None:
    """Where urllib, aiohttp, requests, httpx and botocore keep it."""
    fields = vars(error)
    response = fields.get("response")
    if isinstance(response, dict):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:
        status = getattr(response, "status_code", None) or fields.get("status") or fields.get("code")
    return status if isinstance(status, int) and 400 <= status < 600 else None
