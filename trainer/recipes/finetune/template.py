"""Renders chats with a model's template, in the form of messages that this template reads."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import date
from functools import cached_property, partial
from typing import Any

from jinja2 import TemplateError

from loader_workers import StokerError
from trainer.recipes.finetune.forms import Message, from_json

OTHER_TEMPLATE = "give another with --job.chat_template FILE"
MARK = "7305918462"
"""Stands in a chat to show where it lands. Trimming, escaping and a change of case leave digits alone."""
QUESTION = {"role": "user", "content": "Hello"}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "look",
            "description": "Looks.",
            "parameters": {"type": "object", "properties": {"at": {"type": "string", "description": "It."}}},
        },
    }
]
_CALL_ID = "call00001"  # Mistral's templates demand nine letters or digits


class TemplateFailed(StokerError):
    """The template raised an error for one chat."""


class UnusableTemplate(StokerError):
    """No chat can be trained on with this template."""


def sample_call(arguments: Any) -> Message:
    function = {"name": "look", "arguments": arguments}
    call = {"id": _CALL_ID, "type": "function", "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def sample_result(content: str) -> Message:
    return {"role": "tool", "name": "look", "tool_call_id": _CALL_ID, "content": content}


class Template:
    def __init__(self, tokenizer: Any, source: str, today: date) -> None:
        """`today` stands in for the clock, since some templates print the date."""
        # Imported late, since transformers takes seconds to load.
        from transformers.utils.chat_template_utils import render_jinja_template

        # `apply_chat_template` calls this, after converting messages that are not plain data.
        self._render: Callable[..., Any] = partial(
            render_jinja_template,
            chat_template=_clock(source, today) + source,
            **tokenizer.special_tokens_map,
        )
        self._wants_parts = False
        if not self._shows(chat := [QUESTION, {"role": "assistant", "content": MARK}]):
            self._wants_parts = True  # as the templates of models that also take images do
            self._wants_parts = self._shows(chat)

    def render(self, messages: list[Message], tools: Any = None, prompt: bool = False) -> str:
        if self._wants_parts:
            messages = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]
        try:
            return self._render([messages], tools or None, add_generation_prompt=prompt)[0][0]
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise TemplateFailed(f"the chat template failed: {error}") from None

    def with_arguments(self, messages: list[Message]) -> list[Message]:
        """The chat with each tool call's arguments as an object, or as JSON if the template needs that."""
        return [
            one | {"tool_calls": self._calls(one["tool_calls"], turn)} if "tool_calls" in one else one
            for turn, one in enumerate(messages, 1)
        ]

    @cached_property
    def _wants_json(self) -> bool:
        """Such a template joins the arguments to other text, which fails for a dict or prints its `repr`."""
        as_json = self._shows([QUESTION, sample_call(json.dumps({"at": MARK}))], TOOLS, f'{{"at": "{MARK}"}}')
        as_object = [QUESTION, sample_call({"at": MARK})]
        return as_json and (not self._shows(as_object, TOOLS) or self._shows(as_object, TOOLS, "{'at'"))

    def _shows(self, messages: list[Message], tools: Any = None, text: str = MARK) -> bool:
        with suppress(TemplateFailed):
            rendered = self.render(messages, tools)
            return text in rendered and "{'type': 'text'" not in rendered
        return False

    def _calls(self, calls: Any, turn: int) -> list[dict[str, Any]]:
        calls = from_json(calls)
        calls = [from_json(call) for call in calls] if isinstance(calls, list) else [None]
        functions = [call.get("function", call) if isinstance(call, dict) else None for call in calls]
        if not all(isinstance(one, dict) and isinstance(one.get("name"), str) for one in functions):
            raise StokerError(
                f"the `tool_calls` of message {turn} must be a list of objects, each with a `function` that "
                "has a `name`"
            )
        done = []
        for call, function in zip(calls, functions, strict=True):
            assert function
            if "arguments" not in function and (others := function.keys() - {"name", "id", "type", "index"}):
                raise StokerError(f"a tool call in message {turn} has `{min(others)}`; call it `arguments`")
            given = function.get("arguments") or {}
            if not isinstance(arguments := from_json(given), dict):
                raise StokerError(
                    f"the `arguments` of a tool call in message {turn} must be a JSON object, "
                    f"not {given!r:.40}"
                )
            function = function | {
                "arguments": json.dumps(arguments, ensure_ascii=False) if self._wants_json else arguments
            }
            done.append(call | {"function": function} if "function" in call else _nested(function))
        return done


def _nested(call: dict[str, Any]) -> dict[str, Any]:
    """A call that was given without `function`, which most templates look for."""
    function = {key: call[key] for key in ("name", "arguments")}
    return {"type": "function", "function": function} | {key: call[key] for key in call.keys() & {"id"}}


def _clock(source: str, today: date) -> str:
    """A macro that hides transformers' `strftime_now`, since no function can be passed to a template."""
    if "strftime_now" not in source:
        return ""
    directives = sorted(set(re.findall(r"%-?[A-Za-z]", source)))
    filters = "".join(f" | replace('{one}', {json.dumps(today.strftime(one))})" for one in directives)
    return f"{{% macro strftime_now(format) %}}{{{{ format{filters} }}}}{{% endmacro %}}{{{{ '' }}}}"
