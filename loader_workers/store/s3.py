"""S3 and the stores that speak its protocol, through s3fs."""

import posixpath
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from loader_workers.compat.stores import s3_get
from loader_workers.errors import require
from loader_workers.store import retries
from loader_workers.store.base import Stat, Store

PART_BYTES = 16 << 20
_UPLOAD_ATTEMPTS = 10
"""For each request of an upload. botocore's pauses between them add up to about a minute."""


class S3(Store):
    starts_in_a_child = False

    def _class(self) -> Any:
        require("s3fs", "s3")
        return super()._class()

    def _connect(self, **more: Any) -> Any:
        # The libraries' own retries would begin each range again, and outlast the loader.
        return self._client(1, connect_timeout=retries.TIMEOUT_SECONDS, read_timeout=retries.TIMEOUT_SECONDS)

    def _client(self, attempts: int, **config: Any) -> Any:
        """`storage_options` override fsspec's configuration, which overrides these settings."""
        given = require("fsspec", "shards").config.conf.get("s3", {}) | self._options
        config |= {"retries": {"mode": "standard", "total_max_attempts": attempts}}
        config |= {"max_pool_connections": 64} | given.get("config_kwargs", {})
        options = {"max_concurrency": 4, "default_block_size": PART_BYTES} | given
        fs = super()._connect(**options | {"config_kwargs": config})
        fs.retries = min(attempts, 2)  # s3fs's own attempts, which multiply botocore's
        fs.connect()
        return fs

    def read_range(
        self, path: str, stat: Stat, start: int, stop: int, parts: list, closed: threading.Event
    ) -> None:
        fs = self._fs

        async def get() -> None:
            response = await s3_get(fs, path, f"bytes={start}-{stop - 1}")
            try:
                size = int(response.get("ContentRange", f"/{stat.size}").rpartition("/")[2])
                if size != stat.size or stat.version not in ("", self._version(response)):
                    raise retries.FileChanged
                while part := await response["Body"].read(1 << 20):
                    parts.append(part)
            finally:
                response["Body"].close()

        self._wait(get(), closed)


class CopyingS3(S3):
    """Lists only whole folders that it is asked for. S3 Express demands that, and so may a key's policy."""

    _has_conditional_writes = True

    def _connect(self, **more: Any) -> Any:
        return self._client(2, read_timeout=60)  # more attempts would hide a dead store for minutes

    @cached_property
    def _uploads(self) -> Any:
        """A client with more attempts, since one part that fails for good costs the whole file."""
        return self._client(_UPLOAD_ATTEMPTS, read_timeout=60)

    def files_in(self, folder: str) -> dict[str, Stat]:
        found, page, prefix = {}, dict[str, str](), _key(f"{folder}/")
        while True:
            answer = self._request("list_objects_v2", Prefix=prefix, **page)
            for file in answer.get("Contents", ()):
                found[file["Key"].removeprefix(prefix)] = Stat(file["Size"], self._version(file))
            if not answer.get("IsTruncated"):
                return found
            page = {"ContinuationToken": answer["NextContinuationToken"]}

    def abort_uploads(self, folder: str, is_ours: Callable[[str], object]) -> None:
        with suppress(OSError):  # the credentials may not allow it
            answer = self._request("list_multipart_uploads", Prefix=_key(f"{folder}/"))
            for upload in answer.get("Uploads", ()):
                if is_ours(posixpath.basename(upload["Key"])):
                    self._request("abort_multipart_upload", Key=upload["Key"], UploadId=upload["UploadId"])

    def upload(self, file: Path, path: str) -> None:
        part_bytes = max(PART_BYTES, file.stat().st_size // 9000)  # S3 takes at most 10,000 parts
        put = partial(
            self._uploads.put_file, str(file), path, chunksize=part_bytes, callback=self._callback()
        )
        if self._has_conditional_writes:
            try:
                return put(mode="create")
            except OSError as error:
                if retries.s3_code(error.__cause__) != "NotImplemented":
                    raise
                self._has_conditional_writes = False
        put()

    def _request(self, method: str, **fields: str) -> dict[str, Any]:
        answer = self._fs.call_s3(method, Bucket=self.origin.partition("://")[2], **fields, **self._fs.req_kw)
        self.on_progress()
        return answer


def _key(path: str) -> str:
    return path.partition("/")[2]
