"""WebDataset's and Hugging Face's own streams, as they are."""

import itertools
import json

import pytest

from loader_workers import BatchQueue, StokerError
from tests.jobs.streamed import ROWS, Files
from tests.trainer.data.test_stream_faults import write_jsonl, write_tar

datasets, wds = pytest.importorskip("datasets"), pytest.importorskip("webdataset")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("foreign")
    for at, numbers in enumerate(filter(None, Files().files)):
        write_tar(folder / f"{at}.tar", numbers)
        write_jsonl(folder / f"{at}.jsonl", numbers)
    return folder


def numbers_of(rows):
    return [int(row["number"]) for row in rows]


def web(folder, seed=0):
    source = wds.WebDataset(f"{folder}/{{0..7}}.tar", shardshuffle=8, detshuffle=True, seed=0)
    return source.shuffle(10, initial=10, seed=seed)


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
    with BatchQueue(source, 4, collate_fn=numbers_of) as queue:
        first = list(itertools.islice(loop := iter(queue), 25))
        state, rest = json.dumps(queue.state_dict()), list(loop)
    assert sorted(itertools.chain(*first, *rest)) == list(range(ROWS))
    with BatchQueue(source, 4, collate_fn=numbers_of, loaders=1) as queue:
        queue.load_state_dict(json.loads(state))
        assert list(queue) == rest


def test_a_shuffle_with_no_seed_gets_a_warning(folder):
    source = wds.WebDataset(f"{folder}/{{0..7}}.tar", shardshuffle=False).compose(wds.shuffle(50, initial=50))
    with BatchQueue(source, 4, collate_fn=numbers_of, partitions=2) as queue, pytest.warns(match="a seed"):
        assert sorted(itertools.chain(*queue)) == list(range(ROWS))


def test_more_partitions_than_shards_name_the_option(folder):
    with BatchQueue(web(folder), 4, collate_fn=numbers_of, partitions=9) as queue:
        with pytest.raises(StokerError, match="--batch.partitions"):
            list(queue)
