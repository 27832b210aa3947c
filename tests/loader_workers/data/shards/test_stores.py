"""`Shards` over S3, HTTP and other file systems: broken connections, credentials and the disk cache."""

import errno
import os
import pickle
import signal
import traceback
from pathlib import Path

import fsspec
import pytest
from torch.utils.data import DataLoader

from loader_workers.credentials import without_credentials
from loader_workers.data.shards import Shards, _cache
from loader_workers.data.shards._base import Partition
from loader_workers.errors import StokerError
from loader_workers.store import retries
from tests.object_store import KEY, SECRET, STALL, Cut, ObjectStore
from tests.shard_files import epoch, ids, write_shard, write_shards


@pytest.fixture(scope="module")
def server():
    with ObjectStore() as store:
        yield store


@pytest.fixture
def store(server, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(retries, "REQUEST_PAUSES_SECONDS", (0.0,) * 3)
    server.reset()
    return server


@pytest.fixture(params=["s3", "http"])
def remote(request, store):
    """Uploads a folder, and makes `Shards` of a pattern in it."""

    def make(folder, pattern, **options):
        url = store.upload(folder, "again")
        if request.param == "s3":
            return Shards(f"{url}/{pattern}", storage_options=store.options, **options)
        return Shards(f"{store.endpoint}/again/{pattern}", **options)

    return make


def cached_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.range"))


@pytest.mark.parametrize("suffix", ["tar", "parquet", "jsonl.zst"])
def test_a_store_with_broken_connections_gives_the_same_rows_as_the_disk(tmp_path, store, remote, suffix):
    local = Shards(write_shards(tmp_path, suffix, [20, 0, 9]))
    store.cut_every = 3
    moved = remote(tmp_path, f"{{000..002}}.{suffix}")
    assert moved.fingerprint() == local.fingerprint() and epoch(moved, 2) == epoch(local, 2)


def test_forked_workers_read_what_their_parent_listed(tmp_path, store):
    url = store.upload(write_shards(tmp_path, "jsonl", [20, 20]))
    shards = pickle.loads(pickle.dumps(Shards(url, storage_options=store.options)))
    assert sorted(ids(DataLoader(shards, None, num_workers=2))) == sorted(ids(shards)) == list(range(40))


def test_a_broken_read_goes_on_from_where_it_was(tmp_path, store, remote):
    size = write_shard(tmp_path / "a.jsonl.gz", range(500)).stat().st_size
    shards = remote(tmp_path, "a.jsonl.gz", shuffle=False)
    store.reset()
    store.faults += [Cut(100), 503, Cut(0), *[Cut(50)] * 5]  # more than the tries, but with progress
    assert ids(shards) == list(range(500))
    starts = [0, 100, 100, 100, 150, 200, 250, 300, 350]
    assert [request.range for request in store.downloads] == [f"bytes={at}-{size - 1}" for at in starts]


def test_a_read_with_no_answer_is_tried_again(tmp_path, store, remote, monkeypatch):
    monkeypatch.setattr(retries, "TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(retries, "REQUEST_PAUSES_SECONDS", (0.0,) * 30)  # on a busy machine, more time out
    write_shard(tmp_path / "a.jsonl", range(5))
    shards = remote(tmp_path, "a.jsonl")
    store.faults.append(STALL)
    assert len(epoch(shards)) == 5 and not store.faults


def test_a_store_that_stays_down_is_an_error_every_time(tmp_path, store, remote):
    write_shard(tmp_path / "a.jsonl", range(5))
    rows = remote(tmp_path, "a.jsonl").open(Partition(0, 1, 0))
    store.faults += [500] * 4
    for _ in range(2):
        with pytest.raises(StokerError, match=r"again/a\.jsonl: gave up after 4 tries"):
            next(rows)


def test_a_read_that_was_suspended_past_its_deadline_is_tried_again(tmp_path, store, remote, monkeypatch):
    write_shard(tmp_path / "a.jsonl", range(5))
    shards = remote(tmp_path, "a.jsonl")
    monkeypatch.setattr(retries, "LAST_TRY_SECONDS", -1)
    store.faults.append(500)
    assert len(epoch(shards)) == 5 and not store.faults


def test_a_file_that_changed_since_the_listing_is_refused(tmp_path, store, remote):
    path = write_shard(tmp_path / "a.jsonl", range(5))
    os.utime(path, (0, 0))
    sources = [remote(tmp_path, "a.jsonl"), Shards(path)]
    path.write_text(path.read_text().replace("x", "y"))
    store.upload(tmp_path, "again")
    for shards in sources:
        with pytest.raises(StokerError, match=r"a\.jsonl: the file has changed"):
            epoch(shards)


def test_a_web_server_may_ignore_ranges(tmp_path, store):
    local = Shards(write_shard(tmp_path / "a.jsonl", range(100)))
    store.upload(tmp_path, "plain")
    store.ignoring_ranges = True
    assert epoch(Shards(f"{store.endpoint}/plain/a.jsonl")) == epoch(local)


def test_many_keys_take_one_listing_and_one_download(tmp_path, store):
    for number in range(12):
        write_shard(tmp_path / f"flat/{number:02}.jsonl", [number])
        write_shard(tmp_path / f"deep/{number:02}/part.jsonl", [number])
    url = store.upload(tmp_path)
    for pattern in ("flat/{00..11}.jsonl", "deep/{00..11}/part.jsonl", "flat/*.jsonl", "deep"):
        store.reset()
        assert Shards(f"{url}/{pattern}", storage_options=store.options).num_shards == 12
        assert len(store.requests) < 8 and len(store.downloads) == 1
    with pytest.raises(StokerError, match=r"flat/12\.jsonl: no such file"):
        Shards(f"{url}/flat/{{00..12}}.jsonl", storage_options=store.options)
    with pytest.raises(StokerError, match=r"no file matches s3://.*/flat/\*\.tar"):
        Shards(f"{url}/flat/*.tar", storage_options=store.options)


def test_no_credential_is_shown_or_kept(tmp_path, store):
    write_shard(tmp_path / "data/a.jsonl", range(5))
    url = store.upload(tmp_path / "data", "private")
    signed = store.endpoint.replace("//", f"//{KEY}:{SECRET}@") + f"/private/a.jsonl?token={SECRET}"
    shown = []
    for files, options in (
        (f"{url}/*.jsonl", store.options),
        (f"{url}/a.jsonl", store.options),
        (signed, {}),
    ):
        store.refusing = False
        shards = Shards(files, storage_options=options, cache=tmp_path / "cache")
        assert len(list(shards)) == 5
        shown += [repr(shards), shards.state_dict(), *(tmp_path / "cache").iterdir()]
        uncached = Shards(files, storage_options=options)
        store.refusing = True
        for fail, arguments in (
            (list, [uncached]),
            (lambda f, o: Shards(f, storage_options=o), [files, options]),
        ):
            with pytest.raises(StokerError, match=r"private/.\.jsonl: access was refused") as caught:
                fail(*arguments)
            assert caught.value.__context__ is None
            shown += traceback.format_exception(caught.value)
    assert KEY not in str(shown) and SECRET not in str(shown)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:p@ss/w?rd@host/a.tar?X-Amz-Signature=1", "https://host/a.tar"),
        ("https://token@host:80/a@b.tar", "https://host:80/a@b.tar"),
        ("az://box/a?.tar?sig=1", "az://box/a"),
        ("hf://datasets/me/set@main/a?.tar", "hf://datasets/me/set@main/a?.tar"),
    ],
)
def test_urls_are_shown_without_credentials(url, shown):
    assert without_credentials(url) == shown


def test_any_fsspec_file_system_will_do(tmp_path):
    local, url = Shards(write_shards(tmp_path, "tar", [20, 9])), f"memory://{tmp_path.name}"
    for path in tmp_path.iterdir():
        fsspec.filesystem("memory").pipe(f"{url}/{path.name}", path.read_bytes())
    assert epoch(Shards(url)) == epoch(Shards(f"{url}/*.tar")) == epoch(local)
    with pytest.raises(StokerError, match="cannot use nowhere:// URLs"):
        Shards("nowhere://a.tar")


@pytest.mark.parametrize("suffix", ["tar", "parquet", "jsonl.gz"])
def test_the_cache_spares_later_epochs_the_download(tmp_path, store, suffix):
    local = Shards(write_shards(tmp_path / "data", suffix, [30, 30]))
    shards = Shards(store.upload(tmp_path / "data"), storage_options=store.options, cache=tmp_path / "cache")
    assert epoch(shards, 2, seed=0) == epoch(local, 2, seed=0)
    store.reset()
    assert epoch(shards, 2, seed=1) == epoch(local, 2, seed=1) and not store.requests


def test_a_small_cache_keeps_its_bound_and_still_helps(tmp_path, store):
    url = store.upload(write_shards(tmp_path / "data", "jsonl", [10] * 10, pad=1000))
    shards = Shards(url, storage_options=store.options, cache=tmp_path / "cache", cache_bytes=55_000)
    for seed, downloads in enumerate([10, 5, 5]):
        store.reset()
        assert len(epoch(shards, seed=seed)) == 100 and len(store.downloads) == downloads
    assert 50_000 < cached_bytes(tmp_path / "cache") <= 55_000


def test_the_cache_serves_nothing_stale_or_damaged(tmp_path):
    path, cache = write_shard(tmp_path / "a.jsonl", range(5)), tmp_path / "cache"
    os.utime(path, (0, 0))
    before = epoch(Shards(path, cache=cache))
    (entry,) = cache.glob("*.range")
    for damaged in (entry.read_bytes()[:-9], entry.read_bytes().replace(b"x", b"z"), b""):
        entry.write_bytes(damaged)
        assert epoch(Shards(path, cache=cache)) == before
    path.write_text(path.read_text().replace("x", "y"))
    assert epoch(Shards(path, cache=cache)) == epoch(Shards(path)) != before


def test_only_idle_entries_of_other_data_make_room(tmp_path):
    (tmp_path / "notes.txt").write_text("not the cache's")
    _cache.Cache(tmp_path, 150, "old").put("key", bytes(100))
    for is_idle in (False, True):
        for path in tmp_path.iterdir() if is_idle else ():
            os.utime(path, (0, 0))
        cache = _cache.Cache(tmp_path, 150, "new")
        cache.put("key", bytes(100))
        assert (cache.get("key") is not None) == is_idle and cached_bytes(tmp_path) <= 150
    assert (tmp_path / "notes.txt").exists()


def test_a_killed_writer_or_a_full_disk_does_no_harm(tmp_path, monkeypatch):
    shards = Shards(write_shard(tmp_path / "a.jsonl", range(5)), cache=tmp_path / "cache")
    if not (child := os.fork()):
        try:
            Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
            epoch(shards)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", full)
        assert len(epoch(shards)) == 5 and not cached_bytes(tmp_path / "cache")
    assert len(epoch(shards)) == 5 and cached_bytes(tmp_path / "cache")
    assert len(list((tmp_path / "cache").iterdir())) == 2  # the entry and the count of bytes


def test_a_rows_origin_can_be_found_after_the_last_row(remote, tmp_path):
    rows = iter(remote(write_shards(tmp_path, "jsonl", [20]), "000.jsonl"))
    origin = rows.keep_origins()
    for number, locate in [(row["id"], origin()) for row in rows]:
        found = locate()
        assert found["line"] == number + 1
        assert found["file"].startswith(("s3://", "http://")) and found["file"].endswith("/again/000.jsonl")
