"""Google Cloud Storage, through gcsfs and over HTTP alone."""

import threading
from typing import Any

from loader_workers.data.shards._remote.generic import Fsspec
from loader_workers.data.shards._remote.web import file_size, range_headers, receive, session_options
from loader_workers.data.shards._stores import Changed, Stat
from loader_workers.server.retries import TRANSIENT_STATUSES


class Gcs(Fsspec):
    starts_in_a_child = False

    def _class(self) -> Any:
        """The default class adds gRPC, which hangs or crashes in a fork of any process that has used it."""
        super()._class()
        from gcsfs.core import GCSFileSystem

        return GCSFileSystem

    def _connect(self, **more: Any) -> Any:
        session = session_options() | {"raise_for_status": _raise_if_transient}
        return super()._connect(session_kwargs=session | self._options.get("session_kwargs", {}))

    def read(
        self, path: str, stat: Stat, start: int, stop: int, parts: list, closed: threading.Event
    ) -> None:
        """`cat_file` would begin a broken range again, with pauses that outlast the loader."""
        fs = self._fs
        options = {"headers": fs._get_headers(range_headers(start, stop)), "params": fs._get_params({})}

        async def get() -> None:
            async with (await fs._set_session()).get(fs.url(path), **options) as response:
                response.raise_for_status()
                version = response.headers.get("x-goog-generation", stat.version)
                if file_size(response.headers) != stat.size or version != stat.version:
                    raise Changed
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
