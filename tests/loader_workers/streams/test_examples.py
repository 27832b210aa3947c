"""The task `examples`, compared with batches whose rows say where they are from."""

import gzip
import itertools
import json
import random
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from torch.utils.data import IterableDataset, get_worker_info

from loader_workers import StokerError
from loader_workers.client.open_feed import open_feed
from loader_workers.data.shards import Shards, _jsonl, mix
from loader_workers.fleet.waiting import Timeouts
from loader_workers.plan.partitioned import BatchId, Layout
from loader_workers.protocol.messages import Bookmark, decode_record
from loader_workers.reader.base import Delivery, Demand
from loader_workers.reader.partitioned import Dealing, PartitionedReader
from loader_workers.reader.peers import Alone
from loader_workers.reader.permits import PartitionPermits
from loader_workers.spec import DataSpec, Stream
from loader_workers.streams import resumable
from tests.shard_files import tar_bytes

SIZE = 4
JUMPING = Layout(2, "source", jumps=True)


@pytest.fixture(autouse=True)
def always_bookmark(monkeypatch):
    monkeypatch.setattr(resumable, "SHORTCUT_SHARE", float("inf"))


def shards(folder, suffix, files=2, rows=30, bad=()):
    """Each row's `own` is its file and place, as JSON. The JSONL lines `bad` are broken, and 3 is blank."""
    folder.mkdir(exist_ok=True)
    unit = {"parquet": "row", "tar": "key"}.get(suffix, "line")
    for path in (folder / f"{number}.{suffix}" for number in range(files)):
        places = [f"a/{at}" if unit == "key" else at for at in range(1, rows + 1)]
        owns = {place: json.dumps({"file": str(path), unit: place}) for place in places}
        if unit == "row":
            pq.write_table(pa.table({"own": list(owns.values())}), path, row_group_size=7)
        elif unit == "key":
            path.write_bytes(tar_bytes((f"{key}.own", own.encode()) for key, own in owns.items()))
        else:
            lines = {at: json.dumps({"own": own}) for at, own in owns.items()} | {3: ""}
            data = "\n".join((lines | dict.fromkeys(bad, "{")).values()).encode()
            path.write_bytes(gzip.compress(data) if suffix.endswith("gz") else data)
    return Shards(folder, window_bytes=48 << 10)


def own_places(rows):
    return [json.loads(row["own"]) for row in rows]


@contextmanager
def feed_of(source, collate=own_places, workers=0, **timeouts):
    with ExitStack() as stack:
        spec = DataSpec({"train": Stream(lambda: source, collate)})
        yield open_feed(stack, spec, Timeouts(**timeouts), workers=workers)


def permits_of(layout=JUMPING, **fields):
    return PartitionPermits("train", layout, SIZE, **{"drop_last": False, "seed": 5, "reader": 1} | fields)


def two_epochs(feed, **how):
    """Each permit with its batch, as a rank takes them."""
    demand, delivery = Demand("train", lambda _: 1), Delivery(feed, lambda: 2)
    with closing(
        PartitionedReader(demand, delivery, Dealing(Alone(), 1), lambda: permits_of(**how))
    ) as reader:
        while reader.cursor.epoch < 2:
            reader.next_share()
            yield reader.next_request.permit, reader.next_batch()
            reader.advance()


def examples(feed, permit):
    found = feed.call(permit._replace(task="examples"))
    assert json.loads(json.dumps(found)) == found
    return found


def with_reading(permit, **fields):
    return permit._replace(values=permit.values | {"reading": permit.reading._replace(**fields)})


def assert_every_batch_is_listed(source, collate=own_places, workers=0, **how):
    """`collate` gives what is expected. Returns the rows of the first epoch."""
    with feed_of(source, collate, workers) as feed:
        taken = []
        for permit, batch in two_epochs(feed, **how):
            assert examples(feed, permit) == (batch or [])
            taken.append((permit, batch))
        assert [batch for _, batch in taken] == [batch for _, batch in two_epochs(feed, **how)]
        last, batch = taken[-1]
        assert examples(feed, with_reading(last, bookmark=b"")) == (batch or [])
    assert last.epoch == 1
    assert bool(decode_record(Bookmark, last.reading.bookmark).state) == last.reading.jumps
    return [row for permit, batch in taken if not permit.epoch for row in batch or []]


@pytest.mark.parametrize(("suffix", "rows"), [("jsonl", 58), ("jsonl.gz", 58), ("parquet", 60), ("tar", 60)])
def test_rows_of_shards_are_listed_by_file_and_place(tmp_path, monkeypatch, suffix, rows):
    monkeypatch.setattr(_jsonl, "_COUNT_BYTES", 500)
    assert len(assert_every_batch_is_listed(shards(tmp_path, suffix))) == rows


def test_loader_processes_list_the_same(tmp_path):
    assert len(assert_every_batch_is_listed(shards(tmp_path, "jsonl"), workers=2)) == 58


def test_a_bookmark_spares_reading_from_the_start(tmp_path):
    read = []
    with feed_of(shards(tmp_path, "tar").map(lambda row: read.append(row) or row)) as feed:
        permit, batch = next(one for one in two_epochs(feed) if one[0].number == 5)
        read.clear()
        assert examples(feed, permit) == batch and len(read) < 5 * SIZE


def test_a_line_far_into_a_plain_file_is_listed_by_its_byte(tmp_path, monkeypatch):
    monkeypatch.setattr(_jsonl, "MAX_COUNTED_BYTES", -1)
    with feed_of(shards(tmp_path, "jsonl")) as feed:
        permit = permits_of().permit(BatchId(0, 1, 0), {})
        lines = [
            Path(one["file"]).read_text()[one["byte"] :].splitlines()[0] for one in examples(feed, permit)
        ]
        assert own_places(map(json.loads, lines)) == feed.call(permit)


def test_a_stage_that_changes_a_tars_key_hides_nothing(tmp_path):
    def rename(row):
        row["__key__"] = "another"
        return row

    source = shards(tmp_path, "tar").map(rename).filter(lambda _: random.random() < 0.7).take(30)
    assert len(assert_every_batch_is_listed(source)) == 30


def test_skipped_rows_are_not_listed(tmp_path):
    def check(row):
        assert own_places([row])[0]["line"] != 9
        return row

    def collate(rows):
        assert all(place["line"] % 10 for place in own_places(rows))
        return own_places(rows)

    source = shards(tmp_path, "jsonl", bad=(5, 6)).map(check)
    rows = assert_every_batch_is_listed(source, collate, may_skip=True)
    assert {row["line"] for row in rows} == set(range(1, 31)) - {3, 5, 6, 9, 10, 20, 30}


def test_a_bad_row_that_may_not_be_skipped_is_the_error_but_a_failing_collate_is_not(tmp_path):
    permit = permits_of().permit(BatchId(0, 0, 0), {})
    broken = shards(tmp_path, "jsonl", bad=range(1, 31))
    with feed_of(broken) as feed, pytest.raises(StokerError, match=r"jsonl, line \d+: not JSON"):
        examples(feed, permit)
    with feed_of(shards(tmp_path, "jsonl"), lambda _: 1 / 0) as feed:
        assert len(examples(feed, permit)) == SIZE


def test_a_mix_lists_each_rows_own_source_in_every_pass(tmp_path):
    small, large = shards(tmp_path / "a", "jsonl.gz", files=1, rows=6), shards(tmp_path / "b", "parquet", 1)
    rows = assert_every_batch_is_listed(mix([small, large]))
    assert sum("line" in row for row in rows) > 15 and sum("row" in row for row in rows) >= 30


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("mixed", [False, True])
def test_a_packed_row_lists_its_documents(tmp_path, overlap, mixed):
    places = []

    def tokens(row):
        """Some documents are empty, and some fill several rows."""
        if (place := json.loads(row["own"])) not in places:
            places.append(place)
        return [places.index(place)] * (0, 1, 2, 3, 17)[place.get("line", place.get("row")) % 5]

    def documents(row):
        real = row["tokens"][overlap:][row["documents"][overlap:] > 0]
        return {"documents": [places[token] for token, _ in itertools.groupby(real)]}

    source = shards(tmp_path / "a", "jsonl", bad=[7]).map(tokens).pack(6, overlap=overlap)
    if mixed:
        other = shards(tmp_path / "b", "parquet", 1, 10).map(tokens).pack(6, overlap=overlap)
        source = mix([source, other], [5, 1])
    rows = assert_every_batch_is_listed(source, lambda rows: list(map(documents, rows)), may_skip=True)
    assert {1, 2, 3} <= {len(row["documents"]) for row in rows}


class Generated(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        yield from self.rows(self)


class Numbered(IterableDataset):
    """Its rows are their own places. It counts the rows that are read in this process."""

    reads, pause_seconds = 0, 0.0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        for row in range(38):
            Numbered.reads += 1
            time.sleep(self.pause_seconds)
            yield {"partition": get_worker_info().id, "epoch": self.epoch, "row": row}


@pytest.mark.parametrize("drop_last", [False, True])
def test_other_sources_rows_are_numbered_in_their_partition(drop_last):
    rows = assert_every_batch_is_listed(Numbered(), list, layout=Layout(2, "source"), drop_last=drop_last)
    assert len(rows) == (72 if drop_last else 76)


def test_rows_split_by_stride_are_numbered_in_the_whole_stream():
    def collate(rows):
        return [row | {"partition": row["row"] // SIZE % 3} for row in rows]

    rows = assert_every_batch_is_listed(Numbered(), collate, layout=Layout(3, "stride"))
    assert [row["row"] for row in rows] == list(range(38))


def test_a_generator_around_shards_gives_numbers(tmp_path):
    inner = shards(tmp_path, "tar")
    with feed_of(Generated(lambda _: inner)) as feed:
        found = examples(feed, permits_of(Layout(2, "source")).permit(BatchId(1, 2, 1), {}))
    assert all(one.pop("key") for one in found)
    assert found == [{"partition": 1, "epoch": 1, "row": row} for row in range(8, 12)]


@pytest.mark.parametrize("repeats", [True, False])
def test_webdatasets_url_and_key_are_added_without_credentials_if_the_source_repeats(repeats):
    source = Generated(lambda _: [{"__url__": "https://me:pw@example.com/a.tar?token=1", "__key__": "k"}])
    with feed_of(source) as feed:
        (found,) = examples(feed, permits_of(Layout(1, "source", repeats)).permit(BatchId(0, 0, 0), {}))
    named = {"file": "https://example.com/a.tar", "key": "k"} if repeats else {}
    assert found == {"partition": 0, "epoch": 0, "row": 0} | named


def test_a_slice_lists_only_its_rows_and_a_batch_past_the_end_none(tmp_path):
    for source, collate in (shards(tmp_path, "jsonl"), own_places), (Numbered(), list):
        with feed_of(source, collate) as feed:
            permit = permits_of().permit(BatchId(0, 2, 1), {})
            assert examples(feed, with_reading(permit, rows=[1, 3])) == feed.call(permit)[1:3]
            assert examples(feed, permit._replace(number=50)) == []


def test_an_open_partition_stays_where_it_is():
    permits = permits_of(Layout(1, "source"))
    with feed_of(Numbered(), list) as feed:
        feed.call(permits.permit(BatchId(0, 5, 0), {}))
        examples(feed, permits.permit(BatchId(0, 1, 0), {}))
        before = Numbered.reads
        feed.call(permits.permit(BatchId(0, 6, 0), {}))
        assert Numbered.reads == before + SIZE


def test_a_long_way_to_the_batch_is_not_a_hang(monkeypatch):
    monkeypatch.setattr(Numbered, "pause_seconds", 0.05)
    with feed_of(Numbered(), list, workers=1, hang_seconds=1.0) as feed:
        found = examples(feed, permits_of(Layout(1, "source")).permit(BatchId(0, 9, 0), {}))
        assert [one["row"] for one in found] == [36, 37] and not feed.reissued
