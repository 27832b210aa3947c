import csv
import gzip
import hashlib
import io
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from loader_workers import migrations
from trainer import StokerError
from trainer.recipes.finetune import job, rows
from trainer.recipes.finetune.rows import Rows

QUESTION, ANSWER = {"role": "user", "content": "fünf"}, {"role": "assistant", "content": "five"}
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}]}
RECORDS = [
    {"messages": [QUESTION, ANSWER], "id": 7},
    {"messages": [QUESTION, CALL]},
    {"prompt": "eins", "completion": "one"},
    {"text": "zwei\u2028two"},
]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


SYSTEM, RESULT = {"role": "system", "content": "Be brief."}, {"role": "tool", "content": "2"}


def read(path, content, **options):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Rows(rows.read([path]), **options)


def every(found):
    return [found.row(index) for index in range(len(found))]


def test_jsonl_as_windows_saves_it_gzip_and_parquet_give_the_same_rows(tmp_path):
    plain = read(tmp_path / "a.jsonl", "\n".join(LINES))
    windows = read(tmp_path / "b.txt", "".join(f"\ufeff{line}\r\n\r\n" for line in LINES))
    packed = read(tmp_path / "c.jsonl.gz", gzip.compress("\n".join(LINES).encode()))
    pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(RECORDS)), tmp_path / "d")
    table = Rows(rows.read([tmp_path / "d"]))
    (fingerprint,) = {one.fingerprint() for one in (plain, windows, packed, table)}
    assert migrations.fingerprint("67a514c7b4f6044b8093029aaec5a4cd", fingerprint) == fingerprint  # 0e2fe13's
    assert plain.fingerprint() != read(tmp_path / "e.jsonl", "\n".join(LINES[::-1])).fingerprint()
    assert (windows.where(3), windows.row(3)) == (f"{tmp_path / 'b.txt'}, line 7", RECORDS[3])
    assert (table.where(2), table.row(2)) == (f"{tmp_path / 'd'}, row 3", RECORDS[2])
    assert table.row(1)["messages"][1] == CALL | {"content": ""}


def said(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"conversations": said(("human", "fünf"), ("gpt", "five")), "text": "a"}, [QUESTION, ANSWER]),
        ({"conversations": [QUESTION, ANSWER], "system": "Be brief."}, [SYSTEM, QUESTION, ANSWER]),
        ({"messages": [QUESTION, ANSWER], "system": "Be brief."}, [SYSTEM, QUESTION, ANSWER]),
        ({"messages": [SYSTEM, QUESTION, ANSWER], "system": "Be brief."}, [SYSTEM, QUESTION, ANSWER]),
        (
            {"prompt": "fünf", "completion": "five", "system": "Be brief."},
            [SYSTEM, QUESTION | {"weight": 0}, ANSWER],
        ),
        ({"instruction": "fünf", "input": float("nan"), "output": "five"}, [QUESTION, ANSWER]),
        ({"messages": json.dumps([QUESTION, ANSWER])}, [QUESTION, ANSWER]),
        ({"instruction": "fünf", "input": "", "output": "five", "text": "a"}, [QUESTION, ANSWER]),
        ({"instruction": "a", "input": "b", "output": "five"}, [QUESTION | {"content": "a\n\nb"}, ANSWER]),
        (
            {"instruction": "a", "context": "b", "response": "five"},
            [QUESTION | {"content": "a\n\nb"}, ANSWER],
        ),
        (
            {"instruction": "fünf", "output": "five", "system": "Be brief.", "history": [["fünf", "five"]]},
            [SYSTEM, *[QUESTION, ANSWER] * 2],
        ),
        (
            {
                "conversations": said(
                    ("function_call", '{"name": "add", "arguments": {"a": 1}}'), ("observation", "2")
                )
            },
            [CALL | {"content": "", "tool_calls": [{"type": "function", **CALL["tool_calls"][0]}]}, RESULT],
        ),
    ],
)
def test_other_trainers_forms_give_the_same_chat(tmp_path, record, messages):
    row = read(tmp_path / "a.jsonl", json.dumps(record)).row(0)
    if "prompt" in row:
        row["messages"] = [QUESTION | {"content": row["prompt"]}, ANSWER | {"content": row["completion"]}]
    assert row["messages"] == messages


@pytest.mark.parametrize("write", [json.dumps, repr, lambda chat: str(np.array(chat))])
def test_a_table_may_hold_chats_and_an_answer_that_is_a_list(tmp_path, write):
    cells = [
        ["messages", "prompt", "completion"],
        [write([QUESTION, ANSWER]), "", ""],
        ["", "a", '[{"b": 1}]'],
    ]
    csv.writer(table := io.StringIO()).writerows(cells)
    assert every(read(tmp_path / "a.csv", table.getvalue())) == [
        {"messages": [QUESTION, ANSWER], "tools": None},
        {"prompt": "a", "completion": '[{"b": 1}]'},
    ]


def test_the_text_does_not_stand_in_for_a_tables_empty_completion(tmp_path):
    with pytest.raises(StokerError, match=r"line 2: a row needs .* it has 'prompt'"):
        read(tmp_path / "a.csv", "prompt,completion,text\na,,Question: a").row(0)


def test_sharegpts_bare_tools_get_the_form_that_templates_read(tmp_path):
    record = {"conversations": [QUESTION, ANSWER], "tools": '[{"name": "add"}]'}
    tools = read(tmp_path / "a.jsonl", json.dumps(record)).row(0)["tools"]
    assert tools == [{"type": "function", "function": {"name": "add"}}]


def test_tools_that_parquet_holds_as_json_values_are_parsed_but_not_for_an_earlier_run(tmp_path):
    schemas = pyarrow.array(['{"a": {"default": null}}']).cast(pyarrow.json_())
    tools = pyarrow.StructArray.from_arrays([schemas], ["parameters"])
    table = {"messages": [[QUESTION, ANSWER]], "tools": pyarrow.ListArray.from_arrays([0, 1], tools)}
    pyarrow.parquet.write_table(pyarrow.table(table), tmp_path / "a.parquet")
    found = Rows(rows.read([tmp_path / "a.parquet"]))
    assert found.row(0)["tools"] == [{"parameters": {"a": {"default": None}}}]
    assert found.row(0, as_earlier=True)["tools"] == [{"parameters": '{"a": {"default": null}}'}]


def test_the_fingerprint_covers_an_answer_beside_a_text_and_still_matches_an_earlier_runs(tmp_path):
    def fingerprint(**record):
        return read(tmp_path / "a.jsonl", json.dumps({"text": "a"} | record)).fingerprint()

    first, edited = fingerprint(instruction="b", output="c"), fingerprint(instruction="b", output="d")
    assert migrations.fingerprint(first, edited) != edited
    assert migrations.fingerprint(fingerprint(), first) != first
    assert migrations.fingerprint(hashlib.sha256(b'{"text": "a"}').hexdigest()[:32], first) == first


def test_an_edit_to_a_bad_row_changes_the_caches_key(tmp_path):
    assert read(tmp_path / "a.jsonl", '{"a": 1}').digest != read(tmp_path / "a.jsonl", '{"b": 1}').digest


def test_a_file_to_validate_on_is_refused_among_the_training_files(tmp_path):
    for name in "a.jsonl", "b.jsonl":
        (tmp_path / name).write_text(LINES[0])
    with pytest.raises(StokerError, match=r"b\.jsonl is in both --job.data and --job.valid"):
        job("unused", tmp_path, tmp_path / "b.jsonl").train.factory()


def test_a_chat_is_held_out_in_all_of_its_forms_or_in_none(tmp_path):
    pairs = [{"prompt": f"{number}", "completion": "five"} for number in range(40)]
    chats = [{"messages": [QUESTION | {"content": one["prompt"]}, ANSWER]} for one in pairs]
    held = every(
        read(tmp_path / "a.jsonl", "\n".join(map(json.dumps, pairs + chats)), held_out=0.5, validates=True)
    )
    prompts = [row.get("prompt") or row["messages"][0]["content"] for row in held]
    assert prompts[: len(prompts) // 2] == prompts[len(prompts) // 2 :]


def test_a_row_is_held_out_by_its_content_so_that_appending_moves_none(tmp_path):
    def split(count):
        lines = "\n".join(json.dumps({"text": f"row {number % 300}"}) for number in range(count))
        found = (read(tmp_path / "a.jsonl", lines, held_out=0.1, validates=one) for one in (False, True))
        return [[row["text"] for row in every(one)] for one in found]

    (train, valid), (more_train, more_valid) = split(200), split(400)
    assert len(train) + len(valid) == 200 and 10 < len(valid) < 30
    assert (more_train[: len(train)], more_valid[: len(valid)]) == (train, valid)
    assert not set(more_train) & set(more_valid)
    with pytest.raises(StokerError, match="holds out none of so few rows"):
        split(1)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ('{"text": "a"', "not one whole JSON object"),
        ('{"text": "\\ud800"}', "half of a surrogate pair"),
        ('"a"', "must be a JSON object"),
        ({"question": "a", "answer": "b"}, "it has 'question', 'answer'"),
        ({"instruction": "a", "text": "b"}, "`output` must be a string"),
        ({"prompt": "a", "completion": None}, "it has 'prompt'"),
        ({"prompt": "a", "completion": 4}, "`completion` must be a string or a list of messages, not 4"),
        ({"text": ""}, "not empty"),
        ({"messages": [QUESTION]}, "no assistant's message"),
        ({"messages": [{"who": "human"}]}, "message 1 of `messages` must be an object with"),
        ({"messages": [QUESTION, ANSWER | {"role": "gpt"}]}, "message 2 of `messages` has the role 'gpt'"),
        ({"messages": [QUESTION | {"content": [{"type": "image"}]}, ANSWER]}, "must be text"),
        ({"messages": [QUESTION, ANSWER | {"weight": 0.5}]}, "must be 0 or 1"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, record, cause):
    line = record if isinstance(record, str) else json.dumps(record)
    with pytest.raises(StokerError, match=rf"a\.jsonl, line 3: .*{cause}"):
        read(tmp_path / "a.jsonl", f"{LINES[0]}\n\n{line}\n").row(1)
