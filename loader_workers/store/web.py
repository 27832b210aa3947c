"""Web servers, and the ranged requests that other stores over HTTP share with them."""

import re
import threading
import urllib.request
from collections.abc import Mapping
from typing import Any

from loader_workers.credentials import without_credentials
from loader_workers.errors import StokerError, require
from loader_workers.store import retries
from loader_workers.store.base import Stat, Store


class Web(Store):
    starts_in_a_child = False

    def _class(self) -> Any:
        require("aiohttp", "s3")
        return super()._class()

    def _connect(self, **more: Any) -> Any:
        return super()._connect(client_kwargs=session_options() | self._options.get("client_kwargs", {}))

    def is_pattern(self, path: str) -> bool:
        return False

    def stat(self, path: str) -> Stat:
        # A URL that is signed for GET refuses HEAD.
        return self._wait(self._get(self._fs, path, None, 0, 1, []), threading.Event())

    def stat_many(self, paths: list[str]) -> dict[str, Stat]:
        return {}

    def read_range(
        self, path: str, stat: Stat, start: int, stop: int, parts: list, closed: threading.Event
    ) -> None:
        self._wait(self._get(self._fs, path, stat, start, stop, parts), closed)

    @staticmethod
    async def _get(fs: Any, url: str, listed: Stat | None, start: int, stop: int, parts: list) -> Stat:
        headers = fs.kwargs.get("headers", {}) | range_headers(start, stop)
        options = fs.kwargs | {"headers": headers, "auto_decompress": False}
        # A signature covers the URL's exact text, and aiohttp would rewrite escapes such as %2F.
        is_signed = re.fullmatch(r"[!-~]+\?[!-~]+", url)
        target = require("yarl", "s3").URL(url, encoded=True) if is_signed else fs.encode_url(url)
        async with (await fs.set_session()).get(target, **options) as response:
            if response.status == 416 and not listed:
                return Stat(0, "")
            response.raise_for_status()
            if (size := file_size(response.headers)) is None:
                raise StokerError(f"{without_credentials(url)}: the server does not tell the file's size")
            stat = Stat(size, response.headers.get("ETag") or response.headers.get("Last-Modified", ""))
            if listed and stat != listed:
                raise retries.FileChanged
            await receive(response, start, stop, parts)
            return stat


def session_options() -> dict[str, Any]:
    """For an aiohttp session: Stoker's timeouts, and the environment's proxy."""
    aiohttp, seconds = require("aiohttp", "s3"), retries.TIMEOUT_SECONDS

    # `trust_env` would also read ~/.netrc, whose entries clash with an Authorization header.
    def request(method: str, url: Any, *, proxy: Any = None, **rest: Any) -> Any:
        return aiohttp.ClientRequest(method, url, proxy=proxy or _proxy_for(url), **rest)

    return {
        "timeout": aiohttp.ClientTimeout(sock_connect=seconds, sock_read=seconds),
        "request_class": request,
    }


def _proxy_for(url: Any) -> Any:
    proxy = urllib.request.getproxies().get(url.scheme)
    if not proxy or urllib.request.proxy_bypass(f"{url.host}:{url.port}"):
        return None
    return require("yarl", "s3").URL(proxy if "://" in proxy else f"http://{proxy}")


def range_headers(start: int, stop: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}


def file_size(headers: Mapping[str, str]) -> int | None:
    """The whole file's size, from the response to a ranged request."""
    size = headers.get("Content-Range", headers.get("Content-Length", "")).rpartition("/")[2]
    return int(size) if size.isdigit() else None


async def receive(response: Any, start: int, stop: int, parts: list) -> None:
    at = start if response.status == 206 else 0  # a server may ignore the range
    while at < stop and (part := await response.content.read(min(stop - at, 1 << 20))):
        parts.append(part[max(start - at, 0) :])
        at += len(part)
