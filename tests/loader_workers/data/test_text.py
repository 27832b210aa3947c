import bz2
import gzip
import io
import lzma
import os
import re
import tarfile
import tracemalloc

import pytest

from loader_workers import StokerError
from loader_workers.data.corpus import Lines
from loader_workers.data.text import MAX_LINE_BYTES, decode_lines, read_lines

LINES = ["Grüße\taus Köln", "", "one\u2028line\u0085still\x0cone\rline", "\ufeffkept here", "  last "]
CLEAN = "".join(f"{line}\n" for line in LINES).encode()
BOM = b"\xef\xbb\xbf"
FORMS = {
    "clean.txt": CLEAN,
    "bom.txt": BOM + CLEAN,
    "crlf.txt": CLEAN.replace(b"\n", b"\r\n"),
    "crlf in text mode.txt": CLEAN.replace(b"\n", b"\r\r\n"),
    "no final newline.txt": CLEAN[:-1],
    "zipped.txt.gz": gzip.compress(CLEAN),
    "two members.gz": gzip.compress(CLEAN[:3]) + gzip.compress(CLEAN[3:]),
    "à la fois.GZ": gzip.compress(BOM + CLEAN[:-1].replace(b"\n", b"\r\n")),
}
readers = pytest.mark.parametrize("read", [read_lines, Lines])


@readers
@pytest.mark.parametrize("name", FORMS)
def test_every_saved_form_gives_the_clean_lines(tmp_path, read, name):
    (tmp_path / name).write_bytes(FORMS[name])
    assert list(read(tmp_path / name)) == LINES


@readers
@pytest.mark.parametrize(("content", "lines"), [(b"", []), (BOM, []), (b"\n", [""]), (b"a\n\n", ["a", ""])])
def test_empty_lines_count_and_an_empty_file_has_none(tmp_path, read, content, lines):
    (tmp_path / "a").write_bytes(content)
    assert list(read(tmp_path / "a")) == lines


@readers
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("ok\nKöln\n".encode("latin-1"), "line 2: the byte 0xf6 is not UTF-8"),
        ("ok\n".encode("utf-16"), "line 1: the byte 0xff is not UTF-8"),
        (b"one\rtwo\r", "line 1: lines end in CR alone"),
        (b"one\rtwo\n", "line 1: lines end in CR alone"),
        (b"one\rtwo\rthree\r\n", "line 1: lines end in CR alone"),
        (b"one\rtwo\nlines\rthree\rfour", "line 1: lines end in CR alone"),
        (b"title\none\rtwo\rthree\n", "line 2: lines end in CR alone"),
        (b"lf\n" * 9 + b"one\rtwo\r", "line 10: lines end in CR alone"),
        (b"lf\n" * 200 + b"cr\r" * 101 + b"lf\n" * 200, "line 201: lines end in CR alone"),
        (b"whole\n" + bytes(512) + b"lines\n", "line 2: NUL bytes"),
        (b"utf-8\n" + "appended\r\n".encode("utf-16-le"), "line 2: NUL bytes"),
        (BOM + b"cut \xc3", "line 1: the byte 0xc3 is not UTF-8"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_other_encodings_and_line_ends_are_refused_with_their_line(tmp_path, read, content, message):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(StokerError, match=re.escape(f"a.txt, {message}")):
        list(read(tmp_path / "a.txt"))


@readers
@pytest.mark.parametrize(
    "content", [CLEAN, gzip.compress(CLEAN)[:-12], gzip.compress(CLEAN)[:10] + bytes(40)]
)
def test_a_damaged_gzip_file_is_named(tmp_path, read, content):
    (tmp_path / "a.gz").write_bytes(content)
    with pytest.raises(StokerError, match=r"a\.gz is not a whole gzip file"):
        list(read(tmp_path / "a.gz"))


@readers
def test_a_missing_file_and_a_folder_are_named(tmp_path, read):
    with pytest.raises(StokerError, match="absent: No such file"):
        list(read(tmp_path / "absent"))
    with pytest.raises(StokerError, match=f"{tmp_path.name}: Is a directory"):
        list(read(tmp_path))


def test_a_line_at_the_limit_is_read_whole():
    stream = io.BytesIO(b"a" * MAX_LINE_BYTES + b"\r\nb")
    assert [len(line) for line in decode_lines(stream, "input")] == [MAX_LINE_BYTES, 1]


@readers
def test_an_endless_line_is_refused_in_bounded_memory(tmp_path, read):
    (tmp_path / "bomb.gz").write_bytes(gzip.compress(b"fine\n") + gzip.compress(b"a" * 2**20) * 2000)
    tracemalloc.start()
    try:
        with pytest.raises(StokerError, match=r"bomb\.gz, line 2: longer than the limit of 16 MiB"):
            list(read(tmp_path / "bomb.gz"))
        assert tracemalloc.get_traced_memory()[1] < 4 * MAX_LINE_BYTES
    finally:
        tracemalloc.stop()


def test_a_line_is_given_before_the_next_is_read():
    stream = io.BytesIO(b"first\n\xff")
    assert next(decode_lines(stream, "input")) == "first"


@readers
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("text", ["one\ntwo\n", "one\r\ntwo\r\n", "one", "да\nнет\n"])
def test_wide_encodings_without_a_mark_are_refused(tmp_path, read, encoding, text):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    with pytest.raises(StokerError, match=r"a\.txt, line [12]: NUL bytes, as in UTF-16"):
        list(read(tmp_path / "a.txt"))


@readers
def test_the_stray_crs_and_nuls_of_crawled_text_stay_in_their_lines(tmp_path, read):
    lines = ["a\rb\rc", "d\0e", "f", "g", "h\ri"]
    (tmp_path / "a.txt").write_bytes("\n".join(lines).encode())
    assert list(read(tmp_path / "a.txt")) == lines


def test_no_line_of_a_stream_with_cr_line_ends_is_given():
    with pytest.raises(StokerError, match="lines end in CR alone"):
        next(decode_lines(io.BytesIO(b"a.jpg\rb.jpg\r\n"), "input"))


def test_a_long_file_with_cr_line_ends_is_not_taken_for_one_long_line():
    with pytest.raises(StokerError, match="line 1: lines end in CR alone"):
        next(decode_lines(io.BytesIO(b"abc\r" * (MAX_LINE_BYTES // 3)), "input"))


def tar():
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))
    return stream.getvalue()


OTHER_FORMATS = {
    "a gzip file": ("a", gzip.compress(CLEAN)),
    "a bzip2 file": ("a.bz2", bz2.compress(CLEAN)),
    "an xz file": ("a.xz", lzma.compress(CLEAN)),
    "a tar archive": ("a.tar.gz", gzip.compress(tar())),
    "a Parquet file": ("a.parquet", b"PAR1\x15\x04\x15\n"),
    "a Git LFS pointer": ("a", b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12\n"),
}


@readers
@pytest.mark.parametrize("found", OTHER_FORMATS)
def test_another_format_is_named(tmp_path, read, found):
    name, content = OTHER_FORMATS[found]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(StokerError, match=f"{name} is {found}, not plain text"):
        list(read(tmp_path / name))


@readers
@pytest.mark.parametrize("line", ["PAR1 is a receptor", "BZh9", "GIF89a", "PK", "RIFF", "version https://a"])
def test_text_may_start_like_another_format(tmp_path, read, line):
    (tmp_path / "a").write_text(f"{line}\nand more\n")
    assert list(read(tmp_path / "a")) == [line, "and more"]


def test_a_pipe_is_not_indexed_as_an_empty_file(tmp_path):
    os.mkfifo(tmp_path / "a")
    with pytest.raises(StokerError, match="a is a pipe"):
        Lines(tmp_path / "a")
