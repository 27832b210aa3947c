"""Turns a row into token ids, and says which of them have a loss."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from trainer import StokerError
from trainer.recipes.finetune.chat import ChatTemplate
from trainer.recipes.finetune.forms import Message, Row, row_of
from trainer.recipes.finetune.outline import Span
from trainer.recipes.finetune.template import UnusableTemplate


class Encoded(NamedTuple):
    """One row's tokens."""

    ids: np.ndarray
    """The token ids, as int64."""
    has_loss: np.ndarray
    """For each token, whether the model should learn to write it. It is not shifted."""


class Rendered(NamedTuple):
    text: str
    spans: list[Span]
    """The characters that have a loss."""
    is_chat: bool


class RowEncoder:
    def __init__(self, tokenizer: Any, today: date) -> None:
        self.tokenizer, self._today = tokenizer, today
        self._backend = tokenizer.backend_tokenizer
        self._added = set(tokenizer.get_added_vocab().values())
        self._templates: dict[bool, ChatTemplate | str] = {}

    def prompt(self, messages: list[Message], tools: Any = None) -> list[int]:
        template = self._template(tools)
        text = template.render(template.with_arguments(messages), tools, prompt=True)
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    @property
    def stop_tokens(self) -> list[int]:
        return self.tokenizer.convert_tokens_to_ids(self._template(None).delimiters.final_stops())

    @property
    def template_tokens(self) -> list[int]:
        """The added tokens that the template itself writes."""
        return self.tokenizer.convert_tokens_to_ids(self._template(None).delimiters.tokens())

    def _template(self, tools: Any) -> ChatTemplate:
        """A tokenizer may have a second template for chats with tools."""
        if (has_tools := bool(tools)) not in self._templates:
            try:
                if not self.tokenizer.chat_template:
                    raise UnusableTemplate(
                        "a chat needs a template, and the model has none; give --job.chat_template FILE"
                    )
                source = self.tokenizer.get_chat_template(None, tools or None)
                self._templates[has_tools] = ChatTemplate(self.tokenizer, source, self._today)
            except (UnusableTemplate, ValueError) as error:
                self._templates[has_tools] = str(error)
        if isinstance(template := self._templates[has_tools], str):
            raise UnusableTemplate(template)
        return template

    def encode(self, row: Row) -> Encoded:
        return self.tokenize(self.render(row))

    def render(self, row: Row) -> Rendered:
        if "text" in row or ("prompt" in row and not self.tokenizer.chat_template):
            text = row["text"] if "text" in row else row["prompt"] + row["completion"]
            return Rendered(text, [(len(row.get("prompt", "")), len(text))], is_chat=False)
        messages = row.get("messages") or [
            {"role": "user", "content": row["prompt"]},
            {"role": "assistant", "content": row["completion"]},
        ]
        return Rendered(*self._answers(messages, row.get("tools")), is_chat=True)

    def tokenize(self, rendered: Rendered) -> Encoded:
        encoded = self._tokenize(rendered.text, rendered.spans, add_special_tokens=not rendered.is_chat)
        return encoded if rendered.is_chat else self._with_ends(rendered, *encoded)

    def _answers(self, messages: list[Message], tools: Any) -> tuple[str, list[Span]]:
        return self._template(tools).answers(messages, tools)

    def _with_ends(self, plain: Rendered, ids: np.ndarray, has_loss: np.ndarray) -> Encoded:
        """A plain text with one BOS at most, and one EOS."""
        if (end := self.tokenizer.eos_token_id) is None:
            raise StokerError("the tokenizer has no eos_token to end a text with")
        if self.has_start(plain.text) and len(ids) > 1 and ids[0] == ids[1]:
            ids, has_loss = ids[1:], has_loss[1:]
        if ids[-1:].tolist() == [end] and not has_loss[-1]:  # the tokenizer has added it
            ids, has_loss = ids[:-1], has_loss[:-1]
        if plain.text[plain.spans[0][0] :].rstrip().endswith(self._ends):
            return Encoded(ids, has_loss)
        return Encoded(np.append(ids, end), np.append(has_loss, True))

    def has_start(self, text: str) -> bool:
        return bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)

    @cached_property
    def _ends(self) -> tuple[str, ...]:
        """A text that was rendered with the template ends in one of these tokens."""
        try:
            return self.tokenizer.eos_token, *self._template(None).delimiters.stops
        except UnusableTemplate:
            return (self.tokenizer.eos_token,)

    def _tokenize(self, text: str, spans: Sequence[Span], add_special_tokens: bool) -> Encoded:
        """The text is tokenized whole. A token that has any character of a span has a loss."""
        backend = self._backend  # the tokenizer's own call does the same, but is slow for a short text
        if backend.truncation or backend.padding:  # left by its file, or by the tokenizer's last call
            backend.no_truncation()
            backend.no_padding()
        backend.encode_special_tokens = self.tokenizer.split_special_tokens
        encoding = backend.encode(text, add_special_tokens=add_special_tokens)
        ids = np.array(encoding.ids, np.int64)
        has_loss, count = np.zeros(len(ids), bool), len(ids)
        while count and encoding.token_to_chars(count - 1) is None:  # the tokenizer has added it
            count -= 1

        def start_of(token: int) -> int:
            start, end = encoding.token_to_chars(token) or (0, 0)
            return min(start, end - 1)  # a tokenizer may trim a space's offsets to nothing

        def end_of(token: int) -> int:
            return (encoding.token_to_chars(token) or (0, 0))[1]

        for start, end in spans:
            if (first := encoding.char_to_token(start)) is None:
                first = bisect_right(range(count), start, key=end_of)
            after = encoding.char_to_token(max(end - 1, 0)) or first
            while after < count and start_of(after) < end:  # a character may be several tokens
                after += 1
            # A token such as <|assistant|> may swallow the white space that an answer begins with.
            if first < count and start_of(first) < start and ids[first] in self._added:
                first += not text[start : end_of(first)].strip()
            has_loss[first:after] = True
        return Encoded(ids, has_loss)


class ChatEncoder:
    """Tokenizes a chat as `apply_chat_template` does, and finds the tokens that the assistant wrote.

    Args:
        tokenizer: A transformers tokenizer that gives character offsets, with its chat template.
        today: The date for a template that prints one. Default: today's. A run that may resume on another
            day needs a fixed date.
    """

    def __init__(self, tokenizer: Any, today: date | None = None) -> None:
        self.tokenizer, self._encoder = tokenizer, RowEncoder(tokenizer, today or date.today())

    def encode(self, row: Mapping[str, Any]) -> Encoded:
        """Encode a row in any of the recipe's forms, without cutting it. A bad row raises `StokerError`."""
        return self._encoder.encode(row_of(row))

    def prompt(self, messages: Sequence[Message], tools: Any = None) -> list[int]:
        """The ids of these messages and of the generation prompt, to which the model writes an answer."""
        return self._encoder.prompt(list(messages), tools)

    @property
    def stop_tokens(self) -> list[int]:
        """The ids with which the template ends an answer, for `generate`'s `eos_token_id`."""
        return self._encoder.stop_tokens
