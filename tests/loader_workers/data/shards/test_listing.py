"""Which files a folder or a pattern stands for. No data is left out in silence."""

import os
import re
from pathlib import Path

import pytest
from braceexpand import UnbalancedBracesError, braceexpand
from hypothesis import given
from hypothesis import strategies as st

from loader_workers.data.shards import Shards
from loader_workers.data.shards._listing.braces import count_names
from loader_workers.errors import StokerError
from tests.shard_files import epoch, ids, tar_bytes, write_shard

ROWS = b'{"id": 8}\n{"id": 9}\n'


@pytest.mark.parametrize(
    "files",
    [
        "{0..100000000}.tar",
        "https://me:s3cr3t@host.invalid/{9999999999999999999999..0..7}.tar",
        "{0..999}/{0..999}/{a,b}.tar",
        "{a,{b,x{1..100000000}}}.tar",
        "{{1..100000000},a}{.tar",
        "{a,b}" * 40,
        ["{1..600000}.tar", "{1..600000}.tgz"],
    ],
)
def test_too_many_names_are_refused_before_they_are_made(files):
    with pytest.raises(StokerError, match="over 1,000,000 names") as caught:
        Shards(files)
    assert "s3cr3t" not in str(caught.value)


@given(st.lists(st.sampled_from([*"{{}},,x\\", "{1..3}", "{09..-2..4}", "{a..e..2}", "{1..c}"]), max_size=9))
def test_names_are_never_counted_too_low(parts):
    try:
        names = list(braceexpand(pattern := "".join(parts)))
    except UnbalancedBracesError:
        return
    is_plain = "\\" not in pattern and not re.search(
        r"\}.*\{", re.sub(r"\{[^{},]*\.\.[^{},]*\}", "", pattern)
    )
    assert count_names(pattern) == len(names) if is_plain else count_names(pattern) >= len(names)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *(
            (name, ROWS)
            for name in ("c.jsonlines", "d.jsonl.1", "e.jsonl.txt", "part-00003", "notice.jsonl.1")
        ),
        *((name, b"x") for name in ("f.csv", "g.arrow", "h.zip", "deep/i.tar.aa", "j.gz")),
        ("rest", tar_bytes([("1.txt", b"x")])),
        ("array.json", b'[\n  {"id": 8},\n  {"id": 9}\n]'),
        ("comment.json", b"# rows\n" + ROWS),
        ("one_row.json", b'{"text": "a"}\n'),
        ("corpus.txt", b"x" * (1 << 20 | 1)),
    ],
)
def test_a_file_that_may_hold_data_is_refused_with_a_way_to_go_on_without_it(tmp_path, name, content):
    write_shard(tmp_path / "a.jsonl", range(3))
    write_shard(tmp_path / "deep/b.jsonl", range(3, 6))
    before = Shards(tmp_path)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(StokerError, match=rf"would not be read: {re.escape(name)}\. ") as caught:
        Shards(tmp_path)
    by_glob = Shards(re.search(r"or give (\S+) in place", str(caught.value))[1])
    (tmp_path / name).rename(tmp_path / "_left_out")
    for after in by_glob, Shards(tmp_path):
        assert after.fingerprint() == before.fingerprint() and epoch(after) == epoch(before)


def test_no_glob_is_offered_that_would_give_other_files(tmp_path):
    for name in "a.jsonl", "b.jsonl.gz", "c.jsonlines":
        write_shard(tmp_path / name, [1])
    with pytest.raises(StokerError, match="or give a list of the shards"):
        Shards(tmp_path)


def test_json_lines_beside_tars_are_refused(tmp_path):
    write_shard(tmp_path / "a.tar", [1])
    (tmp_path / "b.json").write_bytes(ROWS)
    with pytest.raises(StokerError, match=r"would not be read: b\.json\. "):
        Shards(tmp_path)


def test_what_usually_lies_beside_shards_is_skipped(tmp_path):
    write_shard(tmp_path / "a.tar", [1])
    names = "README README.md LICENSE LICENSE-2.0.txt CITATION.cff SHA256SUMS md5sums.txt a.tar.md5 a.tar.idx"
    more = "a.json info.json classes.txt manifest.csv make.py Makefile slurm-1.out Thumbs.db images/1.JPG"
    (tmp_path / "images").mkdir()
    for name in f"{names} {more}".split():
        (tmp_path / name).write_text("Some words.\n")
    (tmp_path / "upload.done").touch()
    assert ids(Shards(tmp_path)) == [1]


@pytest.mark.parametrize("pattern", ["", "/*/*.jsonl", "/**/*.jsonl"])
def test_a_folder_that_cannot_be_listed_is_an_error(tmp_path, monkeypatch, pattern):
    def scandir(path, real=os.scandir):  # root may list any folder
        if Path(path).name in locked:
            raise PermissionError(13, "Permission denied")
        return real(path)

    for number, name in enumerate(["a", "b", "_temporary", "lost+found"]):
        write_shard(tmp_path / name / "part.jsonl", [number])
    monkeypatch.setattr(os, "scandir", scandir)
    locked = ["_temporary", "lost+found"]
    assert sorted(ids(Shards(f"{tmp_path}{pattern}"))) == [0, 1]
    locked.append("b")
    with pytest.raises(StokerError, match="/b/ cannot be listed: Permission denied"):
        Shards(f"{tmp_path}{pattern}")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"files": ""}, "name of the shards is empty"),
        ({"files": Path("https://me:s3cr3t@host.invalid/a.jsonl")}, "starts with 'https://'"),
        ({"files": Path("s3://bucket/*.jsonl").absolute()}, "starts with 's3://'"),
        ({"cache": ""}, "cache must be a local folder"),
        ({"cache": "s3://bucket/cache"}, "cache must be a local folder"),
        ({"shuffle": "false"}, "shuffle must be True or False"),
    ],
)
def test_a_mistyped_argument_is_refused(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_shard(tmp_path / "12:00:/a.jsonl", [1])
    assert ids(Shards("12:00:/*.jsonl")) == [1]
    with pytest.raises(StokerError, match=message) as caught:
        Shards(**{"files": "."} | arguments)
    assert "s3cr3t" not in str(caught.value)


def test_metadata_is_no_shard_even_if_every_shard_is_a_json_file(tmp_path):
    for name, lines in {"part-0.json": 2, "state.json": 3, "stats.json": 1}.items():
        (tmp_path / name).write_text(f'{{"file": "{name}"}}\n' * lines)
    assert sorted(row["file"] for row in Shards(tmp_path)) == ["part-0.json"] * 2 + ["state.json"] * 3


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("metadata.json", '{"a": 1}\n{"a": 2}\n', "would not be read: metadata.json"),
        ("dev.json", '{\n "version": 1,\n "data": [\n  {"a": 1}]}', "would not be read: dev.json"),
        ("_delta_log/0.json", "{}", "holds a Delta table"),
    ],
)
def test_rows_are_neither_dropped_nor_repeated_for_what_lies_beside_them(tmp_path, name, content, message):
    (tmp_path / "a.jsonl").write_text('{"a": 0}\n')
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(content)
    with pytest.raises(StokerError, match=message):
        Shards(tmp_path)
