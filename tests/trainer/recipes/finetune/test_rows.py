import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from trainer import StokerError
from trainer.recipes.finetune.rows import RowFile

QUESTION, ANSWER = {"role": "user", "content": "fünf"}, {"role": "assistant", "content": "five"}
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}]}
RECORDS = [
    {"messages": [QUESTION, ANSWER], "id": 7},
    {"messages": [QUESTION, CALL]},
    {"prompt": "eins", "completion": "one"},
    {"text": "zwei\u2028two"},
]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


def read(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return RowFile(path)


def test_jsonl_as_windows_saves_it_gzip_and_parquet_give_the_same_rows(tmp_path):
    plain = read(tmp_path / "a.jsonl", "\n".join(LINES))
    windows = read(tmp_path / "b.jsonl", "".join(f"\ufeff{line}\r\n\r\n" for line in LINES))
    packed = read(tmp_path / "c.jsonl.gz", gzip.compress("\n".join(LINES).encode()))
    pyarrow.parquet.write_table(
        pyarrow.Table.from_struct_array(pyarrow.array(RECORDS)), tmp_path / "d.parquet"
    )
    table = RowFile(tmp_path / "d.parquet")
    assert len({rows.fingerprint() for rows in (plain, windows, packed, table)}) == 1
    assert plain.fingerprint() != read(tmp_path / "e.jsonl", "\n".join(LINES[::-1])).fingerprint()
    assert windows[3] == (f"{tmp_path / 'b.jsonl'}, line 7", RECORDS[3])
    assert table[2] == (f"{tmp_path / 'd.parquet'}, row 3", RECORDS[2])
    assert table[1][1]["messages"][1] == CALL | {"content": ""}


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ('{"text": "a"', "not one whole JSON object"),
        ('{"text": "\\ud800"}', "half of a surrogate pair"),
        ('"a"', "must be a JSON object"),
        ({"instruction": "a", "output": "b"}, "it has 'instruction', 'output'"),
        ({"prompt": "a", "completion": None}, "it has 'prompt'"),
        ({"prompt": "a", "completion": 4}, "`completion` must be a string or a list of messages, not 4"),
        ({"text": ""}, "not empty"),
        ({"messages": [QUESTION]}, "no assistant's message"),
        ({"messages": [{"from": "human", "value": "a"}]}, "message 1 of `messages` must be an object with"),
        ({"messages": [QUESTION, ANSWER | {"role": "gpt"}]}, "message 2 of `messages` has the role 'gpt'"),
        ({"messages": [QUESTION | {"content": [{"type": "image"}]}, ANSWER]}, "must be text"),
        ({"messages": [QUESTION, ANSWER | {"weight": 0.5}]}, "must be 0 or 1"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, record, cause):
    line = record if isinstance(record, str) else json.dumps(record)
    with pytest.raises(StokerError, match=rf"a\.jsonl, line 3: .*{cause}"):
        read(tmp_path / "a.jsonl", f"{LINES[0]}\n\n{line}\n")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("\n", "has no rows"),
        (json.dumps(RECORDS, indent=1), "is a JSON array"),
        (b"PAR1\0\0", "Parquet data"),
    ],
    ids=["empty", "array", "cut short"],
)
def test_a_file_without_rows_is_refused(tmp_path, content, cause):
    with pytest.raises(StokerError, match=cause):
        read(tmp_path / "a.json", content)
