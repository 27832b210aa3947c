"""Google Cloud Storage, through gcsfs and over HTTP alone."""

import threading
from typing import Any

from loader_workers.compat.stores import gcs_get
from loader_workers.store.base import Stat, Store
from loader_workers.store.retries import TRANSIENT_STATUSES, FileChanged
from loader_workers.store.web import file_size, range_headers, receive, session_options


class Gcs(Store):
    starts_in_a_child = False

    def _class(self) -> Any:
        """The default class adds gRPC, which hangs or crashes in a fork of any process that has used it."""
        super()._class()
        from gcsfs.core import GCSFileSystem

        return GCSFileSystem

    def _connect(self, **more: Any) -> Any:
        session = session_options() | {"raise_for_status": _raise_if_transient}
        return super()._connect(session_kwargs=session | self._options.get("session_kwargs", {}))

    def read_range(
        self, path: str, stat: Stat, start: int, stop: int, parts: list, closed: threading.Event
    ) -> None:
        fs = self._fs

        async def get() -> None:
            async with await gcs_get(fs, path, range_headers(start, stop)) as response:
                response.raise_for_status()
                version = response.headers.get("x-goog-generation", stat.version)
                if file_size(response.headers) != stat.size or version != stat.version:
                    raise FileChanged
                await receive(response, start, stop, parts)

        self._wait(get(), closed)


class ServerError(Exception):
    """gcsfs would retry aiohttp's own error by itself, without regard to Retry-After."""

    def __init__(self, response: Any) -> None:
        self.status, self.headers = response.status, response.headers


async def _raise_if_transient(response: Any) -> None:
    if response.status in TRANSIENT_STATUSES:
        response.release()
        raise ServerError(response)
