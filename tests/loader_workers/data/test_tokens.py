import gzip
import json
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from loader_workers import StokerError
from loader_workers.data.tokens import Windows, files_under, read_ids, read_text


def ids(path, values, vocabulary=2**16):
    np.asarray(values, "<u2").tofile(path)
    return read_ids(path, vocabulary)


def test_windows_make_each_token_of_their_span_a_target_once(tmp_path):
    windows = Windows(ids(tmp_path / "a.bin", range(60_000, 60_020)), range(2, 14), context=3)
    assert [(window - 60_000).tolist() for window in windows] == [[2, 3, 4, 5], [5, 6, 7, 8], [8, 9, 10, 11]]


def test_a_folder_is_its_visible_files_in_order_as_clean_text(tmp_path):
    for folder in ("b", ".git"):
        (tmp_path / folder).mkdir()
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbfone\r\n\r\ntwo")
    (tmp_path / "b" / "c.gz").write_bytes(gzip.compress("drei ü\n".encode()))
    (tmp_path / ".DS_Store").write_bytes(b"\xff")
    (tmp_path / ".git" / "index").write_bytes(b"\xff")
    tokens = read_text(files_under(tmp_path), "folder")
    assert bytes(tokens.read(0, len(tokens)).tolist()).decode() == "one\n\ntwo\ndrei ü\n"


def test_no_room_to_unpack_names_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(StokerError, match=r"cannot unpack book into \S+absent.*TMPDIR"):
        read_text([], "book")


def test_an_id_beyond_the_vocabulary_is_named_with_its_place(tmp_path):
    with pytest.raises(StokerError, match=r"a\.bin: token 2 has the id 300, but the vocabulary holds 300"):
        ids(tmp_path / "a.bin", [1, 299, 300, 4], vocabulary=300).read(1, 4)


@pytest.mark.parametrize(("name", "message"), [("a.bin", "an odd number"), ("a.npy", "bare uint16 ids")])
def test_what_is_not_a_file_of_ids_is_refused(tmp_path, name, message):
    (tmp_path / name).write_bytes(b"abc")
    with pytest.raises(StokerError, match=message):
        read_ids(tmp_path / name, 256)


@pytest.mark.parametrize("count", [0, 4])
def test_too_few_tokens_are_refused(tmp_path, count):
    with pytest.raises(StokerError, match=f"too short for a context of 4: it has {count} tokens"):
        Windows(ids(tmp_path / "a.bin", range(count)), range(count), context=4)


def test_the_fingerprint_sees_any_one_token_change_but_not_the_path(tmp_path):
    values = np.zeros(100_001)
    original = ids(tmp_path / "a.bin", values).fingerprint()
    assert ids(tmp_path / "b.bin", values).fingerprint() == original
    for place in (0, 32_767, 32_768, 65_536, 98_304, 100_000):
        assert ids(tmp_path / "c.bin", np.arange(len(values)) == place).fingerprint() != original


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        content = text.encode()
        (folder / name).write_bytes(gzip.compress(content) if name.lower().endswith(".gz") else content)
    return folder


def text_under(folder, **options):
    tokens = read_text(files_under(folder), "text", **options)
    return bytes(tokens.read(0, len(tokens)).tolist()).decode()


DOCUMENTS = [{"id": 1, "text": "One.\nTwo."}, {"id": 2, "text": "Three."}]
JSON_LINES = "".join(f"{json.dumps(document)}\n" for document in DOCUMENTS)
RECORDS = {
    "a.jsonl": JSON_LINES,
    "a.JSONL.GZ": "\n" + JSON_LINES,
    "one record.ndjson": '{"code": "pass"}\n',
    "commented.jsonl": "# Exported today\n" + JSON_LINES,
    "strings.jsonl": '"One."\n"Two."\n',
    "shard.json.gz": JSON_LINES.replace('"text"', '"raw"'),
    "array.json": json.dumps(DOCUMENTS) + "\n",
    "indented.json": json.dumps({"data": DOCUMENTS}, indent=2) + "\n",
    "part-00000": JSON_LINES,
    "a.txt": JSON_LINES,
}


@pytest.mark.parametrize("name", RECORDS)
def test_json_records_are_refused_unless_they_are_wanted_raw(tmp_path, name):
    write(tmp_path, {"README.md": "Read me.\n", name: RECORDS[name]})
    with pytest.raises(StokerError, match=f"{name} holds JSON records.*jq -r .text.*raw_json"):
        text_under(tmp_path)
    assert text_under(tmp_path, raw_json=True) == "Read me.\n" + RECORDS[name]


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": JSON_LINES + "These are two records.\n"},
        {"a.txt": '{"text": "A single line."}\n'},
        {"a.txt": '[1] A footnote.\n"Speak," she said.\n{Aside}\n'},
        {"a.txt": "[" * 100_000 + "\n[]\n"},
        {"a.log": '{"level": "info"}\n{"level": "error"}\n'},
        {"a.py": "{'text': 1}\n{'text': 2}\n"},
        {"package.json": '{\n  "name": "a"\n}\n'},
        {"a.js": "a()\n", "b.js": "b()\n", "fixture.json": json.dumps(DOCUMENTS) + "\n"},
    ],
)
def test_text_and_source_code_that_resemble_json_are_read(tmp_path, files):
    assert text_under(write(tmp_path, files)) == "".join(files.values())


def test_text_is_read_whole_from_a_pipe():
    reading, writing = os.pipe()
    with open(reading, "rb"):
        with open(writing, "wb") as pipe:
            pipe.write(b"line\n" * 50)
        assert text_under(Path(f"/dev/fd/{reading}")) == "line\n" * 50


def test_linked_folders_are_read_and_each_only_once(tmp_path):
    write(tmp_path, {"text/b/1": "b\n", "text/d/e/1": "e\n", "text/@eaDir/1": "x\n", "disk/1": "c\n"})
    links = {"a": "d/e", "c": "../disk", "f": "../disk", "b/up": "..", "above": "..", ".#lock": "gone"}
    for name, target in links.items():
        (tmp_path / "text" / name).symlink_to(target)
    assert text_under(tmp_path / "text") == "b\nc\ne\n"


def test_a_broken_link_among_text_files_is_refused(tmp_path):
    write(tmp_path, {"a.txt": "a\n"})
    (tmp_path / "b.txt").symlink_to("unmounted/b.txt")
    with pytest.raises(StokerError, match=r"b\.txt is a broken link to unmounted/b\.txt"):
        files_under(tmp_path)


@pytest.mark.skipif(os.geteuid() == 0, reason="root may read any folder")
def test_a_folder_that_cannot_be_listed_is_refused(tmp_path):
    (tmp_path / "closed").mkdir(mode=0)
    try:
        with pytest.raises(StokerError, match="closed: Permission denied"):
            files_under(tmp_path)
    finally:
        (tmp_path / "closed").chmod(0o700)


IDS = np.random.default_rng(0).integers(50_000, size=500).astype("<u2")
LLM_C_HEADER = np.array([20240520, 1, len(IDS), *[0] * 253], "<i4").tobytes()
NOT_BARE_IDS = [
    (lambda file: file.write(IDS.astype("<i4").tobytes()), "holds 32-bit or 64-bit ids"),
    (lambda file: file.write((IDS % 65).astype("<i8").tobytes()), "holds 32-bit or 64-bit ids"),
    (lambda file: file.write((IDS.astype("<u4") * 3).tobytes()), "holds 32-bit or 64-bit ids"),
    (lambda file: np.save(file, IDS), r"is a NumPy \.npy file"),
    (lambda file: np.savez(file, IDS), "is a zip archive"),
    (lambda file: file.write(safetensors.numpy.save({"ids": IDS})), "is a safetensors file"),
    (lambda file: file.write(gzip.compress(IDS.tobytes())), "is a gzip file"),
    (lambda file: file.write(LLM_C_HEADER + IDS.tobytes()), "is a token file with llm.c's header"),
    (lambda file: np.savetxt(file, IDS, "%d"), "is text"),
    (lambda file: file.write(JSON_LINES.encode()), "is text"),
]


@pytest.mark.parametrize(("save", "message"), NOT_BARE_IDS)
def test_ids_saved_another_way_are_refused_whatever_the_name(tmp_path, save, message):
    with (tmp_path / "a.bin").open("wb") as file:
        save(file)
    with pytest.raises(StokerError, match=f"a.bin {message}.*astype"):
        read_ids(tmp_path / "a.bin", 2**16)


@pytest.mark.parametrize(
    "values",
    [IDS, IDS % 2, IDS % 4, IDS % 95 + 32, np.tile([7, 0], 200), np.pad(IDS[:9], (0, 500)), [0x2020] * 99],
)
def test_ids_of_any_distribution_are_read(tmp_path, values):
    assert ids(tmp_path / "a.bin", values).read(0, len(values)).tolist() == list(values)
