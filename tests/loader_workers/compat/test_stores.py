"""Each test fails when fsspec, s3fs or gcsfs changes a private part that `compat/stores.py` uses."""

import os

import fsspec
import pytest
from fsspec.asyn import AsyncFileSystem, sync
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from loader_workers.compat import stores
from tests.web_stores import WebStores

CONTENT = bytes(range(100))


def test_a_url_gives_its_file_systems_options():
    options = stores.options_in_url(fsspec.get_filesystem_class("ftp"), "ftp://me@127.0.0.1:2121")
    assert options == {"host": "127.0.0.1", "port": 2121, "username": "me"}


def list_with_a_locked_folder(path):
    if path.endswith("locked"):
        raise PermissionError
    return [{"name": "top/locked", "type": "directory", "size": 0}]


class Locked(AbstractFileSystem):
    def ls(self, path, detail=True, **_):
        return list_with_a_locked_folder(path)


class AsyncLocked(AsyncFileSystem):
    async def _ls(self, path, detail=True, **_):
        return list_with_a_locked_folder(path)


@pytest.mark.parametrize("kind", [Locked, AsyncLocked])
def test_a_folder_that_cannot_be_listed_raises(kind):
    stores.raise_listing_errors(fs := kind(skip_instance_cache=True))
    with pytest.raises(PermissionError):
        fs.find("top")


def test_a_buffered_file_fetches_only_the_range():
    fetched = []

    class File(AbstractBufferedFile):
        def _fetch_range(self, start, end):
            fetched.append((start, end))
            return CONTENT[start:end]

    class Buffered(AbstractFileSystem):
        def _open(self, path, mode="rb", **_):
            return File(self, path, mode, size=len(CONTENT))

    assert stores.read_range(Buffered(), "a", 10, 20) == CONTENT[10:20] and fetched == [(10, 20)]


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Mocks on loopback, with one file."""
    for name in "AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK":
        monkeypatch.setenv(name, "true")
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    (tmp_path / "a").write_bytes(CONTENT)
    with WebStores(tmp_path) as mocks:
        yield mocks


def test_s3_gives_a_range_as_a_stream(served):
    url, options = served.place("s3", "a")
    fs, path = fsspec.url_to_fs(url, skip_instance_cache=True, **options)

    async def read():
        return await (await stores.s3_get(fs, path, "bytes=10-19"))["Body"].read()

    assert sync(fs.loop, read) == CONTENT[10:20]


def test_gcs_gives_a_range_as_a_stream(served):
    url, options = served.place("gs", "a")
    fs = pytest.importorskip("gcsfs.core").GCSFileSystem(skip_instance_cache=True, **options)

    async def read():
        async with await stores.gcs_get(fs, url, {"Range": "bytes=10-19"}) as response:
            return await response.content.read()

    assert sync(fs.loop, read) == CONTENT[10:20]
