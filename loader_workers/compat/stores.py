"""The private parts of fsspec, s3fs and gcsfs that `loader_workers.store` needs."""

from functools import partial
from typing import Any

from loader_workers.errors import require


def options_in_url(filesystem_class: Any, url: str) -> dict[str, Any]:
    """Such as a host and a user. `fsspec.url_to_fs` reads them too, but takes no choice of class."""
    return filesystem_class._get_kwargs_from_urls(url)


def raise_listing_errors(fs: Any) -> None:
    """By default, `find` and `glob` silently leave out a folder that they fail to list."""
    walk = "_walk" if fs.async_impl else "walk"
    setattr(fs, walk, partial(getattr(fs, walk), on_error="raise"))


def read_range(fs: Any, path: str, start: int, stop: int) -> bytes:
    """fsspec's default `cat_file` reads through a buffer, which would fetch 5 MiB more and drop them."""
    spec = require("fsspec.spec", "shards")
    if getattr(fs.cat_file, "__func__", None) is not spec.AbstractFileSystem.cat_file:
        return fs.cat_file(path, start=start, end=stop)
    with fs.open(path, "rb") as file:
        if isinstance(file, spec.AbstractBufferedFile):
            return file._fetch_range(start, stop)
        file.seek(start)
        return file.read(stop - start)


async def s3_get(fs: Any, path: str, byte_range: str) -> dict[str, Any]:
    """S3's response, with its body unread. s3fs's public calls lose what arrived before a failure."""
    bucket, key, _ = fs.split_path(path)
    return await fs._call_s3("get_object", Bucket=bucket, Key=key, Range=byte_range, **fs.req_kw)


async def gcs_get(fs: Any, path: str, headers: dict[str, str]) -> Any:
    """aiohttp's response, with its body unread. gcsfs's public calls retry for longer than a loader may."""
    session = await fs._set_session()
    return await session.get(fs.url(path), headers=fs._get_headers(headers), params=fs._get_params({}))
