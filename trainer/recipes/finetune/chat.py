"""Renders a chat with the model's template, and finds the characters that the assistant wrote.

Few templates mark the assistant's text, and those disagree about the end-of-turn token. So the chat is
rendered again in parts, and the parts are compared with the whole.
"""

import re
from contextlib import suppress
from datetime import date
from typing import Any

from jinja2 import TemplateError

from trainer import StokerError
from trainer.recipes.finetune.rows import is_trained_on

Messages = list[dict[str, Any]]

_MARK = "Q7mark7Q"  # letters and digits, which trimming and JSON escaping leave alone
_QUESTION = {"role": "user", "content": "Hello"}
_REASONING = "reasoning_content", "reasoning", "thinking"
_OTHER_TEMPLATE = "give another with --job.chat_template FILE"


class _Failed(StokerError):
    """The template raised an error."""


class ChatTemplate:
    def __init__(self, tokenizer: Any, today: date) -> None:
        """`today` stands in for the clock, since some templates print the date."""
        self._tokenizer, self._today = tokenizer, today
        added = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        closing = self.render([_QUESTION, {"role": "assistant", "content": _MARK}]).partition(_MARK)[2]
        if not (token := re.search("|".join(map(re.escape, added)) or "(?!)", closing)):
            raise StokerError(
                "the chat template puts no special token after an answer, such as {{ eos_token }}, so the "
                f"model could not learn to stop; {_OTHER_TEMPLATE}"
            )
        self.end_of_turn = token[0]
        """The token that closes an answer."""
        self._closing = closing[: token.end()]
        self._after_closing = closing.removeprefix(self._closing)
        self._has_prompt = self.render([_QUESTION], prompt=True) != self.render([_QUESTION])

    def render(self, messages: Messages, tools: Any = None, prompt: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                add_generation_prompt=prompt,
                tokenize=False,
                strftime_now=self._today.strftime,
            )
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            raise _Failed(f"the chat template failed: {error}") from None

    def answers(self, messages: Messages, tools: Any = None) -> tuple[str, list[tuple[int, int]]]:
        """The chat's text, and the span of each answer to train on, with its end-of-turn token."""
        whole = self.render(messages, tools)
        self._refuse_omissions(whole, messages, tools)
        spans = [
            self._span(whole, messages, tools, turn)
            for turn, message in enumerate(messages)
            if is_trained_on(message)
        ]
        return whole, spans

    def _span(self, whole: str, messages: Messages, tools: Any, turn: int) -> tuple[int, int]:
        start = end = None
        if turn and self._has_prompt:
            prompt = self.render(messages[:turn], tools, prompt=True)
            start = len(prompt) if whole.startswith(prompt) else None
        so_far = whole if turn == len(messages) - 1 else self.render(messages[: turn + 1], tools)
        if whole.startswith(so_far := so_far.removesuffix(self._after_closing)):
            end = len(so_far)
        if start is None or end is None:
            # The template rewrites earlier turns. So put a mark in this turn, and match the text around it.
            marked = self.render(_with(messages, turn, {"role": "assistant", "content": _MARK}), tools)
            before, *rest = marked.split(_MARK)
            if start is None and len(rest) == 1 and whole.startswith(before):
                start = len(before)
            if end is None and len(rest) == 1 and whole.endswith(rest[0]):
                end = len(whole) - len(rest[0]) + len(self._closing)
                end = end if rest[0].startswith(self._closing) else None
        if start is None or end is None or start >= end:
            raise StokerError(
                f"message {turn + 1} cannot be found in the rendered chat, since the template changes the "
                f"text around it; make it the last message of a row, or {_OTHER_TEMPLATE}"
            )
        return start, end

    def _refuse_omissions(self, whole: str, messages: Messages, tools: Any) -> None:
        """Refuse a chat that would lose content: a template silently skips unknown roles and fields."""
        if tools and self.render(messages) == whole:
            raise StokerError(f"the chat template leaves out `tools`; {_OTHER_TEMPLATE}")
        for turn, message in enumerate(messages):
            changes: dict[str, Any] = {}
            if message["content"].strip() not in whole:
                changes["content"] = message | {"content": _MARK}
            is_last = turn == len(messages) - 1  # templates drop the reasoning of earlier turns by design
            for field in ("tool_calls", *(_REASONING if is_last else ())):
                if message.get(field):
                    changes[field] = {key: one for key, one in message.items() if key != field}
            for field, changed in changes.items():
                with suppress(_Failed):  # a template that fails without the field does read it
                    if self.render(_with(messages, turn, changed), tools) == whole:
                        raise StokerError(
                            f"the chat template leaves out the `{field}` of message {turn + 1}; "
                            f"{_OTHER_TEMPLATE}"
                        )
        if lost := _lost_word(messages[-1]["content"], whole):
            raise StokerError(
                f"the chat template leaves out a part of the last message, such as its reasoning, with the "
                f"word {lost!r:.40}; {_OTHER_TEMPLATE}"
            )


def _lost_word(content: str, whole: str) -> str | None:
    """The first word that the rendered chat lacks. Tags do not count, since a template may respell them."""
    if content.strip() in whole:
        return None
    words = re.findall(r"\w+", re.sub(r"<[^<>\s]*>", " ", content))
    return next((word for word in dict.fromkeys(words) if word not in whole), None)


def _with(messages: Messages, turn: int, message: dict[str, Any]) -> Messages:
    return [*messages[:turn], message, *messages[turn + 1 :]]
