"""Which errors are worth another try, how long to wait before it, and how to word an error safely."""

import errno
import http.client
import os
import re
import socket
import ssl
import time
from collections.abc import Collection, Iterator, Mapping
from email.utils import mktime_tz, parsedate_tz

EXAMPLE_PAUSES_SECONDS = (0.1, 0.5, 2.0)
"""Before each further try of a data set's example."""
REQUEST_PAUSES_SECONDS = (0.05, 0.2, 0.5, 1.0, 2.0, 4.0)
"""Before each further try of a request to a store that has made no progress."""
# Together these stay under the 30 seconds after which a silent loader is killed.
TIMEOUT_SECONDS = 6.0
LAST_TRY_SECONDS = 16.0

TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_TRANSIENT_TYPES = (ConnectionError, TimeoutError, http.client.IncompleteRead, ssl.SSLEOFError)
_TRANSIENT_ERRNOS = {
    *(errno.EIO, errno.EAGAIN, errno.EINTR, errno.EBUSY, errno.ESTALE, errno.EREMOTEIO),
    *(errno.ECOMM, errno.ENOLINK, errno.ENOBUFS, errno.ENOTCONN, errno.EADDRNOTAVAIL),
    *(errno.ENETDOWN, errno.ENETRESET, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH),
}
_TRANSIENT_NAMES = ("ConnectionError", "Timeout", "TimeoutError")  # HTTP clients have classes of their own
_BROKEN_CONNECTION_NAMES = (
    "ChunkedEncodingError",
    "ClientPayloadError",
    "ClientConnectionError",
    "HTTPClientError",
    "IncompleteReadError",
    "ProxyConnectionError",
    "TransportError",
)


class FileChanged(Exception):
    """The file's size or version differs from the listing's."""


def is_transient(error: BaseException) -> bool:
    """Whether the error, or an error that it wraps, is a passing fault of a network, a server or a disk."""
    for cause in _chain(error):
        if (status := _http_status(cause)) is not None:
            return status in TRANSIENT_STATUSES
        if isinstance(cause, socket.gaierror):
            return cause.errno == socket.EAI_AGAIN
        if (
            isinstance(cause, _TRANSIENT_TYPES)
            or (isinstance(cause, OSError) and cause.errno in _TRANSIENT_ERRNOS)
            or _has_class(cause, _TRANSIENT_NAMES)
        ):
            return True
    return False


def is_transient_at_store(error: BaseException) -> bool:
    """Any failed connection counts here. In a data set it may mean a dead link, whose row can be skipped."""
    return is_transient(error) or _has_class(error, _BROKEN_CONNECTION_NAMES)


def asked_seconds(error: BaseException) -> float | None:
    """The wait that a server's rate limit asks for: 0 if it names no time, and None for any other error."""
    for cause in _chain(error):
        if status := _http_status(cause):
            response = vars(cause).get("response")
            if not isinstance(response, dict):
                answer = cause if response is None else response
                return asked_by(status, getattr(answer, "headers", None) or {})
            # S3 calls its limit SlowDown. Its answer to HEAD has no body, so botocore gives the status.
            status = 429 if s3_code(cause) in ("SlowDown", "503") else status
            return asked_by(status, response["ResponseMetadata"].get("HTTPHeaders", {}))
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


def describe(error: Exception, path: str = "") -> str:
    """What went wrong at `path`, from the error's type and codes alone, since its message may quote a key."""
    code = s3_code(error.__cause__) or _http_status(error)
    name, detail = type(error).__name__, f" (the server answered {code})" if code else ""
    system_error = error if isinstance(error, OSError) and not code and (error.errno or 0) > 0 else None
    if system_error and os.path.isabs(file := str(system_error.filename)) and file != path:
        return f"{file}: {os.strerror(system_error.errno or 0)}"
    if isinstance(error, FileChanged) or code in (416, "InvalidRange"):
        return "the file has changed since it was listed; shards must stay as they are during a run"
    if isinstance(error, FileExistsError):
        return "another process has written the same file"
    if isinstance(error, FileNotFoundError) or code == 404:
        return f"no such {'bucket' if code == 'NoSuchBucket' else 'file'}{detail}"
    if code == 407 or "Proxy" in name:
        return (
            f"the request did not get through the proxy{detail}; check HTTP_PROXY, HTTPS_PROXY and NO_PROXY"
        )
    # gcsfs has no class for HTTP 403.
    if isinstance(error, PermissionError) or code in (401, 403) or str(error).startswith("Forbidden: "):
        return f"access was refused{detail}; check the credentials and their permissions"
    if name in ("NoCredentialsError", "PartialCredentialsError"):
        return "no credentials were found; set them, or for public shards pass storage_options={'anon': True}"
    if isinstance(error, TypeError) and (
        match := re.search(r"unexpected keyword argument '\w+'", str(error))
    ):
        return f"storage_options has an {match[0]}"
    return os.strerror(system_error.errno or 0) if system_error else name + detail


def s3_code(error: BaseException | None) -> str | None:
    """Such as "NoSuchBucket", from botocore's error, which is the `__cause__` of s3fs's."""
    response = getattr(error, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None


def _http_status(error: BaseException) -> int | None:
    """From wherever urllib, aiohttp, requests, httpx or botocore keeps it."""
    fields = vars(error)
    response = fields.get("response")
    if isinstance(response, dict):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:
        status = getattr(response, "status_code", None) or fields.get("status") or fields.get("code")
    return status if isinstance(status, int) and 400 <= status < 600 else None


def _has_class(error: BaseException, names: Collection[str]) -> bool:
    """By name, so that no optional library has to be imported."""
    return any(kind.__name__ in names for kind in type(error).__mro__)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        reason = vars(error).get("reason")  # urllib's
        error = reason if isinstance(reason, BaseException) else error.__cause__ or error.__context__
