"""`Shards` under a `DataLoader`: a new order in each epoch, and each row on one rank."""

import json
from itertools import islice

import pytest
import torch.distributed as dist
from torch.utils import data

from loader_workers import BatchQueue, DataLoader, StokerError, use_in_accelerate
from loader_workers.data.shards import Shards, mix
from loader_workers.data.shards._base import Partition
from loader_workers.plan.seeds import derive
from tests.harness import Started
from tests.loader_workers.data_loader.differential import MARKS, seeded
from tests.loader_workers.streams.streams import Deaths
from tests.shard_files import drain, ids, write_shard, write_shards

pytestmark = [pytest.mark.filterwarnings("error:DataLoader. "), *MARKS]
ROWS = list(range(120))
FORKED = {"num_workers": 2, "multiprocessing_context": "fork"}
PERSISTENT = FORKED | {"persistent_workers": True}


class Wrapper(data.IterableDataset):
    def __init__(self, inner, passes=1):
        self.inner, self.passes = inner, passes

    def __iter__(self):
        for _ in range(self.passes):
            yield from self.inner


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("shards"), "jsonl", [50, 10, 30, 30])


def loader_of(source, kind=DataLoader, seed=0, **options):
    return kind(source, 4, collate_fn=ids, generator=seeded(seed), **options)


def rows(loader, batches=None):
    return [row for batch in islice(loader, batches) for row in batch]


def as_rank(monkeypatch, rank, ranks):
    monkeypatch.setenv("RANK", str(rank))
    monkeypatch.setenv("WORLD_SIZE", str(ranks))


@pytest.mark.parametrize(("options", "seed"), [({}, None), (PERSISTENT, None), (FORKED, 3)])
def test_each_epoch_has_its_own_order_through_deaths_and_a_resume(folder, options, seed):
    def make(deaths=lambda: None):
        source = mix([Shards(folder, seed=seed).map(lambda row: deaths() or row)], epoch="exactly_once")
        return loader_of(Wrapper(source), **options)

    unbroken = make()
    epochs = [rows(unbroken) for _ in range(3)]
    assert len(set(map(tuple, epochs))) == 3 and all(sorted(epoch) == ROWS for epoch in epochs)
    deaths = Deaths(85 if options else 0)
    first, second = make(deaths), make()
    assert [rows(first), rows(first, 24)] == [epochs[0], epochs[1][:96]] and deaths.all_happened()
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    iter(second)
    assert [rows(second), rows(second)] == [epochs[1][96:], epochs[2]]


@pytest.mark.parametrize("options", [{}, PERSISTENT])
def test_set_epoch_rules_even_in_persistent_workers_and_resumes(folder, options):
    shards, other = Shards(folder, seed=1), Shards(folder, seed=1)
    first, second = loader_of(Wrapper(shards), **options), loader_of(Wrapper(other), **options)
    epochs = [shards.set_epoch(epoch) or rows(first) for epoch in (5, 2, 5)]
    assert epochs[0] == epochs[2] != epochs[1]
    start = rows(first, 1)
    second.load_state_dict(first.state_dict())
    assert start + rows(second) == epochs[0]


def test_torchs_loader_a_bare_loop_and_a_wrapper_that_repeats_get_new_orders_too(folder):
    for options in {}, PERSISTENT:
        theirs, ours = (loader_of(Shards(folder), kind, **options) for kind in (data.DataLoader, DataLoader))
        first, second = rows(theirs), rows(theirs)
        assert [rows(ours), rows(ours)] == [first, second] and first != second
    some = Shards(folder).take(10)
    assert set(ids(some)) != set(ids(some))
    some.set_epoch(1)
    assert ids(some) == ids(some)
    twice = rows(loader_of(Wrapper(Shards(folder), passes=2)))
    assert twice[:120] != twice[120:]


def test_a_state_from_before_epochs_were_counted_keeps_its_one_order(folder):
    order = ids(drain(Shards(folder).open(Partition(0, 1, derive(0, 0)))))
    state = loader_of(Shards(folder)).state_dict() | {"epoch": 3}
    del state["seeding"]
    for taken in 0, 8:
        loader = loader_of(Wrapper(Shards(folder)))
        loader.load_state_dict(state)
        assert rows(loader) == order[taken:] and rows(loader, 2) == order[:8]
        state = loader.state_dict()


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz", "parquet", "tar"])
def test_shares_hold_each_row_once_whatever_the_ranks_seeds_and_epochs(tmp_path, monkeypatch, suffix):
    many = write_shards(tmp_path / "many", suffix, [40, 10, 30, 20, 3, 7], pad=3000)
    one = write_shard(tmp_path / f"one.{suffix}", range(110, 120))
    found, taken = [], []
    for rank in range(3):
        as_rank(monkeypatch, rank, 3)
        sources = [Shards(files, seed=rank, split_by_rank=True).map(dict) for files in (many, one)]
        source = mix(sources, epoch="exactly_once")
        source.set_epoch(rank)
        start = ids(islice(source, 5))
        source.load_state_dict(state := source.state_dict())
        found += start + ids(source)
        taken += ids(sources[1].take(7))
    assert sorted(found) == ROWS and len(set(taken)) == len(taken) == 7
    as_rank(monkeypatch, 0, 3)
    source.load_state_dict(state)
    with pytest.raises(StokerError, match="that of rank 2 of 3, and this is rank 0 of 3"):
        iter(source)


def test_under_accelerate_ranks_read_all_rows_in_one_order_and_a_split_is_refused(folder, monkeypatch):
    accelerate = pytest.importorskip("accelerate.data_loader")
    monkeypatch.setattr(accelerate, "DataLoader", data.DataLoader)
    as_rank(monkeypatch, 1, 2)
    use_in_accelerate()
    one, other = (rows(loader_of(Shards(folder), seed=seed, num_workers=1)) for seed in (0, 1))
    assert one == other and sorted(one) == ROWS
    with pytest.raises(StokerError, match="give Shards split_by_rank=False"):
        accelerate.DataLoader(Shards(folder, split_by_rank=True))


def test_ranks_with_other_workers_share_one_small_file(tmp_path, monkeypatch):
    source, found = Shards(write_shard(tmp_path / "one.jsonl", range(71)), split_by_rank=True), []
    for rank, workers in enumerate([0, 2]):
        as_rank(monkeypatch, rank, 2)
        found += rows(loader_of(source, num_workers=workers))
    assert sorted(found) == list(range(71))


def test_accelerates_own_loader_deals_out_one_order_whatever_the_ranks_seeds(folder):
    shard_of = pytest.importorskip("accelerate.data_loader").IterableDatasetShard
    shares = (shard_of(Shards(folder), 4, num_processes=2, process_index=rank) for rank in range(2))
    one, other = (
        rows(loader_of(share, data.DataLoader, rank, num_workers=1)) for rank, share in enumerate(shares)
    )
    assert sorted(one + other) == ROWS


def on_two_ranks(words):
    dist.init_process_group("gloo")
    (folder,), rank = words, dist.get_rank()

    def of_both(own):
        both = [None, None]
        dist.all_gather_object(both, own)
        return both

    def split():
        return Shards(folder, split_by_rank=True).filter(bool)

    with pytest.raises(StokerError, match=r"split_by_rank=True.*split_by_rank=False.*BatchQueue"):
        iter(loader_of(Wrapper(mix([Shards(folder), split()]))))
    assert sorted(rows(loader_of(Shards(folder, split_by_rank=False)))) == ROWS
    for kind in DataLoader, data.DataLoader:
        loader = loader_of(Wrapper(split()), kind, seed=rank, **FORKED | {"num_workers": 1 + rank})
        assert sorted(row for share in of_both(rows(loader)) for row in share) == ROWS
    with BatchQueue(split(), 4, collate_fn=ids, loaders=0, partitions=2) as queue:
        assert sorted(row for share in of_both(rows(queue)) for row in share) == ROWS

    first, second = loader_of(split(), seed=rank), loader_of(split(), seed=rank)
    earlier, batches = rows(first), iter(first)
    start = rows(batches, 3)
    second.load_state_dict(of_both(first.state_dict())[0])
    assert rows(second) == (rest := rows(batches)) and start + rest != earlier


def test_several_ranks_must_say_whether_they_split_and_then_get_each_row_once(folder):
    Started(f"{__name__}:on_two_ranks", [folder], ranks=2).finish(check=True)
