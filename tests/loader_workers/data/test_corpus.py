import gzip
import hashlib
import os
import re
import tracemalloc
from unittest.mock import patch

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from loader_workers import StokerError
from loader_workers.data.corpus import Corpus, Lines
from loader_workers.data.text import read_lines


def corpus(folder, source=b"eins\nzwei\n", target=b"one\ntwo\n", suffix=""):
    folder.mkdir(exist_ok=True)
    (folder / f"v1.0.de{suffix}").write_bytes(source)
    (folder / "v1.0.en").write_bytes(target)
    return Corpus(folder / "v1.0", "de", "en")


@settings(derandomize=True, deadline=None, max_examples=400)
@given(st.text("a ü\0\n\r\t\ufeff\u2028", max_size=12), st.booleans(), st.integers(0, 12))
@example("\ufeff\ufeffa\r\r\n", True, 1)
def test_the_index_agrees_with_reading_in_order(tmp_path_factory, text, zipped, block):
    path = tmp_path_factory.getbasetemp() / ("lines.gz" if zipped else "lines")
    path.write_bytes(gzip.compress(text.encode()) if zipped else text.encode())
    with patch("loader_workers.data.corpus._BLOCK_BYTES", block):
        try:
            expected = list(read_lines(path))
        except StokerError as error:
            with pytest.raises(StokerError, match=re.escape(str(error))):
                Lines(path)
            return
        lines = Lines(path)
    assert list(lines) == expected
    assert (
        hashlib.sha256("".join(f"{line}\n" for line in lines).encode()).hexdigest().startswith(lines.digest)
    )


@pytest.mark.parametrize(
    ("fault", "message"),
    [(b"\xff", "the byte 0xff"), (bytes(2**24 + 1), "longer than")],
    ids=["byte", "length"],
)
def test_a_fault_deep_in_a_file_is_refused_at_once_with_its_line(tmp_path, fault, message):
    (tmp_path / "a").write_bytes(b"fine\n" * 30_000 + fault + b"\nfine\n")
    with pytest.raises(StokerError, match=f"line 30001: {message}"):
        Lines(tmp_path / "a")


def test_a_large_corpus_is_indexed_and_not_held(tmp_path):
    count = 20_000
    text = "".join(f"{number:0100}\n" for number in range(count)).encode()
    tracemalloc.start()
    try:
        pairs = corpus(tmp_path, text, text)
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 20 * count
    assert [int(source) for source, _ in pairs] == list(range(count))


def test_files_that_do_not_align_are_both_named_with_their_counts(tmp_path):
    with pytest.raises(StokerError, match=r"v1\.0\.de has 2 lines but \S+v1\.0\.en has 1; they must align"):
        corpus(tmp_path, target=b"one\n")


def test_an_empty_or_missing_corpus_is_named(tmp_path):
    with pytest.raises(StokerError, match=r"v1\.0\.en are empty"):
        corpus(tmp_path, b"", b"")
    with pytest.raises(StokerError, match=r"v1\.0\.fr: no such file"):
        Corpus(tmp_path / "v1.0", "de", "fr")


def test_the_fingerprint_follows_the_text_and_not_its_form_or_place(tmp_path):
    clean = corpus(tmp_path / "a").fingerprint()
    assert (
        corpus(tmp_path / "b", gzip.compress(b"\xef\xbb\xbfeins\r\nzwei"), suffix=".gz").fingerprint()
        == clean
    )
    assert corpus(tmp_path / "c", b"eins\ndrei\n").fingerprint() != clean
    assert corpus(tmp_path / "d", b"ein\nszwei\n").fingerprint() != clean
    assert corpus(tmp_path / "e", target=b"two\none\n").fingerprint() != clean


@pytest.mark.parametrize("changed", [b"", b"eins\ndrei\n", b"eins\nzwei\ndrei\n"])
def test_a_file_that_changes_after_indexing_is_noticed(tmp_path, changed):
    path = tmp_path / "v1.0.de"
    corpus(tmp_path)
    os.utime(path, (0, 0))  # so that the change cannot fall in the same tick of the clock
    pairs = Corpus(tmp_path / "v1.0", "de", "en")
    path.write_bytes(changed)
    with pytest.raises(StokerError, match=r"v1\.0\.de has changed since it was indexed"):
        pairs[1]


def test_a_file_that_is_replaced_by_renaming_is_still_read_as_it_was(tmp_path):
    pairs = corpus(tmp_path)
    (tmp_path / "new").write_bytes(b"anders\n")
    (tmp_path / "new").replace(tmp_path / "v1.0.de")
    assert list(pairs) == [("eins", "one"), ("zwei", "two")]


def test_a_read_only_folder_works_and_is_left_alone(tmp_path):
    corpus(tmp_path, gzip.compress(b"eins\nzwei\n"), suffix=".gz")
    os.utime(tmp_path, (0, 0))  # root may write anywhere, but not without changing this time
    tmp_path.chmod(0o555)
    assert Corpus(tmp_path / "v1.0", "de", "en")[1] == ("zwei", "two")
    assert tmp_path.stat().st_mtime == 0
