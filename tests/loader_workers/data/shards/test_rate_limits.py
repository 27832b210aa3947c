"""A store that limits the rate of requests is waited for, and the wait is neither a hang nor a stall."""

import signal
import threading
import time
from contextlib import ExitStack
from email.utils import formatdate
from urllib.error import HTTPError

import pytest

from loader_workers import DataLoader
from loader_workers.client.admission import KnownBatch
from loader_workers.client.open_feed import open_feed
from loader_workers.data.shards import Shards
from loader_workers.errors import Starved, StokerError
from loader_workers.fleet.waiting import Timeouts, Wait
from loader_workers.protocol.messages import Permit
from loader_workers.server.counters import RESTARTS
from loader_workers.server.retries import Retries
from loader_workers.spec import DataSpec, Stream
from loader_workers.store import throttling
from loader_workers.store.retries import asked_by
from tests.harness import Started, loader_host, start, wait_until
from tests.jobs.fetched import Requested
from tests.shard_files import epoch, ids, write_shard

JOB = "tests.jobs.fetched:job"
FIRST_EXAMPLE = Permit("batch", "train", ids=bytes(8))
NOON = "Wed, 30 Dec 2026 12:00:00 GMT"


@pytest.fixture
def url(stores):
    write_shard(stores.folder / "a.jsonl", range(8))
    return stores.place("http", "a.jsonl")[0]


def refuse_once(stores, seconds, after=0):
    """Refuse the request that follows `after` others, and all that come too early. Returns their list."""
    seen = len(stores.requests)
    return stores.refuse(
        429, {"Retry-After": str(seconds)}, seconds, lambda _: len(stores.requests) > seen + after
    )


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (429, {"Retry-After": "120"}, 120),
        (503, {"retry-after": "7"}, 7),
        (429, {"Retry-After": NOON.replace(":00 ", ":45 "), "Date": NOON}, 45),
        (429, {"Retry-After": "Thu, 01 Jan 1970 00:00:00 GMT"}, 0),
        (429, {"RateLimit": '"resolvers";r=0;t=55'}, 55),
        (429, {"RateLimit": '"resolvers";r=9;t=55', "Retry-After": "soon"}, 0),
        (503, {}, None),
        (404, {"Retry-After": "1"}, None),
    ],
)
def test_the_wait_is_read_from_the_response(status, headers, seconds):
    assert asked_by(status, headers) == seconds


@pytest.mark.parametrize("status", [429, 503])
def test_no_request_comes_before_the_time_that_the_store_named(stores, url, protocol, status):
    files, options = stores.place(protocol, "a.jsonl")
    shards = Shards(files, storage_options=options)
    refused = stores.refuse(status, {"Retry-After": "0.15"}, 0.15)
    assert sorted(ids(epoch(shards))) == list(range(8)) and len(refused) == 1


def test_a_wait_past_the_limit_is_an_error_at_once(stores, url, protocol):
    files, options = stores.place(protocol, "a.jsonl")
    shards = Shards(files, storage_options=options)
    stores.rule = lambda _: (429, {"Retry-After": formatdate(time.time() + 3600.9, usegmt=True)})
    for fail in lambda: epoch(shards), lambda: Shards(files, storage_options=options):
        with pytest.raises(StokerError, match=r"asks for a wait of 3,\d+ s; a request waits 600 s at most"):
            fail()


@pytest.mark.parametrize(("name", "status"), [("http", 429), ("s3", 503)])
def test_a_limit_that_names_no_time_outlasts_the_ordinary_tries(stores, url, name, status, monkeypatch):
    monkeypatch.setattr(throttling, "FIRST_BACKOFF_SECONDS", 1e-4)
    files, options = stores.place(name, "a.jsonl")
    shards, left = Shards(files, storage_options=options), [(status, {})] * 8
    stores.rule = lambda _: left.pop() if left else None
    assert len(epoch(shards)) == 8
    monkeypatch.setattr(throttling, "LIMIT_SECONDS", 1e-3)
    stores.rule = lambda _: (status, {})
    with pytest.raises(StokerError, match=r"a\.jsonl: the store limits the rate of requests; "):
        epoch(shards)


def test_one_refusal_holds_back_the_other_threads(stores, url):
    first, second = Shards(url), Shards(url)
    refused, is_waiting = refuse_once(stores, 0.5), threading.Event()
    with throttling.calling(is_waiting.set):
        thread = threading.Thread(target=epoch, args=[first])
        thread.start()
        is_waiting.wait()
        assert len(epoch(second)) == 8
        thread.join()
    assert len(refused) == 1


def test_a_data_sets_own_error_is_retried_for_as_long_as_it_names_a_wait():
    retries = Retries(lambda: None)
    short, long = (HTTPError("", 429, "", {"Retry-After": wait}, None) for wait in ("0.01", "601"))
    assert all(retries.allow(short, "example 1") for _ in range(5))
    assert not retries.allow(long, "example 1")


def test_only_the_time_without_a_rate_limit_counts_as_a_stall(caplog):
    wait = Wait("a batch", Timeouts(wait_seconds=3, stall_seconds=5), 0)
    for now in range(1, 106):
        wait.advance(now, throttled=now <= 100)
        wait.check(now <= 100, str)
    assert "waiting for a batch for 5 s: a store limits the rate of requests" in caplog.text
    wait.advance(106)
    with pytest.raises(Starved, match="stall_timeout_seconds"):
        wait.check(False, str)


def poll_until(feeds, condition):
    wait_until(lambda: [feed.poll(0) for feed in feeds] and condition())


@pytest.mark.parametrize("is_opening", [True, False])
def test_all_ranks_of_a_machine_see_the_wait_and_its_loader_is_not_killed(stores, url, is_opening):
    def factory():
        return Shards(url) if is_opening else Requested(url)

    refused, shared = refuse_once(stores, 500), []
    spec, timeouts = DataSpec({"train": Stream(factory)}), Timeouts(hang_seconds=0.7, reissue_seconds=0.7)
    with ExitStack() as stack:
        owner, other = feeds = [
            open_feed(
                stack, spec, timeouts, workers=workers, exchange=lambda own: shared.extend(own) or shared
            )
            for workers in (2, 0)
        ]
        if not is_opening:
            other.describe()
            other.release(FIRST_EXAMPLE)
        poll_until(feeds, lambda: owner.throttled and other.throttled)
        end = time.monotonic() + (0 if is_opening else 1.5)
        poll_until(feeds, lambda: time.monotonic() > end)
        assert len(refused) == 1 and not any(cells[RESTARTS] for cells in owner.local.worker_counters)


def test_a_host_tells_its_ranks_of_the_wait_even_before_it_has_joined(stores, url):
    host = loader_host(JOB, "--job.url", url, "--job.indexed", True)
    with ExitStack() as stack:
        feed = open_feed(stack, DataSpec({"train": Stream(list)}), Timeouts(), hosts=[host.address])
        feed.require([KnownBatch(FIRST_EXAMPLE, {})])
        refuse_once(stores, 500)
        poll_until([feed], lambda: feed.throttled)
        assert not feed.loaders


def test_a_data_loaders_worker_waits(stores, url):
    loader = DataLoader(Shards(url), None, num_workers=1)
    refused = refuse_once(stores, 0.3)
    assert sorted(ids(loader)) == list(range(8)) and len(refused) == 1


@pytest.mark.parametrize("local", [0, 1])
def test_a_stop_signal_ends_the_wait(stores, url, tmp_path, local):
    words = ["--out", tmp_path / "out", "--steps", 10**6, "--batch.size", 2, "--loaders.local", local]
    run = start(JOB, "--job.url", url, *words)
    wait_until(lambda: len(stores.requests) > 12, lambda: run.output)
    refused = refuse_once(stores, 500)
    wait_until(lambda: refused)
    run.kill(number=signal.SIGTERM)
    assert run.finish().code == 128 + signal.SIGTERM and (tmp_path / "out/checkpoints/latest").exists()


def read_until_interrupted(words):
    rows = iter(Shards(words[0]))
    try:
        next(rows)
    except KeyboardInterrupt:
        threading._shutdown()  # as Python does at its exit, while the iterator is still open


@pytest.mark.parametrize("after", [0, 2])
def test_ctrl_c_ends_a_program_whose_threads_wait(stores, url, after):
    refused = refuse_once(stores, 500, after)
    program = Started(f"{__name__}:read_until_interrupted", [url])
    wait_until(lambda: refused)
    program.kill(number=signal.SIGINT)
    assert ("KeyboardInterrupt" in program.finish().output) == (after == 0)
