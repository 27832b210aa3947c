"""Files and names that would lose rows in silence, or give an error that misleads."""

import gzip
import json
import random
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from loader_workers.data.shards import Shards
from loader_workers.data.shards._tar import TarReader
from loader_workers.errors import BadRow, StokerError
from tests.loader_workers.data.shards.test_formats import cut_into, read, special
from tests.shard_files import epoch, ids, tar_bytes, write_shard

MEMBERS = [(f"{n:03}.{suffix}", b"x") for n in range(200) for suffix in ("cls", "txt")]
END_OF_MEMBERS = 1024 * len(MEMBERS)


@pytest.mark.parametrize("columns", [None, ["txt"]])
def test_members_that_lie_apart_are_an_error(tmp_path, columns):
    shuffled, by_suffix = random.Random(0).sample(MEMBERS, 400), MEMBERS[::2] + MEMBERS[1::2]
    late = [(f"first{n}.txt", b"x") for n in range(300)] + shuffled
    for members in (shuffled, by_suffix, late, [("1.txt", b""), ("2.txt", b""), ("1.cls", b"")]):
        for name, pack in (("a.tar", bytes), ("a.tgz", gzip.compress)):
            with pytest.raises(StokerError, match=r"lie apart.*tar --sort=name"):
                read(tmp_path / name, pack(tar_bytes(members)), columns=columns)


def test_a_key_may_come_again_as_a_whole_sample(tmp_path):
    data = tar_bytes(MEMBERS[:6] * 9 + MEMBERS[1::-1] + MEMBERS[2:3])
    assert len(read(tmp_path / "a.tar", data)) == 29
    for count in (2, 7, 61):
        assert len(cut_into(tmp_path / "a.tar", count, TarReader(None, 99))) == 29


@pytest.mark.parametrize("more_bytes", [0, 5 << 20])
@pytest.mark.parametrize("kept_bytes", [0, 102_400, 102_912, 300_032])
def test_a_tar_whose_end_is_still_zeros_is_an_error(tmp_path, kept_bytes, more_bytes):
    data = tar_bytes(MEMBERS)
    (tmp_path / "a.tar").write_bytes(data[:kept_bytes].ljust(len(data) + more_bytes, b"\0"))
    for count in (1, 2, 7, 61):
        with pytest.raises(StokerError, match=r"a\.tar.*more zeros than a tar's padding"):
            cut_into(tmp_path / "a.tar", count, TarReader(None, 999))


@pytest.mark.parametrize("factor", [1, 20, 126, 512, 1000, 2048, 8192])
def test_a_tar_may_have_a_large_blocking_factor(tmp_path, factor):
    data = tar_bytes(MEMBERS)[: END_OF_MEMBERS + 1024]
    data += bytes(-len(data) % (512 * factor))
    assert len(read(tmp_path / "a.tar", data)) == len(read(tmp_path / "a.tgz", gzip.compress(data))) == 200


@pytest.mark.parametrize(
    ("kind", "cure"), [(tarfile.LNKTYPE, "tar --hard-dereference"), (tarfile.SYMTYPE, "tar --dereference")]
)
def test_a_link_that_would_be_read_is_a_bad_row(tmp_path, kind, cure):
    members = [("1.a", b""), special("1.b", kind), special("2.b", kind), ("3.a", b""), ("3.b", b"")]
    *bad, good = read(tmp_path / "a.tar", tar_bytes(members))
    assert [row.where for row in bad] == ["a.tar, key 1", "a.tar, key 2"] and good["__key__"] == "3"
    assert all(cure in str(row) for row in bad)
    for count in (2, 7, 20):
        assert len(cut_into(tmp_path / "a.tar", count, TarReader(None, 99))) == 3
    assert epoch(Shards(tmp_path, columns=["a"], shuffle=False)) == [{"__key__": n, "a": b""} for n in "13"]


@pytest.mark.parametrize("name", ["c.jsonl.bz2", "c.json.xz", "c.tar.lz4", "c.txz", "c.parquet.gzip"])
def test_another_compression_in_a_folder_is_refused_by_name(tmp_path, name):
    write_shard(tmp_path / "b.jsonl", [1])
    (tmp_path / name).write_bytes(b"x")
    with pytest.raises(StokerError, match=f"{name}: .* cannot be read"):
        Shards(tmp_path)


def test_only_metadata_is_skipped_beside_shards(tmp_path):
    write_shard(tmp_path / "b.jsonl", [2])
    large = json.dumps({"files": "x" * (2 << 20)})
    texts = {"a": '{"id": 0}\r\n{"id": 1}', "notes": '{\n"a": {}\n}', "empty": "", "index": large}
    for name, text in texts.items():
        (tmp_path / f"{name}.json").write_text(text)
    assert ids(Shards(tmp_path, shuffle=False)) == [0, 1, 2]
    (tmp_path / "c.json").write_text(large)
    with pytest.raises(StokerError, match=r"c\.json is too large to be skipped"):
        Shards(tmp_path)


def test_a_missing_hive_column_is_explained(tmp_path):
    (tmp_path / "lang=de").mkdir()
    pq.write_table(pa.table({"id": [1]}), tmp_path / "lang=de/a.parquet")
    with pytest.raises(StokerError, match=r"no column 'lang'.*Hive partition column"):
        Shards(tmp_path, columns=["lang"])
    with pytest.raises(StokerError, match=r"only 'id'$"):
        Shards(tmp_path, columns=["text"])


def test_a_dangling_link_is_named(tmp_path):
    write_shard(tmp_path / "a.jsonl", [1])
    (tmp_path / "b.jsonl").symlink_to(tmp_path / "gone")
    for files in (tmp_path, tmp_path / "*.jsonl", tmp_path / "b.jsonl"):
        with pytest.raises(StokerError, match=r"b\.jsonl is a link to .*gone, which does not exist"):
            Shards(files)


def test_a_saved_dataset_is_said_to_be_arrow(tmp_path):
    for name in ("data-00000-of-00001.arrow", "state.json", "dataset_info.json"):
        (tmp_path / name).write_text("{}")
    for files in (tmp_path, tmp_path / "*.arrow"):
        with pytest.raises(StokerError, match=r"Arrow format.*to_parquet"):
            Shards(files)


def test_webdatasets_own_strings_are_told_what_to_be(tmp_path):
    with pytest.raises(StokerError, match="give the path or URL itself"):
        Shards(f"pipe:cat {tmp_path}/a.tar")
    with pytest.raises(StokerError, match="give a list"):
        Shards(f"{tmp_path}/a.tar::{tmp_path}/b.tar")
    path = write_shard(tmp_path / "a::b.jsonl", [1])
    assert ids(Shards(path)) == ids(Shards(tmp_path / "a::*")) == [1]


def test_a_table_in_pandas_default_json_is_an_error(tmp_path):
    table = b'{"id":{"0":5,"1":6},"text":{"0":"a","1":"b"}}'
    for name, pack in (("a.json", bytes), ("a.json.gz", gzip.compress)):
        with pytest.raises(StokerError, match='orient="records", lines=True'):
            read(tmp_path / name, pack(table))
    assert read(tmp_path / "a.json", table + b"\n" + table) == [json.loads(table)] * 2
    assert len(read(tmp_path / "a.json", b'{"id":{"0":5,"1":6},"text":"a"}')) == 1
    assert isinstance(read(tmp_path / "a.json", table[:-1])[0], BadRow)
