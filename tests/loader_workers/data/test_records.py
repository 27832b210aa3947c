import csv
import gzip
import io
import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from loader_workers import BadRow, StokerError
from loader_workers.data.records import Records

ROWS = [{"prompt": ' a, "b";\tc', "answer": "fünf\n\n  sechs "}, {"prompt": "007", "answer": "NA"}]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
TABLE = pyarrow.Table.from_pylist(ROWS)


def read(*files, **options):
    return Records(files, lambda row: json.dumps(row).encode(), ("prompt", "answer"), **options)


def rows_of(*files, **options):
    records = read(*files, **options)
    return [json.loads(records[index]) for index in range(len(records))]


def as_table(delimiter=",", header=("prompt", "answer")):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([header, *map(dict.values, ROWS)])
    return text.getvalue().encode()


def as_arrow(new=pyarrow.ipc.new_stream):
    with new(sink := io.BytesIO(), TABLE.schema) as writer:
        writer.write_table(TABLE)
    return sink.getvalue()


def as_parquet():
    pyarrow.parquet.write_table(TABLE, sink := io.BytesIO())
    return sink.getvalue()


FILES = {
    "a.jsonl": LINES,
    "lines.json": LINES,
    "a.jsonl.zst": zstandard.compress(LINES),
    "array.json": b"\xef\xbb\xbf" + json.dumps(ROWS, indent=1).encode(),
    "array.json.gz": gzip.compress(json.dumps(ROWS).encode()),
    "a.csv": as_table(),
    "excel.CSV": b"\xef\xbb\xbfMy rows;\r\n;\r\n" + as_table(";", ("Prompt", " Answer")) + b";\r\n",
    "spaced.csv": b'prompt, answer\n" a, ""b"";\tc", "f\xc3\xbcnf\n\n  sechs "\n007, NA',
    "a.tsv.gz": gzip.compress(as_table("\t")),
    "a.parquet": as_parquet(),
    "a.arrow": as_arrow(),
    "a.feather": as_arrow(pyarrow.ipc.new_file),
}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_rows_as_a_file_and_in_a_folder(tmp_path, name):
    write(tmp_path, {name: FILES[name], f"more/{name}": FILES[name], "README.md": b"a", ".hidden.csv": b"a"})
    assert rows_of(tmp_path / name) == ROWS
    assert rows_of(tmp_path) == rows_of(tmp_path / "**" / name) == ROWS * 2


def test_a_long_cell_is_read_and_other_readers_keep_their_limit(tmp_path):
    limit = csv.field_size_limit()
    write(tmp_path, {"a.csv": b"prompt,answer\na," + b"b" * 200_000})
    assert len(rows_of(tmp_path)[0]["answer"]) == 200_000 and csv.field_size_limit() == limit


def test_a_table_is_read_beside_other_tables_whatever_its_name(tmp_path):
    names = "math.csv", "citation-qa.csv", "index.csv"
    assert rows_of(write(tmp_path, dict.fromkeys(names, as_table()))) == ROWS * 3


def test_files_of_several_formats_come_from_a_web_server_in_their_order(tmp_path):
    pytest.importorskip("aiohttp")
    handler = partial(SimpleHTTPRequestHandler, directory=write(tmp_path, FILES))
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        urls = [f"http://127.0.0.1:{server.server_port}/{name}" for name in FILES]
        try:
            assert rows_of(*urls) == ROWS * len(FILES)
            assert read(*urls).where(3) == f"{urls[1]}, line 2"
        finally:
            server.shutdown()


def test_a_store_that_starts_in_a_child_is_read_there(tmp_path):
    fsspec = pytest.importorskip("fsspec")
    fsspec.filesystem("memory").pipe(f"{tmp_path}/a.parquet", FILES["a.parquet"])
    assert rows_of(f"memory://{tmp_path}") == ROWS


def test_a_folder_of_save_to_disk_gives_its_listed_files_and_the_split_asked_for(tmp_path):
    datasets = pytest.importorskip("datasets")
    splits = {"train": datasets.Dataset.from_list(ROWS), "test": datasets.Dataset.from_list(ROWS[:1])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path, num_shards={"train": 2, "test": 1})
    write(tmp_path, {"train/cache-1.arrow": as_arrow()})
    assert rows_of(tmp_path) == rows_of(tmp_path / "train") == ROWS
    assert rows_of(tmp_path, splits=["valid", "test"]) == ROWS[:1]
    with pytest.raises(StokerError, match="no split named valid, only train, test"):
        read(tmp_path, splits=["valid"])


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("a.jsonl", b'{"a": 1}\n\n{"a": "\xff"}\n{}', "line 3: the byte 0xff is not UTF-8"),
        ("a.json", b"[{}, 3, {}]", "row 2: a row must be a JSON object"),
        ("a.csv", b'prompt,answer\n"a\nb",c\nd,e,f\ng,h', "line 4: 3 cells under 2 columns"),
        ("a.csv", b"prompt,answer\na,b\nc\nd,e", "line 3: only 1 of the 2 cells"),
    ],
)
def test_a_bad_row_keeps_its_index_and_names_its_place(tmp_path, name, content, problem):
    records = read(write(tmp_path, {name: content}) / name)
    assert len(records) == 3 and records[0] and records[2]
    with pytest.raises(BadRow, match=problem):
        records[1]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.jsonl": b"\n"}, "has no rows"),
        ({"a.json": json.dumps(ROWS).encode()[:-1]}, "not one whole JSON array"),
        ({"a.jsonl": LINES.decode().encode("utf-16")}, "is UTF-16"),
        ({"a.jsonl.zst": zstandard.compress(LINES)[:-4]}, "cut short"),
        ({"a.parquet": b"PAR1\0\0"}, "Parquet data cannot be read"),
        ({"a.arrow": as_arrow()[:-20]}, "Arrow data cannot be read"),
        ({"a.csv": b"question,reply\na,b"}, "no row near the top names any of the columns prompt, answer"),
        ({"a.csv": b'prompt,answer\n"a,b\nc,d'}, "line 2: .*quotation mark"),
        ({"a.csv": as_table(), "a.jsonl": LINES}, "files of several formats"),
        ({"train.jsonl": LINES, "test.jsonl": LINES}, "several splits, such as train.jsonl and test.jsonl"),
        ({"data.jsonl": LINES, "validation.jsonl": LINES}, "several splits"),
        ({"a/data-0.arrow": as_arrow(), "a/cache-1.arrow": as_arrow()}, "is a cache of `datasets`"),
        ({"a.tsv": b'prompt\tanswer\na\t"b\nc\td\ne\t12"\n'}, "line 2: a quoted cell runs over several rows"),
        ({"a.json": b'{"prompt":{"0":"a","1":"b"},"answer":{"0":"c","1":"d"}}'}, "orient="),
        ({"a.jsonl": b"{}\n" + b" " * (17 << 20)}, "line 2: longer than the limit"),
        ({"notes.md": b"a"}, "has no JSON, CSV, TSV, Parquet or Arrow file"),
    ],
)
def test_files_that_cannot_be_read_whole_are_refused(tmp_path, files, cause):
    with pytest.raises(StokerError, match=cause):
        read(write(tmp_path, files))
