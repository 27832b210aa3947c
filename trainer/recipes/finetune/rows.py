"""The rows of a JSONL or Parquet file. Each is checked once, and kept in a memory-mapped temporary file."""

import hashlib
import json
import re
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from loader_workers import BadRow, StokerError, require
from loader_workers.data.mapped import Mapped
from loader_workers.data.text import read_lines

Row = dict[str, Any]
"""`text`; or `prompt` and `completion` as strings; or `messages`, with `tools` if it has any."""

_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")


class RowFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._unit, records = ("row", _parquet(path)) if _is_parquet(path) else ("line", _jsonl(path))
        self._numbers, self._offsets, self._digest = array("q"), array("q", [0]), hashlib.sha256()
        self._file = Mapped.spool(self._checked(records), str(path))
        if not self._numbers:
            raise StokerError(f"{path} has no rows")

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> tuple[str, Row]:
        """The row's place, for error messages, and the row."""
        row = json.loads(self._file.read(self._offsets[index], self._offsets[index + 1]))
        return self._where(self._numbers[index]), row

    def fingerprint(self) -> str:
        """A hash of what is trained on, so the file may be moved, compressed or converted."""
        return self._digest.hexdigest()[:32]

    def _where(self, number: int) -> str:
        return f"{self.path}, {self._unit} {number}"

    def _checked(self, records: Iterator[tuple[int, Any]]) -> Iterator[bytes]:
        for number, record in records:
            try:
                content = json.dumps(row_of(record), ensure_ascii=False).encode()
            except UnicodeEncodeError:
                raise BadRow(self._where(number), "a \\u escape is half of a surrogate pair") from None
            except (StokerError, TypeError) as error:  # Parquet has types that JSON lacks
                raise BadRow(self._where(number), str(error)) from None
            self._numbers.append(number)
            self._offsets.append(self._offsets[-1] + len(content))
            self._digest.update(content)
            yield content


def row_of(record: Any) -> Row:
    """The record as the first that fits of: messages, prompt and completion, text. A null is missing."""
    if not isinstance(record, dict):
        raise StokerError("a row must be a JSON object, with one on each line")
    messages, prompt, completion, text = map(record.get, ("messages", "prompt", "completion", "text"))
    if messages is not None:
        return _chat(_messages(messages, "messages"), record)
    if isinstance(prompt, str) and isinstance(completion, str):
        return {"prompt": prompt, "completion": completion}
    if prompt is not None and completion is not None:
        context = [{**one, "weight": 0} for one in _messages(prompt, "prompt", "user")]
        return _chat(context + _messages(completion, "completion", "assistant"), record)
    if text is None or completion is not None:
        found = ", ".join(repr(key) for key, value in record.items() if value is not None)
        raise StokerError(
            f"a row needs `messages`, or `prompt` and `completion`, or `text`; it has {found or 'no value'}"
        )
    if not isinstance(text, str) or not text:
        raise StokerError(f"`text` must be a string that is not empty, not {text!r:.40}")
    return {"text": text}


def is_trained_on(message: dict[str, Any]) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _chat(messages: list[dict[str, Any]], record: dict[str, Any]) -> Row:
    if not any(map(is_trained_on, messages)):
        raise StokerError("the chat has no assistant's message to train on")
    tools = record.get("tools") or None
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise StokerError(f"`tools` must be a list of JSON schemas, not {tools!r:.40}")
    return {"messages": messages, "tools": tools}


def _messages(value: Any, field: str, role_of_text: str = "") -> list[dict[str, Any]]:
    if role_of_text and isinstance(value, str):
        return [{"content": value, "role": role_of_text}]
    if not isinstance(value, list):
        raise StokerError(
            f"`{field}` must be {'a string or ' * bool(role_of_text)}a list of messages, not {value!r:.40}"
        )
    return [_message(one, f"message {number} of `{field}`") for number, one in enumerate(value, 1)]


def _message(given: Any, name: str) -> dict[str, Any]:
    if not isinstance(given, dict) or "role" not in given:
        raise StokerError(f"{name} must be an object with `role` and `content`, not {given!r:.40}")
    message = {key: value for key, value in given.items() if value is not None and value != []}
    if message.get("role") not in _ROLES:
        raise StokerError(f"{name} has the role {given['role']!r:.40}; use one of {', '.join(_ROLES)}")
    if message.get("weight", 1) not in (0, 1):
        raise StokerError(f"the `weight` of {name} must be 0 or 1, not {message['weight']!r:.40}")
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise StokerError(f"the `content` of {name} must be text, not {content!r:.40}")
    return dict(sorted({**message, "content": content}.items()))


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _is_parquet(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def _jsonl(path: Path) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(read_lines(path), 1):
        if not (line := line.lstrip("\ufeff").strip()):  # files joined with `cat` keep their byte-order marks
            continue
        if re.match(r"\[\s*(\{|$)", line):
            raise StokerError(f"{path} is a JSON array; write an object on each line, as `jq -c '.[]'` does")
        try:
            yield number, json.loads(line)
        except json.JSONDecodeError as error:
            problem = f"not one whole JSON object: {error.msg} (character {error.pos + 1})"
            raise BadRow(f"{path}, line {number}", problem) from None
        except (ValueError, RecursionError):
            raise BadRow(f"{path}, line {number}", "a number is too long, or nesting too deep") from None


def _parquet(path: Path) -> Iterator[tuple[int, Any]]:
    arrow, parquet = require("pyarrow", "finetune"), require("pyarrow.parquet", "finetune")
    try:
        # Without pyarrow's threads, which would not survive the fork of the loaders.
        with parquet.ParquetFile(path, pre_buffer=False) as file:
            batches = file.iter_batches(256, use_threads=False)
            yield from enumerate((_without_nulls(row) for batch in batches for row in batch.to_pylist()), 1)
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise StokerError(f"{path}: the Parquet data cannot be read ({str(error).strip()})") from None


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object every key that any row has, and a template would print the null ones."""
    if isinstance(value, dict):
        return {key: _without_nulls(one) for key, one in value.items() if one is not None}
    return [_without_nulls(one) for one in value] if isinstance(value, list) else value
