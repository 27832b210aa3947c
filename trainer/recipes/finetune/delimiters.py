"""The text that a template puts before and after an answer, as a few sample chats show it."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from trainer.recipes.finetune.forms import Message
from trainer.recipes.finetune.template import (
    MARK,
    OTHER_TEMPLATE,
    QUESTION,
    TOOLS,
    Template,
    TemplateFailed,
    UnusableTemplate,
    sample_call,
    sample_result,
)

_ANSWER = {"role": "assistant", "content": "Fine"}
_MARKED_ANSWER, _MARKED_QUESTION = ({"role": role, "content": MARK} for role in ("assistant", "user"))
_NEXT = "Q7next7Q"


class Opening(NamedTuple):
    """The text from the end of a message's content to where the model would begin to write."""

    whole: str
    certain: str
    """The part that every answer has. The rest is such as a `<think>` that only the last answer keeps."""


class Delimiters:
    def __init__(self, template: Template, added_tokens: Iterable[str]) -> None:
        self._template = template
        self.reopening: str
        """What lies between the stop token of an answer and an answer that follows at once."""
        self._special = _any_of(added_tokens)
        self._unit = re.compile(rf"{self._special.pattern}|<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|(?s:.)")
        try:
            self._has_prompt = template.render([QUESTION], prompt=True) != template.render([QUESTION])
            last, earlier = self._closings([QUESTION, _MARKED_ANSWER], {"role": "user", "content": _NEXT})
            self.openings = {"user": self._opening([_MARKED_QUESTION])}
            """By the role of the message before the answer."""
        except TemplateFailed as error:
            raise UnusableTemplate(f"{error}; {OTHER_TEMPLATE}") from None

        self.stops: list[str] = []
        """The tokens with which the model ends its turn. The first ends a chat's last answer."""
        self.missing_stop: dict[str, str] = {}
        """For a template whose answers end only where the next turn opens: what to add after the last `text`
        or `call`."""
        self._learn_stops(last, earlier)
        with suppress(TemplateFailed):
            call = template.with_arguments([sample_call(json.dumps({"at": MARK}))])
            self._learn_call_stops(*self._closings([QUESTION, *call], sample_result(_NEXT), TOOLS))
            call = template.with_arguments([sample_call({"at": "it"})])
            self.openings["tool"] = self._opening([QUESTION, *call, sample_result(MARK)], TOOLS)
        self.stop = _any_of(self.stops)
        opening = user.whole if (user := self.openings["user"]) else ""
        self.reopening = opening[found.end() :] if (found := self._special.search(opening)) else opening
        with suppress(TemplateFailed):
            after = self.before_answer([QUESTION, _MARKED_ANSWER], None).partition(MARK)[2]
            if found := self.stop.search(after):
                self.reopening = after[found.end() :]
            else:  # the template joins the answers, and any plain text between them is the model's to write
                self.reopening = after if self._special.search(after) else ""

    def before_answer(self, messages: list[Message], tools: object) -> str:
        """The prompt to which the model would write the answer that follows these messages."""
        if self._has_prompt and messages:
            return self._template.render(messages, tools, prompt=True)
        chat = [*messages, {"role": "assistant", "content": _NEXT}, *[QUESTION] * (not messages)]
        before = self._template.render(chat, tools).partition(_NEXT)[0]
        if self._has_prompt:  # no template renders an empty chat, so find the prompt's header in this one
            header = self.reopening.lstrip()
            if header and (at := before.rfind(self._unit.findall(header)[0])) >= 0:
                return before[:at] + header
        return before

    def matched(self, expected: str, text: str, at: int = 0) -> int:
        """How much of `expected` the text has at `at`, counted in whole tokens, tags and words."""
        if text.startswith(expected, at):
            return len(expected)
        return next(
            one.start()
            for one in self._unit.finditer(expected)
            if not text.startswith(one[0], at + one.start())
        )

    def final_stops(self) -> list[str]:
        """The stops at which generation should end. gpt-oss also closes its reasoning with one of them."""
        inner = ""
        with suppress(TemplateFailed):
            reasoned = {"role": "assistant", "reasoning_content": MARK, "content": _NEXT}
            inner = self._template.render([QUESTION, reasoned]).partition(MARK)[2].rpartition(_NEXT)[0]
        return [self.stops[0], *(stop for stop in self.stops[1:] if stop not in inner)]

    def tokens(self) -> list[str]:
        """The added tokens that the template itself writes."""
        answer = _ANSWER | {"reasoning_content": "So"}
        call = self._template.with_arguments([sample_call({"at": "it"})])
        texts = list(self.stops)
        for messages, tools in (
            ([QUESTION, _ANSWER, QUESTION, answer], None),
            ([{"role": "system", "content": "Be"}, QUESTION, _ANSWER], None),
            ([QUESTION, *call, sample_result("So"), _ANSWER], TOOLS),
        ):
            with suppress(TemplateFailed):
                texts.append(self._template.render(messages, tools))
        return sorted({token for text in texts for token in self._special.findall(text)})

    def _closings(self, messages: list[Message], following: Message, tools: object = None) -> tuple[str, str]:
        """What follows the mark if its message is the last, and if `following` comes after it."""
        last, earlier = self._template.render(messages, tools), self._with_more(messages, [following], tools)
        return last.partition(MARK)[2], earlier.partition(MARK)[2].partition(_NEXT)[0]

    def _opening(self, messages: list[Message], tools: object = None) -> Opening | None:
        _, found, whole = self.before_answer(messages, tools).partition(MARK)
        earlier = self._with_more([*messages, _ANSWER], [QUESTION, _ANSWER], tools).partition(MARK)[2]
        return Opening(whole, whole[: self.matched(whole, earlier)]) if found else None

    def _with_more(self, messages: list[Message], more: list[Message], tools: object) -> str:
        with suppress(TemplateFailed):  # a template may be for one turn only
            return self._template.render([*messages, *more], tools)
        return self._template.render(messages, tools)

    def _learn_stops(self, last: str, earlier: str) -> None:
        shared = last[: self.matched(last, earlier)]
        tokens, beyond = self._special.findall(shared), self._special.sub("", last[len(shared) :])
        if len(tokens) > 1 and beyond.strip():  # every chat ends in a prompt, whose first token is shared too
            tokens.pop()
        firsts = [found[0] for text in (last, earlier) if (found := self._special.search(text))]
        if not self._special.search(last):
            if not self._special.match(earlier.lstrip()):
                raise UnusableTemplate(
                    "the chat template puts no special token after an answer, such as {{ eos_token }}, so "
                    f"the model could not learn to stop; {OTHER_TEMPLATE}, or name its end-of-turn token in "
                    "--job.added_tokens"
                )
            self.missing_stop["text"] = earlier[len(shared) : earlier.index(firsts[0])] + firsts[0]
        self.stops = tokens[-1:] or list(dict.fromkeys(firsts))

    def _learn_call_stops(self, last: str, earlier: str) -> None:
        shared = self.matched(last, earlier)
        if self.missing_stop:
            if found := self._special.search(earlier, shared):
                self.missing_stop["call"] = earlier[shared : found.end()]
                self.stops += [found[0]] * (found[0] not in self.stops)
        elif not _any_of(self.stops).search(last):
            self.stops += self._special.findall(last[:shared])[-1:]


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(filter(str.strip, tokens), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
