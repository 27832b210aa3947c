"""WebDataset's and Hugging Face's own streams, as they are."""

import itertools
import json
import random

import pytest
from torch.utils.data import DataLoader

from loader_workers import BatchQueue, StokerError
from loader_workers.streams.source import shards_of
from tests.jobs.streamed import ROWS, Files
from tests.shard_files import ids, write_shard

datasets, wds = pytest.importorskip("datasets"), pytest.importorskip("webdataset")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("foreign")
    for at, numbers in enumerate(filter(None, Files().files)):
        for suffix in "tar", "jsonl":
            write_shard(folder / f"{at}.{suffix}", numbers)
    return folder


def web(folder):
    source = wds.WebDataset(f"{folder}/{{0..7}}.tar", shardshuffle=8, detshuffle=True, seed=0)
    return source.shuffle(10, initial=10, seed=0)


def hugging_face(folder, shuffle=True):
    files = sorted(map(str, folder.glob("*.jsonl")))
    source = datasets.load_dataset("json", data_files=files, streaming=True, cache_dir=folder / "cache")[
        "train"
    ]
    return source.shuffle(seed=1, buffer_size=10) if shuffle else source


@pytest.mark.parametrize("make", [web, hugging_face, lambda folder: hugging_face(folder, shuffle=False)])
def test_each_row_comes_once_and_a_position_is_exact(folder, make, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    source = make(folder)
    with BatchQueue(source, 4, collate_fn=ids) as queue:
        first = list(itertools.islice(loop := iter(queue), 25))
        state, rest = json.dumps(queue.state_dict()), list(loop)
    assert json.loads(state)["layout"]["partitions"] == min(8, shards_of(source))
    assert sorted(itertools.chain(*first, *rest)) == list(range(ROWS))
    with BatchQueue(source, 4, collate_fn=ids, loaders=1) as queue:
        queue.load_state_dict(json.loads(state))
        assert list(queue) == rest


def test_webdataset_shuffles_its_shards_anew_each_epoch(folder):
    source = wds.WebDataset(f"{folder}/{{0..7}}.tar", shardshuffle=8, detshuffle=True, seed=0)
    with BatchQueue(source, 4, collate_fn=ids, loaders=0, partitions=1) as queue:
        assert list(queue) != list(queue)


def test_a_shuffle_with_no_seed_gets_a_warning(folder):
    source = wds.WebDataset(f"{folder}/{{0..7}}.tar", shardshuffle=False).compose(wds.shuffle(50, initial=50))
    with BatchQueue(source, 4, collate_fn=ids) as queue, pytest.warns(match="a seed"):
        assert sorted(itertools.chain(*queue)) == list(range(ROWS))
    assert queue.state_dict()["layout"]["partitions"] == 8


def shuffled_then_split(folder):
    shards = wds.SimpleShardList(f"{folder}/{{0..7}}.tar")
    return wds.DataPipeline(shards, wds.shuffle(8, rng=random), wds.split_by_worker, wds.tarfile_to_samples())


def in_order(folder):
    return wds.WebDataset(f"{folder}/{{0..7}}.tar", shardshuffle=False)


class FirstOfEach(set):
    def __call__(self, row):
        (number,) = ids([row])
        return number % 10 not in self and not self.add(number % 10)


def last_digit(row):
    return {"id": row["id"] % 10}


def joined(folder):
    source = hugging_face(folder, shuffle=False)
    return datasets.concatenate_datasets([source.skip(40), source.take(3)])


@pytest.mark.parametrize(
    "make",
    [
        shuffled_then_split,
        lambda folder: in_order(folder).with_epoch(20),
        lambda folder: in_order(folder).slice(20),
        lambda folder: in_order(folder).compose(lambda rows: itertools.islice(rows, 20)),
        lambda folder: in_order(folder).select(FirstOfEach()),
        lambda folder: hugging_face(folder, shuffle=False).filter(FirstOfEach()).map(last_digit),
        lambda folder: hugging_face(folder, shuffle=False).filter(lambda _, at: at % 5, with_indices=True),
        lambda folder: hugging_face(folder, shuffle=False).skip(40).shuffle(seed=2, buffer_size=10),
        lambda folder: hugging_face(folder).skip(40),
        joined,
    ],
)
def test_a_stream_that_workers_or_epochs_would_change_gives_the_rows_of_a_plain_loop(folder, make):
    with BatchQueue(make(folder), 4, collate_fn=ids, loaders=0) as queue:
        first, second = (sorted(itertools.chain(*queue)) for _ in range(2))
    assert first == second == sorted(ids(list(make(folder))))


def test_a_stored_position_still_gets_the_epochs_that_it_had(folder):
    source = hugging_face(folder).skip(40)
    with BatchQueue(source, 4, collate_fn=ids, loaders=0) as queue:
        list(queue)
        state = queue.state_dict() | {"first_batch": {}}
        del state["layout"]["keeps_rows"]
        queue.load_state_dict(state)
        batches = list(queue)
    source.set_epoch(1)
    assert batches == list(DataLoader(source, 4, collate_fn=ids, num_workers=1))


def test_more_partitions_than_shards_name_the_option(folder):
    queue = BatchQueue(web(folder), 4, collate_fn=ids, partitions=9)
    with queue, pytest.raises(StokerError, match=r"--batch\.partitions"):
        list(queue)
