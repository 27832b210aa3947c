"""Finds the characters that the assistant wrote in a rendered chat.

Few templates mark the assistant's text, and a part of a chat need not render as it does within the whole. So
the whole chat is rendered a second time, with a numbered mark in each message. If removing the marks gives
the first text, they show where each message lies, whatever the template has done. An answer then starts
where the generation prompt would end, and ends with the first stop token after its marks.
"""

import re
from contextlib import suppress
from datetime import date
from functools import lru_cache
from typing import Any

from loader_workers import StokerError
from trainer.recipes.finetune.delimiters import Delimiters
from trainer.recipes.finetune.forms import REASONING, Message, is_trained_on
from trainer.recipes.finetune.outline import Outline, Shape, Span, sample_chat, shape_of
from trainer.recipes.finetune.template import MARK, OTHER_TEMPLATE, Template, TemplateFailed

_MARKS = re.compile(rf"{MARK}(\d{{6}})5")
_ENDING = re.compile(r"(?:\s|<[^<>]{0,40}>|/\w{1,12})*+\Z")
"""Templates test a message for such endings as `</tool_response>` and `/nothink`, so its mark goes before."""
_ENDING_REACH = 64
_OUTLINES = 256


class _Marked:
    """A chat with its marks. Message n has the mark n, and the tools and calls have the later numbers."""

    def __init__(self, messages: list[Message], tools: Any, in_answers: bool) -> None:
        self.calls: dict[int, range] = {}
        """The marks of each message's tool calls."""
        self.endings: dict[int, str] = {}
        """The content that follows each message's mark."""
        self.beginnings: dict[int, str] = {}
        """The content before the mark, of each message that is no answer."""
        self.messages, self.tools, self.tools_mark = [], tools, len(messages)
        if tools:
            self.tools = [_with_marked_name(tools[0], self.tools_mark), *tools[1:]]
        number = self.tools_mark + 1
        for turn, message in enumerate(messages):
            content, is_answer = message["content"], message["role"] == "assistant"
            if not is_answer or (in_answers and content.strip()):
                at = len(content.rstrip()) if is_answer else _before_ending(content)
                self.endings[turn], self.beginnings[turn] = content[at:], "" if is_answer else content[:at]
                message = message | {"content": content[:at] + _mark(turn) + content[at:]}
            if calls := message.get("tool_calls"):
                self.calls[turn] = range(number, number := number + len(calls))
                message = message | {"tool_calls": list(map(_with_marked_name, calls, self.calls[turn]))}
            self.messages.append(message)
        self.places: dict[int, int] = {}
        """Where each mark first stands, in the text without marks."""

    def locate(self, rendered: str) -> str:
        """Fills in `places`, and returns the text without its marks."""
        parts, at = _MARKS.split(rendered), 0
        for before, number in zip(parts[::2], parts[1::2], strict=False):
            at += len(before)
            self.places.setdefault(int(number), at)
        return "".join(parts[::2])


class ChatTemplate:
    def __init__(self, tokenizer: Any, source: str, today: date) -> None:
        self._template = Template(tokenizer, source, today)
        self.render, self.with_arguments = self._template.render, self._template.with_arguments
        self.delimiters = Delimiters(self._template, tokenizer.get_added_vocab())
        self._outline = lru_cache(_OUTLINES)(self._new_outline)

    def answers(self, messages: list[Message], tools: Any = None) -> tuple[str, list[Span]]:
        """The chat's text, and the span of each answer to train on, with its stop token."""
        shape = None if tools else shape_of(messages)
        messages = messages if shape else self.with_arguments(messages)
        rendered = self.render(messages, tools)
        whole = self._closed(rendered, messages)
        spans = shape and (outline := self._outline(shape)) and outline.spans(whole, messages)
        return whole, spans or self._spans(rendered, messages, tools)

    def _new_outline(self, shape: Shape) -> Outline | None:
        with suppress(StokerError):  # the chat itself will show what is wrong
            rendered = self.render(sample := sample_chat(shape))
            return Outline(self._closed(rendered, sample), self._spans(rendered, sample, None))
        return None

    def _closed(self, rendered: str, messages: list[Message]) -> str:
        if (missing := self.delimiters.missing_stop) and messages[-1]["role"] == "assistant":
            stop = missing.get("call" if "tool_calls" in messages[-1] else "text", "")
            return rendered.removesuffix(stop) + stop
        return rendered

    def _spans(self, rendered: str, messages: list[Message], tools: Any) -> list[Span]:
        marked, whole = self._mark(rendered, messages, tools), self._closed(rendered, messages)
        self._refuse_omissions(rendered, messages, tools, marked)
        spans, end = [], 0
        last = max(turn for turn, message in enumerate(messages) if is_trained_on(message))
        for turn, message in enumerate(messages[: last + 1]):
            if message["role"] == "assistant":
                start = self._start(whole, marked, turn, end)
                end = self._end(whole, marked, turn, start)
                spans += [(start, end)] * is_trained_on(message)
        return spans

    def _mark(self, whole: str, messages: list[Message], tools: Any) -> _Marked:
        for in_answers in True, False:  # after a closing `</think>`, a mark turns no answer into some answer
            marked = _Marked(messages, tools, in_answers)
            with suppress(TemplateFailed):
                if marked.locate(self.render(marked.messages, marked.tools)) == whole:
                    return marked
        raise StokerError(
            "the answers cannot be found in the rendered chat, since the template's own text depends on the "
            f"exact content of a message, such as an empty one; {OTHER_TEMPLATE}"
        )

    def _start(self, whole: str, marked: _Marked, turn: int, earlier_end: int) -> int:
        delimiters, messages, places = self.delimiters, marked.messages, marked.places
        role = messages[turn - 1]["role"] if turn else ""
        if role == "assistant":
            return earlier_end + delimiters.matched(delimiters.reopening, whole, earlier_end)
        # The anchor is the mark that comes last before the answer. Tool results may change places.
        anchor, other = turn - 1, turn - 2
        while role == "tool" and other >= 0 and messages[other]["role"] == "tool":
            anchor, other = max(anchor, other, key=lambda one: places.get(one, -1)), other - 1
        if turn and places.get(anchor, -1) < earlier_end:
            raise _not_found(turn)
        at = places[anchor] if turn else 0
        if opening := delimiters.openings.get(role):
            ending = marked.endings[anchor]
            for skipped in ending, ending.rstrip():
                if whole.startswith(skipped + opening.certain, at):
                    at += len(skipped)
                    return at + delimiters.matched(opening.whole, whole, at)
        # Here the prompt depends on the chat, as on its tools or on a call's id.
        prompt = delimiters.before_answer(messages[:turn], marked.tools)
        _, found, prompt = prompt.partition(_mark(anchor)) if turn else ("", "start", prompt)
        if not found:
            raise _not_found(turn)
        return at + delimiters.matched(_MARKS.sub("", prompt), whole, at)

    def _end(self, whole: str, marked: _Marked, turn: int, start: int) -> int:
        messages, places, limit = marked.messages, marked.places, len(whole)
        for later in range(turn + 1, len(messages)):
            following = [places[one] for one in (later, *marked.calls.get(later, ())) if one in places]
            if following := [place for place in following if place >= start]:
                limit, beginning = min(following), marked.beginnings.get(later, "").lstrip()
                limit -= len(beginning) * whole.endswith(beginning, start, limit)  # it may quote a stop token
                break
        own = [places[one] for one in (turn, *marked.calls.get(turn, ())) if one in places]
        if any(place < start for place in own):
            raise _not_found(turn)
        own = [place for place in own if place <= limit]
        stops = [
            found.end() for found in self.delimiters.stop.finditer(whole, max(own, default=start), limit)
        ]
        goes_on = turn + 1 < len(messages) and messages[turn + 1]["role"] == "assistant"
        if stops:  # an answer without a mark may have a stop token after its reasoning too
            return stops[0] if own or goes_on else stops[-1]
        if goes_on:  # the template joins the two answers
            return max(own, default=start)
        raise _not_found(turn)

    def _refuse_omissions(self, whole: str, messages: list[Message], tools: Any, marked: _Marked) -> None:
        """Refuse a chat that would lose content: a template silently skips unknown roles and fields."""
        if tools and marked.tools_mark not in marked.places and self.render(messages) == whole:
            raise _left_out("`tools`")
        for turn, message in enumerate(messages):
            if turn in marked.endings and turn not in marked.places and message["content"].strip():
                raise _left_out(f"the `content` of message {turn + 1}")
            if not all(number in marked.places for number in marked.calls.get(turn, ())):
                raise _left_out(f"some `tool_calls` of message {turn + 1}")
            if "function_call" in message and "tool_calls" not in message:
                raise StokerError(f"message {turn + 1} has a `function_call`; write it as `tool_calls`")
        # Templates drop the reasoning of earlier turns by design.
        last = messages[-1]
        for field in REASONING:
            if last.get(field) and str(last[field]).strip() not in whole:
                without = {key: value for key, value in last.items() if key != field}
                if self.render([*messages[:-1], without], tools) == whole:
                    raise _left_out(f"the `{field}` of message {len(messages)}")
        if lost := _lost_word(last["content"], whole):
            raise _left_out(f"a part of the last message, such as its reasoning, with the word {lost!r:.40}")


def _mark(number: int) -> str:
    return f"{MARK}{number:06}5"


def _with_marked_name(tool: dict[str, Any], number: int) -> dict[str, Any]:
    """Of a tool or of a call."""
    if isinstance(tool.get("function"), dict):
        return tool | {"function": _with_marked_name(tool["function"], number)}
    return tool | {"name": tool["name"] + _mark(number)} if isinstance(tool.get("name"), str) else tool


def _before_ending(content: str) -> int:
    if content[-1:] in ".?!" or (content[-1].isalnum() and "/" not in content[-13:]):
        return len(content)
    stripped = content.rstrip()
    found = _ENDING.search(stripped, max(len(stripped) - _ENDING_REACH, 0))
    assert found
    return found.start() or len(stripped)  # a mark at the very start would keep leading spaces from a trim


def _lost_word(content: str, whole: str) -> str | None:
    """The first word that the rendered chat lacks. Tags do not count, since a template may respell them."""
    if content.strip() in whole:
        return None
    words = re.findall(r"\w+", re.sub(r"<[^<>\s]*>", " ", content))
    return next((word for word in dict.fromkeys(words) if word not in whole), None)


def _left_out(what: str) -> StokerError:
    return StokerError(f"the chat template leaves out {what}; {OTHER_TEMPLATE}")


def _not_found(turn: int) -> StokerError:
    return StokerError(
        f"message {turn + 1} cannot be found in the rendered chat, since the template moves it or puts no "
        f"stop token after it; {OTHER_TEMPLATE}"
    )
