"""Which rows `Shards` gives, in which order, and how it gets back to a place."""

import copy
import gzip
import json
import pickle
import random
import shutil
import subprocess
import sys
import threading
import tracemalloc
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader

from loader_workers.data.shards import Shards, mix
from loader_workers.data.shards._base import Partition
from loader_workers.errors import StokerError
from loader_workers.plan.seeds import derive
from loader_workers.store.disk import Disk
from tests.harness import ROOT, wait_until
from tests.shard_files import SUFFIXES, drain, epoch, ids, write_shard, write_shards

UNEVEN = [150, 0, 1, 37, 0, 12]
ONLY = Partition(0, 1, 0)


@pytest.fixture
def reads(monkeypatch):
    """The path and size of each read from disk."""
    seen, read = [], Disk.read_range

    def spy(self, path, stat, start, stop, *rest):
        seen.append((path, stop - start))
        read(self, path, stat, start, stop, *rest)

    monkeypatch.setattr(Disk, "read_range", spy)
    return seen


def reading_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("shards")}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_each_row_comes_once_for_any_number_of_partitions(tmp_path, suffix):
    write_shards(tmp_path, suffix, UNEVEN)
    shuffled, plain = Shards(tmp_path, window_bytes=40_000), Shards(tmp_path, shuffle=False)
    for partitions in (1, 2, 7, 50):
        assert sorted(ids(epoch(shuffled, partitions, seed=partitions))) == list(range(200))
        assert sorted(ids(epoch(plain, partitions))) == list(range(200))
    assert ids(epoch(plain)) == list(range(200))
    assert ids(epoch(plain, 3, seed=1)) == ids(epoch(plain, 3, seed=2))
    assert ids(epoch(shuffled, seed=1)) == ids(epoch(shuffled, seed=1)) != ids(epoch(shuffled, seed=2))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_cursor_goes_on_with_the_same_rows(tmp_path, suffix):
    shards = Shards(write_shards(tmp_path, suffix, UNEVEN), window_bytes=30_000)
    rows, cursors, found = shards.open(ONLY), [], []
    for _ in range(200):
        cursors.append(json.dumps(rows.cursor()))
        found.append(next(rows))
    assert drain(rows) == drain(shards.open(ONLY, rows.cursor())) == []
    assert max(map(len, cursors)) < 150
    for place in range(0, 200, 23):
        again = shards.open(ONLY, json.loads(cursors[place]))
        assert json.dumps(again.cursor()) == cursors[place]
        assert list(islice(again, 5)) == found[place : place + 5]
        assert drain(shards.open(ONLY, again.cursor())) == found[place + 5 :]


@pytest.mark.parametrize("suffix", ["tar", "parquet", "jsonl"])
def test_one_big_file_feeds_many_partitions_evenly(tmp_path, suffix):
    shards = Shards(write_shard(tmp_path / f"all.{suffix}", range(1000, 3000)))
    counts = [len(drain(shards.open(Partition(n, 8, 0)))) for n in range(8)]
    assert shards.num_shards >= 64 and sum(counts) == 2000 and max(counts) - min(counts) <= 50


def test_whole_files_are_dealt_by_size(tmp_path):
    for number, count in enumerate([400, 100, 100, 100, 100]):
        lines = (json.dumps({"id": random.Random(n).getrandbits(200)}) + "\n" for n in range(count))
        (tmp_path / f"{number}.jsonl.gz").write_bytes(gzip.compress("".join(lines).encode()))
    assert [len(drain(Shards(tmp_path).open(Partition(n, 2, 5)))) for n in range(2)] == [400, 400]


@pytest.mark.parametrize("files", [1, 10])
def test_data_sorted_by_class_is_mixed_in_every_partition(tmp_path, files):
    shards = Shards(write_shards(tmp_path, "tar", [2000 // files] * files), window_bytes=200_000)
    for number in range(4):
        labels = [id // 200 for id in ids(drain(shards.open(Partition(number, 4, 0))))]
        kinds = [len(set(labels[start : start + 32])) for start in range(0, len(labels) - 32, 32)]
        assert sum(kinds) / len(kinds) > 9  # a perfect shuffle has 9.7 of the 10 classes in a batch


def test_few_compressed_files_that_are_sorted_are_mixed_in_every_partition(tmp_path):
    shards = Shards(write_shards(tmp_path, "tar.gz", [200] * 10), window_bytes=200_000)
    assert (shards.num_shards, shards.map(dict).num_shards) == (3, 10)
    for partitions in 3, 8:
        found = [ids(drain(shards.open(Partition(number, partitions, 0)))) for number in range(partitions)]
        assert all(len({id // 200 for id in one[:32]}) >= 3 for one in found)
        assert sorted(id for one in found for id in one) == list(range(2000))


def test_ten_sources_take_about_the_memory_of_one(tmp_path):
    paths, peaks = sorted(write_shards(tmp_path, "jsonl", [500] * 10, pad=2000).iterdir()), []
    for count in 1, 10:
        source = mix([Shards(paths[at::count], window_bytes=2_000_000) for at in range(count)])
        tracemalloc.start()
        assert sum(1 for _ in islice(source, 3000)) == 3000
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


@pytest.mark.parametrize(("order", "expected"), [(1, 8954507045398232918), (2, 2065893793798616538)])
def test_the_order_of_a_mix_is_a_stored_format(tmp_path, order, expected):
    """Order 1 is that of release 0e2fe13."""
    sizes = {"tar": UNEVEN, "jsonl": [3]}
    sources = [Shards(write_shards(tmp_path / one, one, sizes[one]), window_bytes=40_000) for one in sizes]
    partitions = (mix(sources, [9, 1]).open(Partition(number, 3, 7, order)) for number in range(3))
    assert derive(*(id for rows in partitions for id in ids(drain(rows)))) == expected


def test_the_order_is_a_stored_format(tmp_path):
    """If this fails, checkpoints would resume at other rows. Raise ORDER with the new numbers."""
    found = []
    for suffix in ("tar", "jsonl"):
        shards = Shards(write_shards(tmp_path / suffix, suffix, UNEVEN), window_bytes=40_000)
        found += [derive(*ids(epoch(shards, 3, seed=7))), shards.fingerprint()]
    assert found == [
        4695578944806289418,
        "6c640b11fa468c9146833ce04fe2c02c",
        4202800453136783916,
        "b0b76e4f4bc5df1ee1e5847b4642dd64",
    ]


def test_a_dataloader_gives_each_row_once_and_a_seed_settles_the_order(tmp_path):
    shards = pickle.loads(pickle.dumps(Shards(write_shards(tmp_path, "parquet", UNEVEN), seed=3)))
    next(held := iter(shards))  # its threads must not trouble the forked workers

    def order(torch_seed):
        generator = torch.Generator().manual_seed(torch_seed)
        loader = DataLoader(shards, 16, num_workers=2, generator=generator)
        return torch.cat([batch["id"] for batch in loader]).tolist()

    first = order(0)
    assert sorted(first) == list(range(200)) and order(1) == first
    shards.set_epoch(1)
    assert order(0) != first and len(drain(held)) == 199


def test_copies_keep_their_own_positions(tmp_path):
    shards = Shards(write_shards(tmp_path, "jsonl", UNEVEN))
    whole, one, other = list(shards), copy.deepcopy(shards), copy.deepcopy(shards)
    assert list(islice(one, 30)) == whole[:30]
    other.load_state_dict(one.state_dict())
    assert list(other) == whole[30:]


def test_start_up_opens_only_the_first_file_and_a_window_only_some(tmp_path, reads):
    shards = Shards(write_shards(tmp_path, "jsonl", [1] * 600))
    assert [path for path, _ in reads] == [str(tmp_path / "000.jsonl")]
    next(iter(shards))
    assert len(reads) <= 1 + 2 * 128


@pytest.mark.parametrize("suffix", ["tar", "jsonl"])
def test_resuming_late_reads_a_few_windows(tmp_path, reads, suffix):
    shards = Shards(write_shard(tmp_path / f"a.{suffix}", range(2000), pad=5000), window_bytes=200_000)
    rows = shards.open(ONLY)
    assert len(list(islice(rows, 1800))) == 1800
    rows.close()
    reads.clear()
    next(shards.open(ONLY, rows.cursor()))
    assert sum(size for _, size in reads) < 4_000_000  # of 10 MB or more


def test_memory_is_the_same_for_ten_times_the_data(tmp_path):
    peaks = []
    for count in (400, 4000):
        shards = Shards(
            write_shard(tmp_path / f"{count}.jsonl", range(count), pad=5000), window_bytes=400_000
        )
        tracemalloc.start()
        assert sum(1 for _ in shards) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 2 * peaks[0]


def test_closing_or_dropping_an_iterator_ends_its_threads(tmp_path):
    shards, before = Shards(write_shards(tmp_path, "tar", UNEVEN), window_bytes=20_000), reading_threads()
    closed, dropped = shards.open(ONLY), shards.open(ONLY)
    assert next(closed) == next(dropped) and reading_threads() - before
    closed.close()
    del dropped
    wait_until(lambda: not reading_threads() - before)
    with pytest.raises(StokerError, match="closed"):
        next(closed)


def test_closing_waits_for_no_thread_since_the_garbage_collector_may_do_it(tmp_path):
    rows = Shards(write_shards(tmp_path, "tar", UNEVEN), window_bytes=20_000).open(ONLY)
    next(rows)
    rows._pool.submit((held := threading.Event()).wait)
    rows.close()
    held.set()
    with pytest.raises(StokerError, match="closed"):
        next(rows)


def test_a_program_that_leaves_an_iterator_open_exits_quietly(tmp_path):
    write_shards(tmp_path, "parquet", UNEVEN)
    program = f"""
from loader_workers.data.shards import Shards
next(rows := iter(Shards({str(tmp_path)!r}, window_bytes=9000)))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, cwd=ROOT)
    assert (result.returncode, result.stderr) == (0, b"")


def test_the_fingerprint_follows_the_data_and_not_its_place(tmp_path):
    here = write_shards(tmp_path / "here", "jsonl", [5, 5])
    there = shutil.copytree(here, tmp_path / "there", copy_function=shutil.copy)
    same = Shards(here).fingerprint()
    assert Shards(f"{there}/*.jsonl", cache=tmp_path / "cache").fingerprint() == same
    options = [{"shuffle": False}, {"seed": 1}, {"columns": ["id"]}, {"window_bytes": 9}]
    others = [Shards(here, **one) for one in options] + [Shards(sorted(here.iterdir(), reverse=True))]
    (there / "000.jsonl").write_text((here / "000.jsonl").read_text().replace("x", "y"))
    write_shard(here / "001.jsonl", range(6))
    assert len({same, *(one.fingerprint() for one in [*others, Shards(there), Shards(here)])}) == 8


@pytest.mark.parametrize("suffix", ["tar", "jsonl"])
def test_even_a_little_sorted_data_gives_every_partition_every_class(tmp_path, suffix):
    shards = Shards(write_shards(tmp_path, suffix, [48] * 5, pad=20_000))
    for number in range(8):
        assert {id // 48 for id in ids(drain(shards.open(Partition(number, 8, 0))))} == set(range(5))
