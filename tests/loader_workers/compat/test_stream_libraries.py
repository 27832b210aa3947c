"""Each test fails when `datasets` or WebDataset changes a private part that loaders use."""

import pytest

from loader_workers.compat import datasets as compat_datasets
from loader_workers.compat import webdataset as compat_webdataset

datasets = pytest.importorskip("datasets")
wds = pytest.importorskip("webdataset")


class Seen:
    def __call__(self, row):
        return True


def rows():
    return datasets.Dataset.from_dict({"x": range(8)}).to_iterable_dataset(2)


@pytest.mark.parametrize(
    ("make", "doubt", "cuts", "by_position"),
    [
        (lambda: rows().shuffle(seed=0).filter(lambda row: True), "", False, False),
        (lambda: rows().take(2), "`take`", True, False),
        (lambda: rows().shuffle(seed=0).skip(2), "`take`", True, True),
        (lambda: datasets.interleave_datasets([rows(), rows()]), "`take`", False, False),
        (lambda: datasets.concatenate_datasets([rows().take(2), rows()]), "`take`", True, True),
        (lambda: rows().map(lambda row, at: row, with_indices=True), "`with_indices`", False, True),
        (lambda: rows().batch(3, drop_last_batch=True), "`with_indices`", False, False),
        (lambda: rows().filter(Seen()), "its filter", False, False),
    ],
)
def test_a_hugging_face_streams_steps_are_recognised(make, doubt, cuts, by_position):
    stream = make()
    found = compat_datasets.why_not_parallel(stream)
    assert found.startswith(doubt) and bool(found) == bool(doubt)
    assert compat_datasets.cuts_rows(stream) == cuts
    assert compat_datasets.picks_rows_by_position(stream) == by_position


def test_a_hugging_face_stream_forgets_a_loaded_state():
    stream = rows()
    next(iterator := iter(stream))
    stream.load_state_dict(stream.state_dict())
    del iterator
    assert len(list(stream)) == 7
    compat_datasets.forget_loaded_state(stream)
    assert len(list(stream)) == 8


def test_hugging_face_has_no_other_delay_at_exit():
    """Some versions have none at all."""
    assert {name for name in vars(datasets.config) if "SLEEP" in name} <= {"SLEEP_TIME_ON_THREADS_SHUTDOWN"}


def shards(**how):
    return wds.WebDataset("shard-{0..2}.tar", **{"shardshuffle": False} | how)


@pytest.mark.parametrize(
    ("make", "doubt"),
    [
        (lambda: shards().shuffle(9, seed=0).select(lambda row: True), ""),
        (lambda: shards().with_epoch(5), "it limits"),
        (lambda: shards().slice(5), "it limits"),
        (lambda: shards(workersplitter=None), "it does not begin"),
        (lambda: shards().compose(lambda rows: rows), "it has a stage"),
        (lambda: shards().select(Seen()), "its filter"),
    ],
)
def test_webdatasets_stages_are_recognised(make, doubt):
    found = compat_webdataset.why_not_parallel(make())
    assert found.startswith(doubt) and bool(found) == bool(doubt)
    assert compat_webdataset.shard_count(make()) == 3


def test_a_fresh_webdataset_pipeline_is_given_a_later_epochs_order():
    def pipeline():
        return wds.DataPipeline(wds.SimpleShardList("shard-{00..19}.tar"), wds.detshuffle(20, 20))

    used, fresh = pipeline(), pipeline()
    first, second = list(used), list(used)
    compat_webdataset.advance_epochs(fresh, 1)
    assert list(fresh) == second != first
