"""Brings a row of any accepted form into one of three: a text, a prompt with its completion, or a chat."""

import ast
import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from loader_workers import StokerError

Message = dict[str, Any]
Row = dict[str, Any]
"""`text`; or `prompt` and `completion` as strings; or `messages`, with `tools` if it has any."""

COLUMNS = ("messages", "prompt", "completion", "conversations", "instruction", "output", "text")
REASONING = "reasoning_content", "reasoning", "thinking"
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
_MISSING_COMMA = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|\}(?=\s+\{)""")
"""A NumPy array's `str` has none between its dicts. The group is a string, which stays as it is."""


def row_of(record: Mapping[str, Any]) -> Row:
    """The record in the first form that fits. A null counts as missing, and so does pandas' NaN."""
    record = {key: value for key, value in record.items() if not _is_nan(value)}
    messages, prompt, completion, text = map(record.get, ("messages", "prompt", "completion", "text"))
    if messages is not None:
        return _chat(_messages(messages, "messages"), record)
    if isinstance(prompt, str) and isinstance(completion, str) and not record.get("system"):
        return {"prompt": prompt, "completion": completion}
    if prompt is not None and completion is not None:
        context = [one | {"weight": 0} for one in _messages(prompt, "prompt", "user")]
        return _chat(context + _messages(completion, "completion", "assistant"), record)
    if record.get("conversations") is not None:
        row = _chat(_messages(record["conversations"], "conversations"), record)
        return row | {"tools": row["tools"] and list(map(_as_function, row["tools"]))}
    if record.get("instruction") is not None:
        return _alpaca(record)
    if text is None or completion is not None:
        found = ", ".join(repr(key) for key, value in record.items() if value is not None)
        raise StokerError(
            "a row needs `messages`, `conversations`, `prompt` and `completion`, `instruction` and `output`, "
            f"or `text`; it has {found or 'no value'}"
        )
    if not isinstance(text, str) or not text:
        raise StokerError(f"`text` must be a string that is not empty, not {text!r:.40}")
    return {"text": text}


def with_lists(cells: Mapping[str, str | None]) -> dict[str, Any]:
    """A table's row, with its lists parsed. pandas writes a list's `repr`, and other programs JSON."""
    record: dict[str, Any] = dict(cells)
    if cells.get("prompt") and "completion" in cells:  # if that cell is empty, `text` must not stand in
        record.pop("text", None)
    for key in "messages", "conversations", "tools", "history", "prompt", "completion":
        if (cell := cells.get(key) or "").startswith("["):
            if isinstance(value := from_json(cell), str):
                with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                    value = ast.literal_eval(_MISSING_COMMA.sub(lambda found: found[1] or "},", cell))
            is_chat = isinstance(value, list) and value and isinstance(value[0], dict) and "role" in value[0]
            if is_chat or key not in ("prompt", "completion"):  # any other list there is a text
                record[key] = value
    return record


def is_trained_on(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _alpaca(record: Mapping[str, Any]) -> Row:
    """Dolly has the same form, with `context` and `response`."""

    def text(*keys: str, default: str | None = None) -> str:
        value = next((record[key] for key in keys if record.get(key) is not None), default)
        if not isinstance(value, str):
            raise StokerError(f"`{keys[0]}` must be a string, not {value!r:.40}")
        return value

    prompt = "\n\n".join(filter(str.strip, (text("instruction"), text("input", "context", default=""))))
    completion, history = text("output", "response"), from_json(record.get("history")) or []
    if not isinstance(history, list) or not all(isinstance(one, list) and len(one) == 2 for one in history):
        raise StokerError(f"`history` must be a list of [question, answer] pairs, not {history!r:.40}")
    if not history and not record.get("system"):
        return {"prompt": prompt, "completion": completion}
    turns = [
        {"role": role, "content": content}
        for pair in (*history, (prompt, completion))
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]
    return _chat(_messages(turns, "history"), record)


def _as_function(tool: dict[str, Any]) -> dict[str, Any]:
    """ShareGPT's tools are bare schemas, and templates expect OpenAI's form."""
    return {"type": "function", "function": tool} if "name" in tool and "function" not in tool else tool


def _chat(messages: list[Message], record: Mapping[str, Any]) -> Row:
    if not any(map(is_trained_on, messages)):
        raise StokerError("the chat has no assistant's message to train on")
    if record.get("system"):
        system = _message({"role": "system", "content": record["system"]}, "`system`")
        is_repeated = messages[0].items() >= system.items()
        messages = messages if is_repeated else [system, *messages]
    tools = from_json(record.get("tools")) or None
    if isinstance(tools, list):
        tools = list(map(from_json, tools))
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise StokerError(f"`tools` must be a list of JSON schemas, not {tools!r:.40}")
    return {"messages": messages, "tools": tools}


def _messages(value: Any, field: str, role_of_text: str = "") -> list[Message]:
    if role_of_text and isinstance(value, str):
        return [{"content": value, "role": role_of_text}]
    if not isinstance(value := from_json(value), list):
        raise StokerError(
            f"`{field}` must be {'a string or ' * bool(role_of_text)}a list of messages, not {value!r:.40}"
        )
    return [
        {"content": one["content"], "role": one["role"]}
        if _is_plain(one)
        else _message(one, f"message {number} of `{field}`")
        for number, one in enumerate(value, 1)
    ]


def _is_plain(given: Any) -> bool:
    """Most messages are, and one process reads them all."""
    return (
        type(given) is dict
        and len(given) == 2
        and type(given.get("content")) is str
        and given.get("role") in _ROLES
    )


def _message(given: Any, name: str) -> Message:
    if isinstance(given := from_json(given), dict) and given.get("role") is None and "from" in given:
        given = _from_sharegpt(given, name)
    if not isinstance(given, dict) or "role" not in given:
        raise StokerError(f"{name} must be an object with `role` and `content`, not {given!r:.40}")
    message = {key: value for key, value in given.items() if value is not None and value != []}
    if message.get("role") not in _ROLES:
        raise StokerError(f"{name} has the role {given['role']!r:.40}; use one of {', '.join(_ROLES)}")
    if message.get("weight", 1) not in (0, 1):
        raise StokerError(f"the `weight` of {name} must be 0 or 1, not {message['weight']!r:.40}")
    content = message.get("content", "" if message.keys() & {"tool_calls", "function_call"} else None)
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise StokerError(f"the `content` of {name} must be text, not {content!r:.40}")
    message["content"] = content
    return dict(sorted(message.items()))


def _from_sharegpt(given: Mapping[str, Any], name: str) -> Message:
    speaker, value = str(given["from"]), given.get("value")
    message = {key: one for key, one in given.items() if key not in ("from", "value")}
    message["role"] = _SHAREGPT_ROLES.get(speaker, speaker)
    if speaker != "function_call":
        return message | {"content": value}
    calls = parsed if isinstance(parsed := from_json(value), list) else [parsed]
    if not all(isinstance(call, dict) and "name" in call for call in calls):
        raise StokerError(f"{name} must hold JSON with `name` and `arguments`, not {value!r:.40}")
    return message | {"tool_calls": [{"type": "function", "function": call} for call in calls]}


def from_json(value: Any) -> Any:
    """Columnar formats often hold a list or an object as a JSON string. Any other value stays as it is."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
