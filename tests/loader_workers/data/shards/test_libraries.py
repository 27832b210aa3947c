"""`Shards` through each store's own library: downloads, forks, proxies and credentials."""

import base64
import logging
import os
import traceback
from typing import ClassVar

import fsspec
import huggingface_hub
import pytest
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from loader_workers import BatchQueue
from loader_workers.data.shards import Shards
from loader_workers.errors import StokerError
from loader_workers.store import retries
from tests.shard_files import epoch, ids, write_shard, write_shards

SECRET = "s3cr3t"


class Plain(AbstractFileSystem):
    """The disk, with fsspec's defaults. Like gRPC, it fails in a fork of a process that has used it."""

    protocol = "plain"
    users: ClassVar = []
    fetched: ClassVar = []

    def ls(self, path, detail=True, **_):
        self.users.append(os.getpid())
        assert self.users[0] == os.getpid()
        if path.endswith("locked"):
            raise PermissionError
        return fsspec.filesystem("file").ls(path, detail)

    def _open(self, path, mode="rb", **_):
        return PlainFile(self, path, mode)


class PlainFile(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        self.fs.fetched.append(data := fsspec.filesystem("file").cat_file(self.path, start, end))
        return data


@pytest.fixture
def plain(tmp_path):
    fsspec.register_implementation("plain", Plain, clobber=True)
    Plain.users, Plain.fetched = [], []
    return f"plain://{write_shards(tmp_path, 'jsonl', [300, 300], pad=1000)}"


def forked_ids(shards):
    with BatchQueue(shards, 50, loaders=2, collate_fn=ids) as queue:
        return sorted(number for batch in queue for number in batch)


def test_a_library_that_does_not_survive_a_fork_is_first_used_in_the_loaders(plain):
    assert forked_ids(Shards(plain)) == list(range(600)) and not Plain.users


def test_a_library_that_kills_its_process_is_named(plain, monkeypatch):
    monkeypatch.setattr(Plain, "ls", lambda *_, **__: os._exit(1))
    with pytest.raises(StokerError, match="the process that opens plain:// died"):
        Shards(plain)


def test_a_folder_that_a_library_cannot_list_is_an_error(plain, tmp_path):
    (tmp_path / "locked").mkdir()
    for files in plain, f"{plain}/**/*.jsonl":
        with pytest.raises(StokerError, match="access was refused"):
            Shards(files)


def test_fsspecs_read_ahead_is_not_fetched(plain, tmp_path):
    assert len(epoch(Shards(plain, window_bytes=1 << 20))) == 600
    assert sum(map(len, Plain.fetched)) < 2 * sum(path.stat().st_size for path in tmp_path.iterdir())


def test_each_store_gives_the_disks_rows_for_little_more_than_their_bytes(stores, protocol):
    path = write_shard(stores.folder / "a b.tar", range(300), pad=2000)
    url, options = stores.place(protocol, path.name)
    local, remote = (Shards(one, storage_options=options, window_bytes=1 << 20) for one in (path, url))
    stores.sent_bytes = 0
    assert epoch(remote) == epoch(local) and remote.fingerprint() == local.fingerprint()
    assert stores.sent_bytes < 1.3 * path.stat().st_size


def test_a_file_that_is_replaced_by_one_of_its_size_is_refused(stores, protocol):
    path = write_shard(stores.folder / "a.jsonl", range(5))
    url, options = stores.place(protocol, path.name)
    shards = Shards(url, storage_options=options)
    os.utime(path, (1, 1))
    with pytest.raises(StokerError, match=r"a\.jsonl: the file has changed"):
        epoch(shards)


def test_googles_store_is_read_without_grpc(stores):
    core = pytest.importorskip("gcsfs.core")
    url, options = stores.place("gs", write_shard(stores.folder / "a.jsonl", range(5)).name)
    shards = Shards(url, storage_options=options)
    assert type(shards._files[0].store._fs) is core.GCSFileSystem
    assert forked_ids(shards) == list(range(5))


@pytest.mark.parametrize("bypass", [False, True])
def test_the_environments_proxy_is_used(stores, protocol, monkeypatch, bypass):
    """The mock is its own proxy."""
    write_shard(stores.folder / "a.jsonl", range(5))
    monkeypatch.setenv("HTTP_PROXY", stores.endpoint.replace("//", "//me:pass@"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1" if bypass else "other.invalid")
    url, options = stores.place(protocol, "a.jsonl")
    huggingface_hub.close_session()  # its client reads the environment only once
    try:
        assert len(epoch(Shards(url, storage_options=options))) == 5
    finally:
        huggingface_hub.close_session()
    seen = {(one.target.startswith("http://"), one.headers["Proxy-Authorization"]) for one in stores.requests}
    assert seen == {(False, None) if bypass else (True, basic("me:pass"))}


def test_https_goes_through_its_proxy_whose_password_is_not_shown(stores, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", stores.endpoint.replace("http://", f"me:{SECRET}@"))
    stores.rule = lambda _: (407, {})
    with pytest.raises(StokerError, match=r"through the proxy \(the server answered 407\)") as caught:
        Shards("https://127.0.0.1:1/a.jsonl")
    assert [request[:2] for request in stores.requests] == [("CONNECT", "127.0.0.1:1")]
    assert SECRET not in str(traceback.format_exception(caught.value))


def basic(credentials):
    return f"Basic {base64.b64encode(credentials.encode()).decode()}"


@pytest.mark.parametrize(
    ("user", "query", "options", "expected"),
    [
        ("{}@", "", {}, lambda secret: basic(f"{secret}:")),
        ("me:{}%2F@", "", {}, lambda secret: basic(f"me:{secret}/")),
        ("", "?id=a@b&sig={}%2F%7e", {}, lambda secret: f"id=a@b&sig={secret}%2F%7e"),
        ("me:x@", "?id=a@b&sig={}", {}, lambda secret: f"id=a@b&sig={secret}"),
        ("", "", {"Authorization": "Bearer {}"}, lambda secret: f"Bearer {secret}"),
    ],
)
def test_a_credential_is_sent_but_never_kept_so_it_may_change(
    stores, tmp_path, monkeypatch, caplog, user, query, options, expected
):
    def shards(secret):
        url = f"{stores.endpoint.replace('//', f'//{user}')}/files/a.jsonl{query}".format(secret)
        headers = {name: value.format(secret) for name, value in options.items()}
        return Shards(url, storage_options={"headers": headers}, cache=tmp_path / "cache")

    def accept(secret):
        sent = lambda request: request.target.partition("?")[2] or request.headers["Authorization"]  # noqa: E731
        stores.rule = lambda request: None if sent(request) == expected(secret) else (401, {})

    (tmp_path / "netrc").write_text("default login other password other")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    caplog.set_level(logging.INFO)
    write_shard(stores.folder / "a.jsonl", range(20))
    accept(SECRET)
    with BatchQueue(first := shards(SECRET), 5, loaders=0, collate_fn=ids) as queue:
        batches = iter(queue)
        next(batches)
        state, rest = queue.state_dict(), list(batches)
    accept(f"{SECRET}2")
    with pytest.raises(StokerError, match=r"files/a\.jsonl: access was refused") as caught:
        shards(SECRET)
    second, stores.sent_bytes = shards(f"{SECRET}2"), 0
    with BatchQueue(second, 5, loaders=0, collate_fn=ids) as queue:
        queue.load_state_dict(state)
        assert list(queue) == rest and not stores.sent_bytes
    kept = [first, state, caplog.text, traceback.format_exception(caught.value), *tmp_path.glob("cache/*")]
    assert SECRET not in str(kept)


def test_files_that_only_a_query_tells_apart_have_their_own_cache_entries(stores, tmp_path, monkeypatch):
    def read(store, path, stat, start, stop, parts, closed):
        parts.append(b'{"id": %s}' % path[-1].encode())

    (stores.folder / "a.jsonl").write_text('{"id": 0}')
    shards = Shards(f"{stores.endpoint}/files/a.jsonl?part={{1,2}}", cache=tmp_path / "cache", shuffle=False)
    monkeypatch.setattr(type(shards._files[0].store), "read_range", read)
    assert ids(shards) == ids(shards) == [1, 2]


def test_a_broken_connection_to_the_hub_is_tried_again(stores, monkeypatch):
    monkeypatch.setattr(retries, "REQUEST_PAUSES_SECONDS", (0.0,))
    url, options = stores.place("hf", write_shard(stores.folder / "a.jsonl", range(5)).name)
    shards, faults = Shards(url, storage_options=options), [ConnectionError]

    def hang_up(request):
        if request.range and faults:
            raise faults.pop()

    stores.rule = hang_up
    assert len(epoch(shards)) == 5 and not faults
