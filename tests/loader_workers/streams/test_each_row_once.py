"""Sources that are right in a plain loop, and wrong with several workers or after a careless probe."""

import itertools
import os
import queue as queues
import random
import subprocess
import threading

import pytest
from torch.utils.data import ChainDataset, IterableDataset, get_worker_info

from loader_workers import BatchQueue, StokerError
from loader_workers.data.shards import Shards
from loader_workers.server import builder
from tests.harness import wait_until
from tests.loader_workers.streams.test_batch_queue import Source
from tests.shard_files import ids, write_shards

SEEN = set()


def own_part(rows):
    worker = get_worker_info()
    return rows[worker.id :: worker.num_workers] if worker else rows


def shuffled_by_worker(_):
    """As Lhotse's."""
    worker = get_worker_info()
    return random.Random(worker.id if worker else 0).sample(range(400), 400)


def shuffled_then_split(_):
    return own_part(random.sample(range(400), 400))


def in_shards():
    return Source(lambda _: own_part(range(400)), num_shards=4)


def rows_of(queue):
    return sorted(row for batch in queue for row in batch.tolist())


@pytest.mark.parametrize(
    ("source", "partitions"),
    [
        (Source(shuffled_by_worker), 1),
        (Source(shuffled_then_split), 1),
        (Source(shuffled_then_split, num_shards=4), 1),
        (Source(lambda _: range(400), num_shards=4), 1),
        (Source(lambda one: itertools.islice(one.inner, 50), inner=in_shards(), num_shards=4), 1),
        (ChainDataset([in_shards(), Source(lambda _: range(400, 410))]), 1),
        (in_shards(), 4),
    ],
)
def test_by_default_an_epoch_has_the_rows_of_a_plain_loop(source, partitions, caplog):
    with caplog.at_level("INFO", "stoker"), BatchQueue(source, 8, loaders=0) as queue:
        assert rows_of(queue) == rows_of(queue) == sorted(source)
    assert queue.state_dict()["layout"]["partitions"] == partitions
    assert ("To read it in parallel" in caplog.text) == (partitions == 1)


class Forwarding(IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        if name == "inner":
            raise AttributeError(name)
        return getattr(self.inner, name)

    def __iter__(self):
        return itertools.islice(self.inner, 10)


class Extending(Shards):
    def __iter__(self):
        return itertools.islice(super().__iter__(), 10)


@pytest.mark.parametrize("limited", [lambda files: Forwarding(Shards(files)), Extending])
def test_code_around_shards_runs_once_over_all_rows(tmp_path, limited):
    with BatchQueue(
        limited(write_shards(tmp_path, "jsonl", [20] * 4)), 8, loaders=0, collate_fn=ids
    ) as queue:
        assert sum(map(len, queue)) == 10


def is_new(number):
    return number not in SEEN and not SEEN.add(number)


def without_duplicates():
    return Source(lambda _: filter(is_new, [*range(400), *range(400)]))


@pytest.fixture
def forgets():
    yield
    SEEN.clear()


@pytest.mark.filterwarnings("ignore:the train data gave other rows")
@pytest.mark.parametrize("loaders", [0, 1])
def test_a_filter_that_remembers_its_rows_loses_none_to_the_probe(loaders, forgets):
    with BatchQueue(without_duplicates(), 8, loaders=loaders) as queue:
        assert rows_of(queue) == list(range(400))
        with pytest.raises(StokerError, match="If it remembers the rows"):  # a plain loop would get none
            rows_of(queue)


@pytest.mark.filterwarnings("ignore:the train data gave other rows")
def test_shards_with_such_a_filter_get_one_partition_or_are_refused(tmp_path, forgets):
    source = Shards(write_shards(tmp_path, "jsonl", [50] * 4)).filter(lambda row: is_new(row["id"] % 100))
    with BatchQueue(source, 8, loaders=0, partitions=2) as queue, pytest.raises(StokerError, match="disturb"):
        list(queue)
    with BatchQueue(source, 8, loaders=2, collate_fn=ids) as queue:
        assert sorted(number % 100 for batch in queue for number in batch) == list(range(100))


def test_a_known_batch_leaves_no_trace_in_a_data_set_with_a_length(forgets):
    def collate(numbers):
        return [number for number in numbers if is_new(number)]

    with BatchQueue(range(12), 4, loaders=0, collate_fn=collate) as queue:
        queue.load_state_dict(queue.state_dict() | {"first_batch": {"batch[0]": "another run's"}})
        assert list(itertools.chain(*queue)) == list(range(12))


def test_the_probe_leaves_no_process_behind(tmp_path):
    def rows(_):
        if os.getpid() != here:
            with open(tmp_path / "ids", "a") as file:
                print(os.getpid(), subprocess.Popen(["sleep", "600"]).pid, file=file)
        return range(4)

    def is_running(process):
        state = subprocess.run(["ps", "-o", "stat=", "-p", process], capture_output=True, text=True).stdout
        return state[:1] not in ("", "Z")

    here = os.getpid()
    with BatchQueue(Source(rows), 4, loaders=0) as queue:
        assert rows_of(queue) == [0, 1, 2, 3]
        wait_until(lambda: not any(map(is_running, (tmp_path / "ids").read_text().split())))


def test_with_no_loaders_a_source_that_hangs_in_a_fork_is_read_here(monkeypatch):
    asked, answers = queues.Queue(), queues.Queue()

    def serve():
        for number in iter(asked.get, None):
            answers.put(number)

    monkeypatch.setattr(builder, "_INLINE_FORK_SECONDS", 0.1)
    threading.Thread(target=serve, daemon=True).start()
    source = Source(lambda _: (asked.put(number) or answers.get() for number in range(20)))
    with BatchQueue(source, 4, loaders=0) as queue:
        assert rows_of(queue) == list(range(20))
    asked.put(None)


def test_an_edited_stage_is_noticed_at_an_epochs_end(tmp_path):
    shards = Shards(write_shards(tmp_path, "jsonl", [40]))
    with BatchQueue(shards.map(lambda row: row["id"]), 8, loaders=0) as queue:
        list(queue)
    with BatchQueue(shards.map(lambda row: -row["id"]), 8, loaders=0) as edited:
        edited.load_state_dict(queue.state_dict())
        with pytest.raises(StokerError, match="first batch now differs"):
            list(edited)


def test_a_fingerprint_does_not_hide_other_code_in_a_data_set_with_a_length():
    class Marked(list):
        def fingerprint(self):
            return "the same"

    with BatchQueue(Marked(range(8)), 4, loaders=0) as queue:
        list(queue)
    with BatchQueue(Marked(range(1, 9)), 4, loaders=0) as edited, pytest.raises(StokerError, match="differs"):
        edited.load_state_dict(queue.state_dict())
