"""S3 and the stores that speak its protocol, through s3fs."""

import threading
from typing import Any

from loader_workers.data.shards import _stores
from loader_workers.data.shards._remote.generic import Fsspec
from loader_workers.data.shards._stores import Changed, Stat
from loader_workers.errors import require


class S3(Fsspec):
    starts_in_a_child = False

    def _class(self) -> Any:
        require("s3fs", "s3")
        return super()._class()

    def _connect(self, **more: Any) -> Any:
        # The libraries' own retries would begin each range again, and outlast the loader.
        config = {"connect_timeout": _stores.TIMEOUT_SECONDS, "read_timeout": _stores.TIMEOUT_SECONDS}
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
                    raise Changed
                while part := await response["Body"].read(1 << 20):
                    parts.append(part)
            finally:
                response["Body"].close()

        self._wait(get(), closed)
