"""Each format against its own library, and what damaged or mistaken files give."""

import gzip
import io
import json
import random
import sys
import tarfile
import tracemalloc
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from torch.utils.data import default_collate
from webdataset.tariterators import group_by_keys, tar_file_iterator

from loader_workers.data.shards import Shards, _jsonl, _parquet, _reader
from loader_workers.data.shards._base import Partition
from loader_workers.data.shards._listing import list_files
from loader_workers.data.shards._tar import TarReader
from loader_workers.errors import BadRow, StokerError
from tests.shard_files import SUFFIXES, drain, epoch, ids, tar_bytes, write_shard, write_shards

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


def read(path, data, **options):
    path.write_bytes(data)
    return epoch(Shards(path, shuffle=False, **options))


def told(rows):
    return [str(row) if isinstance(row, BadRow) else row for row in rows]


def cut_into(path, count, reader):
    (file,) = list_files([str(path)], {})
    return [row for n in range(count) for _, row in reader.rows(_reader.Piece(file, n, count), 0)]


def special(name, kind):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, "" if kind == tarfile.DIRTYPE else "target"
    return info


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_tar_rows_are_webdatasets_wherever_the_file_is_cut(tmp_path, format):
    chance, members = random.Random(format), [("__meta__/a.txt", b"1")]
    noise = [special("d.x", tarfile.DIRTYPE), special("link", tarfile.SYMTYPE), ("README", b"no suffix")]
    for number in range(40):
        key = chance.choice(["", "./", "v1.2/", "é/", "long" * 20 + "/" + "n" * 60]) + str(number)
        for suffix in chance.sample(["JPG", "cls", "seg.png"], chance.randint(1, 3)):
            members += chance.sample(noise, chance.choice([0, 0, 1, 2]))
            members.append((f"{key}.{suffix}", chance.choice([b"", bytes(1024), chance.randbytes(1500)])))
    data = tar_bytes(members, format)
    theirs = list(group_by_keys(one | {"__url__": ""} for one in tar_file_iterator(io.BytesIO(data))))
    theirs = [{name: value for name, value in row.items() if name != "__url__"} for row in theirs]
    assert len(theirs) == 40 and read(tmp_path / "a.tar", data) == theirs
    assert read(tmp_path / "a.tgz", gzip.compress(data)) == theirs
    for count in (2, 7, 61, len(data) // 512, len(data) // 300):
        assert cut_into(tmp_path / "a.tar", count, TarReader(None, 1 << 20)) == theirs


def test_appledouble_members_do_not_split_a_row(tmp_path):
    members = [("d/._1.jpg", b"junk"), ("d/1.jpg", b"a"), ("d/._1.cls", b"junk"), ("d/1.cls", b"b")]
    assert read(tmp_path / "a.tar", tar_bytes(members)) == [{"__key__": "d/1", "jpg": b"a", "cls": b"b"}]


def test_the_members_of_a_tar_within_a_tar_are_never_taken_for_rows(tmp_path):
    inner = tar_bytes((f"inner{n}.txt", b"x") for n in range(100))
    rows = read(tmp_path / "a.tar", tar_bytes((f"{n}.tar", inner) for n in range(5)))
    assert rows == [{"__key__": str(n), "tar": inner} for n in range(5)]
    late = [*((f"{n}.txt", b"x") for n in range(300)), ("late.tar", inner * 4)]
    with pytest.raises(StokerError, match=r"late\.tar is itself a tar; compress"):
        read(tmp_path / "b.tar", tar_bytes(late))


def test_bad_tar_rows_come_in_their_places(tmp_path):
    members = [("1.a", b"1"), ("2.a", b""), ("2.A", b""), ("3.b", b""), ("4.a", bytes(99)), ("4.b", b"")]
    data = tar_bytes([*members, ("5.a", b"5"), ("5.b", bytes(99))])
    assert told(read(tmp_path / "a.tar", data, columns=["a"], max_row_bytes=50)) == [
        {"__key__": "1", "a": b"1"},
        "a.tar, key 2: 2.A is there twice",
        "a.tar, key 3: there is no column 'a'; "
        "a sample's members must follow each other, as `tar --sort=name` writes them",
        "a.tar, key 4: the row is larger than max_row_bytes, which is 50",
        {"__key__": "5", "a": b"5"},
    ]


def test_a_tar_that_is_cut_anywhere_or_corrupt_is_an_error(tmp_path):
    data = tar_bytes((f"{n}.txt", b"x" * 600) for n in range(30))
    for size in (100, 512, 1536, 1536 * 20 + 100, 1536 * 20 + 700, 1536 * 29, 1536 * 30):
        with pytest.raises(StokerError, match=r"a\.tar.*cut short"):
            read(tmp_path / "a.tar", data[:size])
    for number in range(1, 30):
        at = 1536 * number
        with pytest.raises(
            StokerError, match=rf"a\.tar, at key {number - 1}: the header at byte {at} is corrupt"
        ):
            read(tmp_path / "a.tar", data[:at] + b"?" + data[at + 1 :])
    for joined in (data + data, data[:1536] + bytes(1536) + data[3072:]):
        with pytest.raises(StokerError, match="the file goes on"):
            read(tmp_path / "a.tar", joined)


@pytest.mark.parametrize("suffix", ["tar.gz", "parquet", "jsonl.gz", "jsonl.zst"])
def test_a_cut_file_is_an_error_that_stays(tmp_path, suffix):
    last = write_shards(tmp_path, suffix, [5, 300]) / f"001.{suffix}"
    whole = last.read_bytes()
    for size in (0, len(whole) // 2, len(whole) - 1):
        last.write_bytes(whole[:size])
        with pytest.raises(StokerError, match=rf"001\.{suffix}.*cut short"):
            rows = Shards(tmp_path).open(Partition(0, 1, 0))
            drain(rows)
    with pytest.raises(StokerError, match="cut short"):
        next(rows)


@pytest.mark.parametrize("suffix", ["tar.gz", "parquet", "jsonl.gz", "jsonl.zst"])
def test_corrupt_data_is_an_error_with_the_file(tmp_path, suffix):
    path = write_shard(tmp_path / f"a.{suffix}", range(300))
    data = path.read_bytes()
    with pytest.raises(StokerError, match=rf"a\.{suffix}.*(corrupt|cannot be)"):
        read(path, data[:4] + b"\xff" * 40 + data[44:])


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_of_another_format_is_named_for_what_it_is(tmp_path, suffix):
    last = write_shards(tmp_path, suffix, [5, 5]) / f"001.{suffix}"
    for data, problem in ((LFS_POINTER, "git lfs pull"), (b"PK\x03\x04" + bytes(600), "is a zip archive")):
        last.write_bytes(data)
        for files in (last, tmp_path):
            with pytest.raises(StokerError, match=rf"001\.{suffix} .*{problem}"):
                epoch(Shards(files))


@pytest.mark.parametrize("held_bytes", [0, 1 << 20], ids=["by page", "whole"])
def test_parquet_rows_are_pyarrows(tmp_path, monkeypatch, held_bytes):
    monkeypatch.setattr(_parquet, "_HELD_BYTES", held_bytes)
    monkeypatch.setattr(_parquet, "_MAX_BATCH_ROWS", 4)
    table = pa.table(
        {
            "number": [1, None, 2**60, 4, 5] * 6,
            "text": pa.array(["a", None, "é", "", "a"] * 6).dictionary_encode(),
            "holes": [[1, 2], None, [], [3, None], [4]] * 6,
            "ragged": pa.array([[0.5] * n for n in range(30)], pa.large_list(pa.float32())),
            "fixed": pa.array([[n, -n] for n in range(30)], pa.list_(pa.int16(), 2)),
            "flags": [[True, False]] * 30,
            "nested": [{"a": [n], "b": b"x"} for n in range(30)],
            "words": [["a", "b"]] * 30,
        }
    )
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=11)
    rows = epoch(Shards(tmp_path, shuffle=False))
    plain = [{k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in row.items()} for row in rows]
    assert plain == table.to_pylist()
    assert [rows[0][name].dtype for name in ("holes", "ragged", "fixed")] == [np.int64, np.float32, np.int16]
    assert all(row[name].flags.writeable for row in rows for name in ("ragged", "fixed", "flags"))
    with warnings.catch_warnings(action="error"):
        batch = default_collate(epoch(Shards(tmp_path, columns=["fixed", "nested"], shuffle=False)))
    assert batch["fixed"].tolist() == table["fixed"].to_pylist() and list(batch) == ["fixed", "nested"]


def test_parquet_fetches_only_the_columns_asked_for(tmp_path, monkeypatch):
    blobs = [random.Random(n).randbytes(20_000) for n in range(100)]
    pq.write_table(pa.table({"id": range(100), "blob": blobs}), tmp_path / "a.parquet", row_group_size=25)
    shards, sizes, fetch = Shards(tmp_path, columns=["id"], shuffle=False), [], _reader.FormatReader.fetch
    monkeypatch.setattr(_reader.FormatReader, "fetch", lambda *a: sizes.append(a[3] - a[2]) or fetch(*a))
    assert epoch(shards) == [{"id": n} for n in range(100)] and sum(sizes) < 100_000
    with pytest.raises(StokerError, match=r"a\.parquet: there is no column 'txt', only 'id', 'blob'"):
        Shards(tmp_path, columns=["txt"])


def test_large_parquet_rows_are_refused(tmp_path):
    texts = ["a", "b" * 1500, "c", "d", "e" * 9000, "f" * 9000]
    pq.write_table(
        pa.table({"text": texts}), tmp_path / "a.parquet", row_group_size=4, write_statistics=False
    )
    rows = epoch(Shards(tmp_path, shuffle=False, max_row_bytes=1000))
    found = [row.where if isinstance(row, BadRow) else row["text"] for row in rows]
    assert found == ["a", "a.parquet, row 2", "c", "d", "a.parquet, row 5", "a.parquet, row 6"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.ndjson", "a.json.gz", "a.JSONL.zst"])
def test_jsonl_as_people_save_it_reads_as_a_clean_file(tmp_path, name):
    rows = [{"id": n, "text": "é\u2028" * (n % 5)} for n in range(300)]
    lines = (json.dumps(row, ensure_ascii=False) + "\r\n" + " \r\n" * (row["id"] % 3 == 0) for row in rows)
    data = ("\ufeff\n" + "".join(lines).rstrip()).encode()
    pack = {"gz": gzip.compress, "zst": zstandard.compress}.get(name.rpartition(".")[2], bytes)
    assert read(tmp_path / name, pack(data[:1001]) + pack(b"") + pack(data[1001:])) == rows


def test_each_line_is_in_one_piece_wherever_the_file_is_cut(tmp_path):
    path = write_shard(tmp_path / "a.jsonl", range(6), pad=0)
    for count in (2, 3, 11, path.stat().st_size):
        assert ids(row() for row in cut_into(path, count, _jsonl.JsonlReader(None, 99))) == list(range(6))


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_bad_lines_come_in_their_places_with_their_numbers(tmp_path, monkeypatch, name):
    monkeypatch.setattr(_jsonl, "_COUNT_BYTES", 1000)
    bad = {
        2: (b'{"id": ', "not JSON"),
        300: (b"[1]", "not an object"),
        301: (b'{"id": "\xe9"}', "0xe9 is not UTF-8"),
        500: (b'{"di": 1}', "no column 'id', only 'di'"),
        600: (
            b"[" * 3000,
            "nested too deeply" if sys.version_info < (3, 12) else "nested too deeply|not JSON",
        ),
        700: (b'{"id": "%s"}' % (b"x" * 30_000), "larger than max_row_bytes"),
    }
    data = b"\n" + b"".join(bad.get(n, [b'{"id": %d, "x": 0}' % n])[0] + b"\n" for n in range(2, 800))
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith("gz") else data)
    shards = Shards(tmp_path, columns=["id"], max_row_bytes=5000, shuffle=False)
    rows = shards.open(Partition(0, 1, 0))
    for number in range(2, 800):
        if number in bad:
            with pytest.raises(BadRow, match=bad[number][1]) as caught:
                next(rows)
            assert caught.value.where == f"{name}, line {number}"
            rows = shards.open(Partition(0, 1, 0), rows.cursor())
        else:
            assert next(rows) == {"id": number}


def test_a_bad_line_far_into_a_file_is_named_by_its_byte(tmp_path, monkeypatch):
    monkeypatch.setattr(_jsonl, "MAX_COUNTED_BYTES", 4)
    assert read(tmp_path / "a.jsonl", b"{}\n{}\n{")[2].where == "a.jsonl, the line at byte 6"


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.jsonl.zst", "a.tar", "a.tar.gz"])
def test_a_huge_row_is_refused_without_being_held(tmp_path, name):
    huge = b"x" * (64 << 20 if name.endswith("zst") else 16 << 20)
    data = tar_bytes([("1.id", huge), ("2.id", b"2")]) if "tar" in name else huge + b'\n{"id": 2}'
    pack = {"gz": lambda data: gzip.compress(data, 1), "zst": zstandard.compress}
    (tmp_path / name).write_bytes(pack.get(name.rpartition(".")[2], bytes)(data))
    tracemalloc.start()
    refused, *rest = epoch(Shards(tmp_path, max_row_bytes=1000, shuffle=False))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "larger than max_row_bytes" in str(refused) and ids(rest) == [2] and peak < len(huge) / 2


@pytest.mark.parametrize(
    ("name", "data", "problem"),
    [
        ("a.json", b'[\n{"id": 1}]', "is one JSON array"),
        ("a.jsonl", '{"id": 1}'.encode("utf-16"), "save it as UTF-8"),
        ("a.jsonl.gz", b'{"id": 1}', "is not a gzip file"),
        ("a.jsonl", b'{"id": 1}\r{"id": 2}', "lines end in CR alone"),
        ("a.csv", b"id", "of no known format"),
    ],
)
def test_mistaken_files_are_refused_at_the_start(tmp_path, name, data, problem):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(StokerError, match=problem):
        Shards(tmp_path / name)


def test_files_can_be_named_in_many_ways(tmp_path, monkeypatch):
    folder = write_shards(tmp_path / "set [1]", "jsonl", [2, 2, 2])
    for name in ("_SUCCESS", ".000.jsonl.crc", "._000.jsonl"):
        (folder / name).write_text("junk")
    monkeypatch.chdir(folder)
    names = ["*", "00?.jsonl", "{000..002}.jsonl", ["000.jsonl", "00[12].jsonl"], folder, f"file://{folder}"]
    sources = [Shards(files, shuffle=False) for files in names]
    (folder / "stats.json").write_text("{}")
    write_shards(folder / "#recycle", "jsonl", [2])
    monkeypatch.chdir(tmp_path)
    for shards in [*sources, Shards(folder, shuffle=False)]:
        assert ids(shards) == list(range(6))


def test_mistakes_in_naming_files_are_errors(tmp_path):
    write_shard(tmp_path / "a.tar", [1]), write_shard(tmp_path / "a.parquet", [1])
    (tmp_path / "empty").mkdir()
    for files, problem in [
        (f"{tmp_path}/*.jsonl", r"no file matches .*\*\.jsonl"),
        (f"{tmp_path}/{{a,b}}.tar", r"b\.tar: no such file"),
        (f"{tmp_path}/{{a.tar", "braces do not pair up"),
        (tmp_path / "empty", "has no tar, Parquet or JSONL file"),
        (tmp_path, "name shards of one format"),
        ([tmp_path / "a.tar", f"{tmp_path}/*.tar"], "named twice"),
        ([], "is empty"),
    ]:
        with pytest.raises(StokerError, match=problem):
            Shards(files)
